"""The small files of a source: its parts' in one folder, with none of this machine's paths."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from assay.artifact import BASE_CARD, CARD
from assay.model.files import (
    FRONT_MATTER,
    LICENCES,
    TEMPLATE,
    TOKENIZER,
    VOCABULARIES,
    chat_templates,
    matching,
)
from assay.model.json_file import read_json, write_json
from assay.model.lineage import ADAPTER_CONFIG, Part
from assay.model.packing import SETTINGS
from assay.model.wrappers import is_wrapper

_TOKENIZER_CONFIG = "tokenizer_config.json"
_WITHOUT_TOKENS = ("config.json", SETTINGS)  # in the others, a token may look like a path
_CONFIGS = (*_WITHOUT_TOKENS, "generation_config.json", _TOKENIZER_CONFIG)
_PATH_KEY = re.compile(r".*_(path|file|dir)")
_LOCAL_PATH = re.compile(r"(/|~|\.\.?/|[A-Za-z]:[\\/]).*|.*[^/]/[^/]+/.*")  # a hub id has one slash
_ABSOLUTE_PATH = re.compile(r"(~?/|[A-Za-z]:[\\/])[^/\\\n]+[/\\]+[^/\\\n].*")
_CLASS_IN_FOLDER = re.compile(r"--\w+\.\w+$")  # in an auto_map
_BASE_TAG = re.compile(r"^base_model:(\w+:)?")
# The Trainer links to its base on the hub, also where that is a folder.
_HUB_AND_PATH = r"https?://huggingface\.co/(?=/|~/|\.\.?/|[A-Za-z]:[\\/])"
_LINK_TO_PATH = re.compile(rf"\[(?P<text>[^]\n]*)\]\({_HUB_AND_PATH}(?P<path>[^)\n]+)\)")
_ADDRESS_OF_PATH = re.compile(rf"{_HUB_AND_PATH}(?P<path>[^\s)>'\"]+)")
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
        if (cleaned := without_paths(stated, name in _WITHOUT_TOKENS)) == stated:
            shutil.copyfile(path, folder / name)
        else:
            write_json(folder / name, cleaned)
    _pin_templates(origins, folder)
    _pin_papers(parts, origins, folder)


def without_paths(value: Any, under_any_key: bool = True) -> Any:
    """A JSON value. A path becomes its last name, or is left out where a loader would open it."""
    if isinstance(value, list):
        return [without_paths(inner, under_any_key) for inner in value]
    if isinstance(value, str) and under_any_key and _ABSOLUTE_PATH.fullmatch(value):
        return _last(value).rpartition("--")[2] if _CLASS_IN_FOLDER.search(value) else _last(value)
    if not isinstance(value, dict):
        return value
    paths = dict(_paths(value))
    names = {key: _last(path) for key, path in paths.items() if key.endswith("name_or_path")}
    return {
        key: names.get(key, without_paths(inner, under_any_key or key == "auto_map"))
        for key, inner in value.items()
        if key in names or key not in paths
    }


def _absolute_paths(value: Any, seen: set[int]) -> Iterator[str]:
    """Of JSON or YAML, which may refer to a part of itself many times."""
    if isinstance(value, str):
        if _ABSOLUTE_PATH.fullmatch(path := _BASE_TAG.sub("", value)):
            yield path
    elif isinstance(value, dict | list) and id(value) not in seen:
        seen.add(id(value))
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _absolute_paths(inner, seen)


def _paths(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if _PATH_KEY.fullmatch(key) and isinstance(value, str) and _LOCAL_PATH.fullmatch(value):
            yield key, value


def _last(path: str) -> str:
    return PureWindowsPath(path).name  # which takes either slash


def _pin_templates(origins: Sequence[Path], folder: Path) -> None:
    templates = next(filter(None, map(chat_templates, origins)), {})
    if is_wrapper(origins[-1]):
        templates = {name: _taking_text(template) for name, template in templates.items()}
    if not templates or templates == chat_templates(folder):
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
    """Every part's licence files, and each card that states a licence, or else the first."""
    for origin in origins:
        for path in matching(origin, LICENCES):
            _add_paper(folder / path.name, path.read_bytes())
    cards = [path.read_bytes() for origin in origins for path in matching(origin, [CARD])]
    texts = [card.decode("utf-8", "surrogateescape") for card in dict.fromkeys(cards)]
    kept = [text for text in texts if _STATES_LICENCE.match(text.lstrip("\ufeff"))] or texts[:1]
    for n, text in enumerate(kept):
        cleaned = _card_without_paths(text, _known_paths(parts))
        _add_paper(folder / (BASE_CARD if n else CARD), cleaned.encode("utf-8", "surrogateescape"))


def _add_paper(target: Path, content: bytes) -> None:
    while target.exists() and target.read_bytes() != content:
        target = target.with_name(f"{target.stem}.base{target.suffix}")
    target.write_bytes(content)


def _card_without_paths(text: str, known: set[str]) -> str:
    paths = known | {found["path"] for found in _LINK_TO_PATH.finditer(text)}
    if front := FRONT_MATTER.match(text.lstrip("\ufeff")):
        with suppress(yaml.YAMLError, ValueError, RecursionError):  # a variant's card warns of it
            paths |= set(_absolute_paths(yaml.safe_load(front[1]), set()))
    text = _LINK_TO_PATH.sub(lambda found: found["text"], text)
    text = _ADDRESS_OF_PATH.sub(lambda found: _last(found["path"]), text)
    for path in sorted(filter(_last, paths), key=len, reverse=True):
        text = re.sub(rf"(?<![\w./-]){re.escape(path)}(?![\w-])", _as_name, text)
    return _BASE_IN_CARD.sub(lambda found: found[1] + _last(found[2]), text)


def _as_name(found: re.Match[str]) -> str:
    return _last(found[0])


def _known_paths(parts: Sequence[Part]) -> set[str]:
    """Those that peft and the Trainer write into a card."""
    paths = set()
    for part in parts:
        paths |= {os.path.abspath(part.folder), str(part.folder.resolve())}  # noqa: PTH100
        config = read_json(part.folder / (ADAPTER_CONFIG if part.adapter else "config.json"))
        paths |= {path for _, path in _paths(config)} | set(_absolute_paths(config, set()))
    return paths
