"""The two ONNX graphs that every ONNX variant starts from. Neither holds a weight."""

from collections import Counter
from pathlib import Path

import onnx_ir as ir

from assay import artifact
from assay.model.architecture import Architecture
from assay.model.files import copy_description
from assay.model.traced import read_outline
from assay.runtimes.onnx.export import OPSET, export
from assay.runtimes.onnx.graph import save
from assay.runtimes.onnx.interface import MODEL
from assay.runtimes.onnx.rewrites import optimize

_LIBRARIES: tuple[str, ...] = ("onnx", "onnx-ir")


def export_graph(source: Path, output: Path) -> None:
    outline, libraries = read_outline(source), _LIBRARIES
    if isinstance(outline, Architecture):
        model = export(outline)
    else:
        from assay.runtimes.onnx import trace  # torch takes seconds to import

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
            from assay.runtimes.onnx.rewrites.traced import optimize_traced

            model, manifest["fusions"] = optimize_traced(model, outline)
        save(model, folder / MODEL)
        manifest["operators"] = _operators(model)


def _operators(model: ir.Model) -> dict[str, int]:
    return dict(sorted(Counter(node.op_type for node in model.graph).items()))
