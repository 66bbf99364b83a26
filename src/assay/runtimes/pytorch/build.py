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
from assay.model.architecture import Architecture
from assay.runtimes import BuildInputs
from assay.runtimes.card import GREEDY, Example, lines
from assay.runtimes.folder import variant_folder
from assay.sources.files import copy_code, runs_own_code, weight_files
from assay.sources.tensors import Tensors
from assay.weights import to_fp16

_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_LINKED = """\
transformers loads this folder as it is. The weights are links to the source's files, so copy it
with a tool that follows links, such as `cp -RL`."""
_REWRITTEN = "transformers loads this folder as it is. It holds the source's weights as floats."


def write_variant(variant: Variant, inputs: BuildInputs, output: Path) -> None:
    source, checkpoint = inputs.source, Checkpoint(inputs.source)
    with variant_folder(variant, inputs, output) as folder:
        if not isinstance(folder.outline, Architecture) and runs_own_code(source):
            copy_code(source, folder.path)
            folder.manifest.runs_own_code = True
            folder.snippet = folder.example.assay("trust_remote_code=True")
            folder.flags = "--trust-remote-code"
        else:
            folder.snippet = _snippet(folder.example, _TYPES[variant.precision])
        if checkpoint.suits_transformers:
            folder.model_files, folder.notes = link_weights(source, folder.path), [_LINKED]
        else:
            folder.model_files = _write_floats(checkpoint, variant.precision, folder.path)
            folder.notes = [_REWRITTEN]


def _snippet(example: Example, dtype: str) -> str:
    return lines(
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n",
        f'model = AutoModelForCausalLM.from_pretrained(".", dtype="{dtype}")',
        example.encoding(', return_tensors="pt"'),
        GREEDY,
        "mask = prompt.new_ones(prompt.shape)",
        "tokens = model.generate(prompt, attention_mask=mask, max_new_tokens=16, **greedy)",
        "print(tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True))",
    )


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
