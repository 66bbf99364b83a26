"""Build an ONNX variant, and the two graphs without weights that every one starts from."""

from collections import Counter
from pathlib import Path

import onnx_ir as ir

from assay import artifact
from assay.artifact import read_manifest
from assay.checkpoint import Checkpoint
from assay.config import Variant
from assay.config.variant import SINKS
from assay.model import is_traced, read_outline
from assay.model.architecture import Architecture
from assay.runtimes.onnx.build.export import OPSET, export
from assay.runtimes.onnx.build.graph import save
from assay.runtimes.onnx.build.rewrites import optimize
from assay.runtimes.onnx.build.write import write_onnx
from assay.runtimes.onnx.interface import MODEL
from assay.sources.files import copy_description
from assay.stages.variant import draft_variant

_LIBRARIES: tuple[str, ...] = ("onnx", "onnx-ir")


def export_graph(source: Path, output: Path) -> None:
    outline, libraries = read_outline(source), _LIBRARIES
    if isinstance(outline, Architecture):
        model = export(outline)
    else:
        from assay.runtimes.onnx.build import trace  # torch takes seconds to import

        model, libraries = trace.trace(source, outline), (*libraries, *trace.LIBRARIES)
    fields = artifact.origin(source) | {"exporter": outline.exporter, "opset": OPSET}
    with artifact.create(output, "graph", libraries, **fields) as (folder, manifest):
        save(model, folder / MODEL)
        copy_description(source, folder)
        manifest["operators"] = _operators(model)


def optimize_graph(exported: Path, output: Path) -> None:
    model, outline = ir.load(exported / MODEL), read_outline(exported)
    fields = artifact.origin(exported) | {"exporter": outline.exporter, "opset": OPSET}
    with artifact.create(output, "graph", _LIBRARIES, **fields) as (folder, manifest):
        if isinstance(outline, Architecture):
            manifest["fusions"] = optimize(model)
        else:
            from assay.runtimes.onnx.build.traced_rewrites import optimize_traced

            model, manifest["fusions"] = optimize_traced(model, outline)
        save(model, folder / MODEL)
        manifest["operators"] = _operators(model)


def _operators(model: ir.Model) -> dict[str, int]:
    return dict(sorted(Counter(node.op_type for node in model.graph).items()))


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
