"""Pin a model's files under `results/`, as an ordinary checkpoint of a causal language model.

The weights are linked, unless they have other names or an adapter changes them.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from assay import artifact
from assay.artifact import BASE_CARD, CARD
from assay.checkpoint import Checkpoint, CheckpointWriter, has_own_head
from assay.checkpoint.weight_map import Renamed, notable, text_tensors
from assay.config import Model
from assay.model import check_config, foreseen
from assay.model.configuration import TIED, is_wrapper, text_config
from assay.model.families import EMBEDDING, ORIGINALS, translated
from assay.model.outline import Outline
from assay.progress import note, track, warn
from assay.sources import read_json, write_json
from assay.sources.files import (
    FRONT_MATTER,
    LICENCES,
    OWN_CODE,
    SINGLE,
    TEMPLATE,
    TOKENIZER,
    VOCABULARIES,
    chat_templates,
    copy_code,
    find_entry,
    is_pickled,
    matching,
    weight_files,
)
from assay.sources.hub import Source
from assay.sources.lineage import ADAPTER_CONFIG, Part
from assay.sources.quantization_config import IN_CONFIG, SETTINGS, is_dense
from assay.sources.tensors import Tensors

_SHARD_BYTES = 1 << 26  # a shard is held in memory until it has so many
_SHOWN = 12


def download(model: Model, output: Path) -> None:
    note(f"fetching {model.source}")
    source = Source(model)
    check_config(found := source.base.folder)  # before any weight is fetched
    if traced := foreseen(found) is None:
        from assay.model.traced import probe  # torch takes seconds to import

        probe.check_type(found, model.trust_remote_code)
    source.fetch()
    *adapters, _ = source.parts
    is_original = text_config(found)["model_type"] in ORIGINALS
    own_code = model.trust_remote_code and not is_original
    origin, *bases = ({"source": p.model.name, "revision": source.commit(p)} for p in source.parts)
    libraries = ["transformers"] * traced + ["peft"] * bool(adapters)
    fields = origin | {"settings": model.recorded} | ({"bases": bases} if bases else {})
    with artifact.create(output, "source", libraries, **fields) as (folder, manifest):
        pin_companions(source.parts, folder)
        for part in reversed(source.parts) if own_code else ():
            copy_code(part.folder, folder)
        tensors = text_tensors(found, is_built=not traced)
        if is_wrapper(found):
            from assay.sources.tokenizer import keep_tokenizer, load_tokenizer

            original = load_tokenizer(folder, own_code)  # while the config is the wrapper's
            _write_config(found, tensors, folder)
            keep_tokenizer(original, folder, own_code)
        else:
            _write_config(found, tensors, folder)
        if is_original:
            from assay.sources.original_tokenizers import convert_tokenizer

            convert_tokenizer(found, folder)
        unused = [] if traced else _check_tensors(model, Checkpoint(folder, tensors))
        if adapters:
            from assay.checkpoint.adapters import merge_adapters

            merged = merge_adapters(tensors, adapters[::-1], folder, own_code, unused)
            _write_weights(merged, folder)
        elif isinstance(tensors, Renamed):
            _write_weights(tensors, folder)
        else:
            link_weights(found, folder)
        outline: Outline
        if traced:
            outline, unused = probe.write_outline(folder, own_code)
        else:
            outline = Checkpoint(folder).outline
        _warn_of_unused(source.base.model, notable(unused))
        manifest |= {
            "model_type": outline.model_type,
            "parameters": outline.parameters,
            "exporter": outline.exporter,
            OWN_CODE: own_code,
        }


def _write_config(found: Path, tensors: Tensors, folder: Path) -> None:
    """That of the causal language model, whatever it was saved as."""
    config = dict(translated(text_config(found)))
    if is_wrapper(found) and has_own_head(tensors, f"{EMBEDDING}.weight"):
        config[TIED] = False  # as transformers does: some wrappers say true by default
    if is_dense(config.get(IN_CONFIG)):
        del config[IN_CONFIG]  # for which transformers would ask for compressed-tensors
    names = config.get("architectures") or ()
    is_bare = any(name.endswith("Model") and "LMHead" not in name for name in names)
    if is_bare or is_wrapper(found):
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        if causal := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"]):
            config["architectures"] = [causal]
    if config != read_json(found / "config.json"):
        write_json(folder / "config.json", without_paths(config))


def _check_tensors(model: Model, checkpoint: Checkpoint) -> list[str]:
    """Return those that no layer reads."""
    for matrix in checkpoint.packed.values():
        matrix.check_values()
    if wrapped := sum(matrix.wrapped_zero_points() for matrix in checkpoint.packed.values()):
        warn(
            f"{model.source} has {wrapped} zero points of 0. auto-gptq overwrites the neighbours "
            "of each, so this checkpoint may be worse than it should be. It is read as written."
        )
    return checkpoint.unused


def _warn_of_unused(model: Model, names: Collection[str]) -> None:
    if names:
        more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
        warn(
            f"no layer reads these tensors of {model.name}, so they are left out, as in "
            f"transformers: {', '.join(list(names)[:_SHOWN])}{more}. If they were trained, check "
            "config.json, or merge them into the weights."
        )


def _write_weights(tensors: Tensors, folder: Path) -> None:
    writer, shard = CheckpointWriter(folder, folder), {}
    for name in track(sorted(tensors.shapes), "tensors"):
        shard[name] = tensors[name]
        if sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            writer.add_shard(shard)
            shard.clear()
    if shard:
        writer.add_shard(shard)
    writer.close()


def link_weights(source: Path, folder: Path) -> list[str]:
    """Return the names of the files that hold tensors."""
    entry, names = find_entry(source), weight_files(source)
    if names == [entry]:
        name = entry if is_pickled(entry) else SINGLE  # auto-gptq has names of its own
        artifact.link(source / entry, folder / name)
        return [name]
    for name in names:
        artifact.link(source / name, folder / name)
    shutil.copyfile(source / entry, folder / entry)
    return names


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
