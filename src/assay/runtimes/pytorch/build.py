"""Write the PyTorch variant: the source's own weights, which take its precision on loading."""

import re
from itertools import groupby
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from assay.checkpoint import Checkpoint, CheckpointWriter, as_in_transformers
from assay.checkpoint.pin import link_weights
from assay.config import Variant
from assay.model import is_traced
from assay.model.architecture import Architecture
from assay.sources.files import OWN_CODE, copy_code, runs_own_code, weight_files
from assay.sources.tensors import Tensors
from assay.stages.variant import draft_variant
from assay.weights import to_fp16

_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_LINKED = """\
transformers loads this folder as it is. The weights are links to the source's files, so copy it
with a tool that follows links, such as `cp -RL`."""
_REWRITTEN = "transformers loads this folder as it is. It holds the source's weights as floats."


def write_pytorch_variant(variant: Variant, source: Path, tokenizer: Path, output: Path) -> None:
    checkpoint = Checkpoint(source)
    is_linked = checkpoint.suits_transformers
    notes = _LINKED if is_linked else _REWRITTEN
    with draft_variant(variant, source, source, tokenizer, (), notes, output) as draft:
        if is_traced(source) and runs_own_code(source):
            copy_code(source, draft.folder)
            draft.manifest[OWN_CODE] = True
            draft.snippet = draft.snippets.assay("trust_remote_code=True")
            draft.flags = "--trust-remote-code"
        else:
            draft.snippet = draft.snippets.transformers(_TYPES[variant.precision])
        if is_linked:
            draft.model_files = link_weights(source, draft.folder)
        else:
            draft.model_files = _write_floats(checkpoint, variant.precision, draft.folder)


def _write_floats(checkpoint: Checkpoint, precision: str, folder: Path) -> list[str]:
    def floats(name: str) -> Any:
        weight = checkpoint.floats(name)
        if precision == "fp16":
            return to_fp16(name, weight)
        return weight.astype(ml_dtypes.bfloat16 if precision == "bf16" else np.float32, copy=False)

    writer, model = CheckpointWriter(folder, checkpoint.folder), checkpoint.outline
    if isinstance(model, Architecture):
        for names in (*([matrix.weight for matrix in part] for part in model.parts), model.vectors):
            writer.add_shard(as_in_transformers(model, {name: floats(name) for name in names}))
    else:  # under the file's own names, which transformers knows
        stored = Tensors(checkpoint.folder)
        for _, run in groupby(stored.shapes, lambda name: re.findall(r"\.\d+\.", name)[:1]):
            writer.add_shard({name: stored[name] for name in run})
    writer.close()
    return weight_files(folder)
