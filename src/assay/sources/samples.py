"""A text as samples of token ids: their stored form, and the passages that two texts share."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from assay import artifact
from assay.records import TextSettings, TextsManifest
from assay.session import Rows

TOKENS = "tokens.npy"  # [samples, length]
LOGITS = "logits.npy"  # [samples, length, vocabulary]
PASSAGE = 32  # tokens; ordinary phrases are shorter

_Window = tuple[int, ...]


def read_tokens(texts: Path) -> NDArray[np.int64]:
    return np.load(texts / TOKENS)


def save_texts(
    source: Path, tokenizer: Any, rows: list[list[int]], settings: dict[str, Any], output: Path
) -> None:
    whole = TextSettings.model_validate(settings | {"samples": len(rows), "length": len(rows[0])})
    manifest = TextsManifest(**artifact.origin(source), settings=whole)
    with artifact.create(output, manifest, ("transformers", "onnxruntime")) as folder:
        np.save(folder / TOKENS, np.array(rows, np.int64))
        lines = (json.dumps({"text": tokenizer.decode(row)}, ensure_ascii=False) for row in rows)
        (folder / "texts.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")


def shared_passage(measured: Rows, other: Rows) -> _Window | None:
    """What a text repeats, such as a system prompt, counts only if it is most of `measured`."""
    windows, known = _windows(measured), Counter(_windows(other))
    shared = [window for window in windows if window in known]
    if 2 * len(shared) > len(windows):
        return shared[0]
    counts = Counter(windows)
    # Twice in the other text, which is the longer, is more likely a duplicate row.
    repeated = [counts[window] > 1 or known[window] > 2 for window in windows]
    for at, window in enumerate(windows):
        # A window that only overlaps a repeated one may be that and a common word or two.
        if window in known and not any(repeated[max(0, at - PASSAGE + 1) : at + PASSAGE]):
            return window
    return None


def _windows(rows: Rows) -> list[_Window]:
    """Samples are consecutive, so a passage may run from one into the next."""
    start = len({row[0] for row in rows}) == 1  # each sample's start token
    tokens = [token for row in rows for token in row[start:]]
    return [tuple(tokens[at : at + PASSAGE]) for at in range(len(tokens) - PASSAGE + 1)]
