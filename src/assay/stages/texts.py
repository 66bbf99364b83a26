"""Calibration and parity texts, as token ids: from the user's file, or written by the model."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from assay import artifact
from assay.config import Variant
from assay.config.text import read_text
from assay.errors import AssayError
from assay.generate.prompts import PROMPTS, Chat
from assay.generate.sampling import write_samples
from assay.model.architecture import read_architecture
from assay.model.files import special_tokens
from assay.model.tokenizer import check_vocabulary, load_tokenizer, start_tokens
from assay.progress import note
from assay.runtimes.onnx.session import open_session
from assay.session import SessionSettings
from assay.stages.onnx_variant import write_onnx_variant
from assay.stages.tokens import TOKENS

_BUILT_IN = "built-in"
# Some chat templates state today's date, which would make another text each day.
_FIXED_DATE = "{% macro strftime_now(format) %}01 Jan 2025{% endmacro %}"
_CHARACTERS_PER_TOKEN = 64  # far above any real text's mean; bounds the work on a huge file
_MOST_ROWS, _CACHE_BYTES = 32, 400_000_000  # limits on a batch of samples


def read_texts(source: Path, text: Path, samples: int, length: int, output: Path) -> None:
    """Consecutive samples from the start of the file."""
    tokenizer = load_tokenizer(source)
    start = start_tokens(tokenizer)
    width = length - len(start)
    needed = samples * width
    content = read_text(text)[: needed * _CHARACTERS_PER_TOKEN]
    ids = tokenizer(content, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < needed:
        raise AssayError(
            f"{text} has {len(ids)} tokens, and {samples} samples of {length} need {needed}. "
            "Add text, or lower parity.tokens or calibration.samples, whichever it is for."
        )
    rows = [start + ids[at : at + width] for at in range(0, needed, width)]
    check_vocabulary(rows, read_architecture(source))
    _save(source, tokenizer, rows, text.name, output)


def sample_texts(
    source: Path,
    graph: Path,
    int8_weights: Path,
    purpose: str,
    samples: int,
    length: int,
    threads: int,
    output: Path,
) -> None:
    """The model continues the built-in prompts, as an int8 build that is then thrown away."""
    architecture, tokenizer = read_architecture(source), load_tokenizer(source)
    prompts = [_encode(tokenizer, prompt) for prompt in PROMPTS[purpose]]
    check_vocabulary(prompts, architecture)
    ends = special_tokens(source, "eos")
    row_bytes = 2 * len(architecture.layers) * architecture.kv_heads * architecture.head_dim * 4
    batch = min(max(_CACHE_BYTES // (row_bytes * length), 1), _MOST_ROWS)
    rows: list[list[int]] = []
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".") as scratch:
        build = Path(scratch, "int8")
        variant = Variant(runtime="onnxruntime", precision="int8")
        write_onnx_variant(variant, source, int8_weights, graph, build)
        session = open_session(build, SessionSettings("cpu", threads, length))
        for start in range(0, samples, batch):
            numbers = range(start, min(start + batch, samples))
            note(f"samples {start + 1} to {numbers.stop} of {samples}")
            rows += write_samples(session, prompts, ends, numbers, length)
    _save(source, tokenizer, rows, _BUILT_IN, output)


def _encode(tokenizer: Any, prompt: str | Chat) -> list[int]:
    if not isinstance(prompt, Chat):
        return tokenizer(prompt)["input_ids"]
    if not tokenizer.chat_template:
        return tokenizer(f"Question: {prompt.message}\nAnswer:")["input_ids"]
    messages = [{"role": "user", "content": prompt.message}]
    text = tokenizer.apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=False,
        chat_template=_FIXED_DATE + tokenizer.get_chat_template(),
    )
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def _save(source: Path, tokenizer: Any, rows: list[list[int]], text: str, output: Path) -> None:
    settings = {"text": text, "samples": len(rows), "length": len(rows[0])}
    libraries = ("transformers", "onnxruntime")
    origin = artifact.origin(source)
    with artifact.create(output, "texts", libraries, **origin, settings=settings) as (folder, _):
        np.save(folder / TOKENS, np.array(rows, np.int64))
        lines = (json.dumps({"text": tokenizer.decode(row)}, ensure_ascii=False) for row in rows)
        (folder / "texts.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
