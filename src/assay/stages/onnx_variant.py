"""Write a variant of ONNX files."""

from pathlib import Path

from assay.artifact import read_manifest
from assay.config import Variant
from assay.config.static import SINKS
from assay.model.checkpoint import Checkpoint
from assay.model.traced import is_traced
from assay.runtimes.onnx.interface import MODEL
from assay.runtimes.onnx.write import write_onnx
from assay.stages.variant import draft_variant

_FILES = """\
`model.onnx` gives every position's logits and `model_last_logits.onnx` each row's last; both read
`model.onnx.data`."""
_SHARDS = """\
Each of {ranks} ranks has its own files. Those of the first are `rank0.model.onnx`,
`rank0.model_last_logits.onnx` and `rank0.model.onnx.data`. They run together, in an ONNX Runtime
that was built with NCCL."""
_STATIC = """\
Every shape is fixed: both take {window} tokens of one row, and `model_step.onnx` takes one. The
caller keeps a cache of {context} slots, and passes each slot's position in `past_position_ids`.
Position -1 marks an empty slot, or padding. The token at position `p` goes in slot `p`, and once
the cache is full in slot `{sinks} + (p - {sinks}) % ({context} - {sinks})`."""


def write_onnx_variant(
    variant: Variant,
    source: Path,
    weights: Path,
    graph: Path,
    output: Path,
    tokenizer: Path | None = None,
) -> None:
    """`graph` is the optimized one, or the exported one for a variant of standard operators."""
    fusions = read_manifest(graph).get("fusions", {})
    cache = "shared" if fusions.get("grouped_query_attention") else "growing"
    notes = _SHARDS.format(ranks=variant.ranks) if variant.ranks > 1 else _FILES
    if variant.static:
        cache = "rolling"
        notes += "\n\n" + _STATIC.format(sinks=SINKS, **variant.static.model_dump())
    libraries = ("onnx", "onnx-ir")
    with draft_variant(variant, source, weights, tokenizer, libraries, notes, output) as draft:
        draft.manifest |= {"fusions": fusions, "cache": cache}
        if variant.ranks > 1:
            draft.snippet, draft.flags = draft.snippets.assay('device="cuda"'), "--device cuda"
        elif not (variant.static or is_traced(source)):
            draft.snippet = draft.snippets.onnx_genai()
        checkpoint = Checkpoint(weights)
        draft.model_files = write_onnx(graph / MODEL, checkpoint, source, draft.folder, variant)
