"""Store a text's samples, as token ids and in a form that people can read."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from assay import artifact
from assay.stages.tokens import TOKENS


def save_texts(
    source: Path, tokenizer: Any, rows: list[list[int]], settings: dict[str, Any], output: Path
) -> None:
    settings = settings | {"samples": len(rows), "length": len(rows[0])}
    libraries = ("transformers", "onnxruntime")
    origin = artifact.origin(source)
    with artifact.create(output, "texts", libraries, **origin, settings=settings) as (folder, _):
        np.save(folder / TOKENS, np.array(rows, np.int64))
        lines = (json.dumps({"text": tokenizer.decode(row)}, ensure_ascii=False) for row in rows)
        (folder / "texts.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
