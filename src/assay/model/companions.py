"""The small files of a source: its parts' in one folder, with none of this machine's paths."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from assay.artifact import CARD
from assay.config.text import LONGEST_ROW, read_text
from assay.errors import AssayError
from assay.model.files import (
    LICENCES,
    NAMED_TEMPLATES,
    PROCESSOR_TEMPLATE,
    TEMPLATE,
    TOKENIZER,
    VOCABULARIES,
    matching,
)
from assay.model.json_file import read_json, write_json
from assay.model.lineage import ADAPTER_CONFIG, Part
from assay.model.packing import SETTINGS
from assay.model.wrappers import is_wrapper

_TOKENIZER_CONFIG = "tokenizer_config.json"
_CONFIGS = ("config.json", "generation_config.json", SETTINGS, _TOKENIZER_CONFIG)
_PATH_KEY = re.compile(r".*_(path|file|dir)")
_LOCAL_PATH = re.compile(r"(/|~|\.\.?/|[A-Za-z]:[\\/]).*|.*[^/]/[^/]+/.*")  # a hub id has one slash
_STATES_LICENCE = re.compile(r"\s*---\r?\n((?!---).*\n)*?license: *\S")
_BASE_IN_CARD = re.compile(r"(base_model:(?:adapter:|\s+(?:- )?)['\"]?)(/[^'\"\r\n]*)")
# A processor's template may take a message's content only as a list of texts and images.
_TEXT_AS_PARTS = (
    "{%- set given = namespace(messages=[]) -%}{%- for m in messages -%}"
    "{%- set parts = [{'type': 'text', 'text': m['content']}] "
    "if m['content'] is string else m['content'] -%}"
    "{%- set given.messages = given.messages + [{'role': m['role'], 'content': parts}] -%}"
    "{%- endfor -%}{%- set messages = given.messages -%}"
)


def pin_companions(parts: Sequence[Part], folder: Path) -> None:
    """An adapter's files stand in for its base's, but for the config."""
    origins = list(dict.fromkeys(part.folder for part in parts))
    files = matching(origins[-1], ("config.json", SETTINGS))
    # The vocabularies and added tokens of two tokenizers would not fit together.
    last = next((n for n, o in enumerate(origins) if matching(o, VOCABULARIES)), len(origins))
    for n, origin in reversed(list(enumerate(origins))):
        tokenizer = TOKENIZER if n <= last else [_TOKENIZER_CONFIG]
        files += matching(origin, ("generation_config.json", *tokenizer))
    for name, path in {path.name: path for path in files}.items():
        stated = read_json(path) if name in _CONFIGS else {}
        if (cleaned := without_paths(stated)) == stated:
            shutil.copyfile(path, folder / name)
        else:
            write_json(folder / name, cleaned)
    _pin_templates(origins, folder)
    _pin_papers(parts, origins, folder)


def without_paths(value: Any) -> Any:
    """A JSON value. A model's path becomes its folder's name, and other paths are left out."""
    if not isinstance(value, dict):
        return value
    paths = dict(_paths(value))
    names = {key: _last(path) for key, path in paths.items() if key.endswith("name_or_path")}
    return {
        key: names.get(key, without_paths(inner))
        for key, inner in value.items()
        if key in names or key not in paths
    }


def _paths(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if _PATH_KEY.fullmatch(key) and isinstance(value, str) and _LOCAL_PATH.fullmatch(value):
            yield key, value


def _last(path: str) -> str:
    return PureWindowsPath(path).name  # which takes either slash


def _pin_templates(origins: Sequence[Path], folder: Path) -> None:
    templates = next(filter(None, map(_templates, origins)), {})
    if is_wrapper(origins[-1]):
        templates = {name: _taking_text(template) for name, template in templates.items()}
    if not templates or templates == _templates(folder):
        return
    path = folder / _TOKENIZER_CONFIG
    settings = read_json(path) if path.exists() else {}
    if templates.keys() == {"default"}:
        (folder / TEMPLATE).write_text(templates["default"], encoding="utf-8")
        if settings.pop("chat_template", None) is not None:
            write_json(path, settings)
    else:  # the one form of several templates that needs no folder within the folder
        named = [{"name": name, "template": template} for name, template in templates.items()]
        write_json(path, settings | {"chat_template": named})


def _templates(folder: Path) -> dict[str, str]:
    """By name. Those that transformers' tokenizer takes, or else the processor's."""
    files = {"default": folder / TEMPLATE} if (folder / TEMPLATE).exists() else {}
    files |= {path.stem: path for path in matching(folder, [NAMED_TEMPLATES])}
    found: dict[str, str] = {}
    for name in (_TOKENIZER_CONFIG, PROCESSOR_TEMPLATE):
        if not found and "default" not in files and (path := folder / name).exists():
            stated = read_json(path).get("chat_template") or {}
            try:
                if isinstance(stated, list):
                    stated = {one["name"]: one["template"] for one in stated}
                found = {"default": stated} if isinstance(stated, str) else dict(stated)
            except (KeyError, TypeError, ValueError):
                raise AssayError(f"{path}: chat_template is no template. Repair it.") from None
    return found | {name: read_text(path, LONGEST_ROW) for name, path in files.items()}


def _taking_text(template: str) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    def shows_text(source: str) -> bool:
        chat = [{"role": "user", "content": (text := "a message's text")}]
        try:
            return text in render_jinja_template([chat], chat_template=source)[0][0]
        except Exception:  # a template may raise anything
            return False

    adapted = _TEXT_AS_PARTS + template
    return adapted if not shows_text(template) and shows_text(adapted) else template


def _pin_papers(parts: Sequence[Part], origins: Sequence[Path], folder: Path) -> None:
    """Every part's licence files, and the first card that states a licence, or else the first."""
    for origin in origins:
        for path in matching(origin, LICENCES):
            target = folder / path.name
            while target.exists() and target.read_bytes() != path.read_bytes():
                target = target.with_name(f"{target.stem}.base{target.suffix}")
            shutil.copyfile(path, target)
    cards = [path.read_bytes() for origin in origins for path in matching(origin, [CARD])]
    texts = [card.decode("utf-8", "surrogateescape") for card in cards]
    if not texts:
        return
    text = next((t for t in texts if _STATES_LICENCE.match(t.lstrip("\ufeff"))), texts[0])
    for known in sorted(_known_paths(parts), key=len, reverse=True):
        text = re.sub(rf"(?<![\w./-]){re.escape(known)}(?![\w-])", _as_name, text)
    text = _BASE_IN_CARD.sub(lambda found: found[1] + _last(found[2]), text)
    (folder / CARD).write_bytes(text.encode("utf-8", "surrogateescape"))


def _as_name(found: re.Match[str]) -> str:
    return _last(found[0])


def _known_paths(parts: Sequence[Part]) -> set[str]:
    """Those that peft and the Trainer write into a card."""
    paths = set()
    for part in parts:
        paths |= {os.path.abspath(part.folder), str(part.folder.resolve())}  # noqa: PTH100
        config = read_json(part.folder / (ADAPTER_CONFIG if part.adapter else "config.json"))
        paths |= {path for _, path in _paths(config) if _last(path)}
    return paths
