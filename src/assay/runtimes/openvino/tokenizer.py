"""The tokenizer as OpenVINO models, which OpenVINO GenAI needs beside the language model.

The process that checks them imports this module too, so the converter is imported where it is used.
"""

import json
import shutil
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from assay.config.text import without_folders
from assay.errors import describe
from assay.records import TokenizerCheck
from assay.runtimes.tokenizer_check import (
    PipelineStep,
    Reader,
    check_tokenizer,
    fit_tokenizer,
    make_probes,
    pipeline_of,
    portable_template,
    restoring_spaces,
    serve,
    split_on,
    steps_of,
    withheld,
)
from assay.sources.token_ids import GENERATION_CONFIG, TokenIds

LOADER = "OpenVINO GenAI"
IF_WITHHELD = "The folder has no tokenizer models, so a pipeline takes and gives token ids only"
_FILES = ("openvino_tokenizer.xml", "openvino_detokenizer.xml")
_UNKNOWN_PENALTY = 10  # how far below its rarest piece a Unigram scores an unknown character


def convert_tokenizer(source: Path, output: Path) -> None:
    fit_tokenizer(source, _write_tokenizer, ("openvino", "openvino-tokenizers"), output)


def _write_tokenizer(tokenizer: Any, ids: TokenIds, trial: Path, folder: Path) -> TokenizerCheck:
    """Try the models in `trial`, a copy of the source's files, and keep them if they are right."""
    try:
        models = _converted(tokenizer, ids)
    except Exception as error:  # the converter raises whatever a step that it lacks runs into
        why = without_folders(describe(error))
        return withheld(LOADER, f"cannot be made from this model's ({why:.200})")
    for model, name in zip(models, _FILES, strict=True):
        if not ids.ends:  # a pipeline would refuse to generate
            model.set_rt_info(ids.spare, "eos_token_id")
        ov.save_model(model, trial / name, compress_to_fp16=False)  # a Unigram's scores
    probes = make_probes(tokenizer, ids, ids.ends or [ids.spare])
    check = check_tokenizer(LOADER, __name__, trial, probes)
    for name in _FILES if check.status != "withheld" else ():
        for path in (trial / name, (trial / name).with_suffix(".bin")):
            shutil.move(path, folder / path.name)
    return check


def _converted(tokenizer: Any, ids: TokenIds) -> tuple[ov.Model, ov.Model]:
    import openvino_tokenizers
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    if not tokenizer.is_fast:
        return openvino_tokenizers.convert_tokenizer(tokenizer, with_detokenizer=True)
    tokens = {
        name: token
        for name in ("bos_token", "eos_token", "pad_token")
        if (token := getattr(tokenizer, name))
        if tokenizer.convert_tokens_to_ids(token) < ids.vocabulary  # GenAI pads batches with one
    }

    def convert(pipeline: dict[str, Any]) -> tuple[ov.Model, ov.Model]:
        rewritten = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(json.dumps(pipeline)),
            chat_template=portable_template(tokenizer, tokens) or None,
            clean_up_tokenization_spaces=tokenizer.clean_up_tokenization_spaces,
            model_max_length=tokenizer.model_max_length,
            padding_side=tokenizer.padding_side,
            **tokens,
        )
        return openvino_tokenizers.convert_tokenizer(rewritten, with_detokenizer=True)

    pipeline = _rewritten(pipeline_of(tokenizer))
    if pipeline["model"]["type"] != "Unigram":
        return convert(pipeline)
    encoding = _on_bytes(pipeline) if pipeline["model"]["byte_fallback"] else pipeline
    # Its detokenizer for a Unigram strips a space whatever the decoder says.
    vocab = {piece: n for n, (piece, _) in enumerate(pipeline["model"]["vocab"])}
    decoding = pipeline | {"model": {"type": "BPE", "vocab": vocab, "merges": []}}
    return convert(encoding)[0], convert(decoding)[1]


def _rewritten(pipeline: dict[str, Any]) -> dict[str, Any]:
    """The same function, in the steps that the converter has right."""
    before = [new for step in steps_of(pipeline["pre_tokenizer"]) for new in _splitting(step)]
    after = [new for step in steps_of(pipeline["decoder"]) for new in _joining(step)]
    if all(step["type"] not in ("Fuse", "ByteLevel") for step in after):
        after.append({"type": "Fuse"})  # which transformers does last in any case
    normalizers = steps_of(pipeline["normalizer"]) + _marking_unknowns(pipeline)
    return pipeline | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": before},
        "decoder": {"type": "Sequence", "decoders": after},
        "truncation": None,
        "padding": None,
    }


def _splitting(step: PipelineStep) -> list[PipelineStep]:
    if step["type"] == "Metaspace" and step["split"]:  # its own split loses repeated spaces
        sign = step["replacement"]
        return [step | {"split": False}, split_on(f"{sign}[^{sign}]*|[^{sign}]+")]
    return [step]


def _joining(step: PipelineStep) -> list[PipelineStep]:
    if step["type"] == "Metaspace":  # which it passes over
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        strips = [strip] if step["prepend_scheme"] != "never" else []
        return [restoring_spaces(step["replacement"]), {"type": "Fuse"}, *strips]
    if step["type"] == "Strip" and not step["start"]:  # it would strip one all the same
        return []
    return [step]


def _marking_unknowns(pipeline: dict[str, Any]) -> list[PipelineStep]:
    """Its BPE gives the unknown token for each byte, so make each unknown character one byte."""
    model, steps = pipeline["model"], steps_of(pipeline["pre_tokenizer"])
    if model["type"] != "BPE" or model["byte_fallback"] or not model["unk_token"]:
        return []
    marks = [chr(code) for code in range(1, 9) if chr(code) not in model["vocab"]]
    if not marks or any(step["type"] != "Metaspace" for step in steps):
        return []  # another step could split the mark unlike the character
    known = "".join(f"\\x{{{ord(token):x}}}" for token in model["vocab"] if len(token) == 1)
    return [{"type": "Replace", "pattern": {"Regex": f"[^ {known}]"}, "content": marks[0]}]


def _on_bytes(pipeline: dict[str, Any]) -> dict[str, Any]:
    """Its Unigram has no byte fallback. Over bytes, each byte is a piece of last resort."""
    from assay.sources.original_tokenizers import byte_level  # which imports transformers

    vocab, added = pipeline["model"]["vocab"], {one["content"] for one in pipeline["added_tokens"]}
    pieces, last_resort = dict(vocab), min(score for _, score in vocab) - _UNKNOWN_PENALTY
    fallbacks = {
        f"<0x{byte:02X}>": (byte_level(bytes([byte])), last_resort)
        for byte in range(256)
        if byte > 127 or chr(byte) not in pieces
    }

    def spelled(piece: str) -> str:
        return piece if piece in added else byte_level(piece.encode())

    vocab = [fallbacks.get(piece) or (spelled(piece), score) for piece, score in vocab]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = [*steps_of(pipeline["pre_tokenizer"]), to_bytes | {"use_regex": False}]
    return pipeline | {
        "model": pipeline["model"] | {"vocab": vocab, "byte_fallback": False},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    }


class _GenAI:
    def __init__(self, library: Any) -> None:
        self._library = library
        self.version: str | None = library.__version__.partition("-")[0]

    def load(self, folder: Path) -> None:
        self._tokenizer = self._library.Tokenizer(folder)
        self._config = self._library.GenerationConfig(folder / GENERATION_CONFIG)

    def encode(self, text: str, with_start: bool = False) -> list[int]:
        return (
            self._tokenizer.encode(text, add_special_tokens=with_start).input_ids.data[0].tolist()
        )

    def encode_with_start(self, text: str) -> list[int]:
        return self.encode(text, with_start=True)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids)

    def render(self, messages: list[dict[str, str]]) -> str:
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)

    def ends(self, _: None) -> list[int]:
        """A pipeline takes the tokenizer's if the config has none."""
        return sorted(self._config.stop_token_ids or [self._tokenizer.get_eos_token_id()])


class _Plain:
    """Without GenAI, OpenVINO itself still shows wrong ids and text."""

    version: str | None = None

    def load(self, folder: Path) -> None:
        import openvino_tokenizers  # noqa: F401  (it registers its operators)

        self._encoder, self._decoder = (
            ov.Core().compile_model(folder / name, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
            for name in _FILES
        )

    def encode_with_start(self, text: str) -> list[int]:
        return self._encoder([text])["input_ids"][0].tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._decoder(np.array([ids]))[0][0])


def _reader() -> Reader:
    try:
        return _GenAI(import_module("openvino_genai"))
    except ImportError:
        return _Plain()


def main(*paths: str) -> None:
    """The check's own process."""
    serve(_reader, *paths)
