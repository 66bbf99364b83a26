"""Settle a model's special tokens and fit its tokenizer to a GenAI library, once per model."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from assay import artifact
from assay.model import read_outline
from assay.runtimes.onnx.build.genai import write_tokenizer
from assay.runtimes.tokenizer_check import Check, is_chat
from assay.sources.files import copy_companions
from assay.sources.token_ids import TokenIds
from assay.sources.tokenizer import load_tokenizer

Writer = Callable[[Any, TokenIds, Path, Path], Check]


def prepare_tokenizer(source: Path, output: Path) -> None:
    """For the ONNX and PyTorch variants."""
    fit_tokenizer(source, write_tokenizer, (), output)


def fit_tokenizer(source: Path, write: Writer, libraries: Sequence[str], output: Path) -> None:
    """`output` holds what the loader needs beside the source's files, and the check's result."""
    tokenizer, origin = load_tokenizer(source), artifact.origin(source)
    ids = TokenIds.read(source, read_outline(source).vocabulary, tokenizer)
    with (
        artifact.create(output, "tokenizer", (*libraries, "transformers"), **origin) as made,
        artifact.scratch(output) as trial,  # a variant's folder without its graph and weights
    ):
        folder, manifest = made
        copy_companions(source, trial)
        ids.write(trial)
        check = write(tokenizer, ids, trial, folder)
        manifest |= {
            "token_ids": asdict(ids),
            "is_chat": is_chat(tokenizer),
            "check": asdict(check),
        }
