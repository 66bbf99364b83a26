"""Quantize the float graph with a method that rewrites it."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from assay.checkpoint import Checkpoint
from assay.config import Transform
from assay.model.architecture import Architecture
from assay.runtimes import interface
from assay.runtimes.onnx.build.bind import bind_weights
from assay.runtimes.onnx.build.graph import VENDOR, save


def quantize_graph(
    graph: Path,
    checkpoint: Checkpoint,
    transform: Transform,
    tokens: NDArray[np.int64] | None,
    folder: Path,
) -> ir.Model:
    """Its weights go to the folder's data file."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        floats, quantized = Path(scratch, "float.onnx"), Path(scratch, "quantized.onnx")
        model = ir.load(graph)
        # The libraries pass over a matrix that reaches its MatMul through a Transpose.
        bind_weights(model, checkpoint, Path(scratch, "float.data"), fp16=False, untie=True)
        _state_types(model.graph)
        save(model, floats)
        rows = [] if tokens is None else list(tokens)
        samples = [_inputs(checkpoint.architecture, row[None]) for row in rows]
        transform.quantize_file(floats, samples, ["Mul", "Add"], quantized)
        model = ir.load(quantized)
        ir.external_data.unload_from_model(model, folder, interface.DATA, size_threshold_bytes=256)
    return model


def _state_types(graph: ir.Graph) -> None:
    """ONNX infers none for ONNX Runtime's own operators, and the libraries need every one."""
    for node in graph:
        if node.domain == VENDOR:
            for value in node.outputs:
                if value.uses() and value.shape is None:
                    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([None] * 3)


def _inputs(model: Architecture, tokens: NDArray[np.int64]) -> dict[str, Any]:
    empty = np.zeros((1, model.kv_heads, 0, model.head_dim), np.float32)
    past = [interface.past(n, part) for n in range(len(model.layers)) for part in ("key", "value")]
    own = {interface.INPUT_IDS: tokens, interface.ATTENTION_MASK: np.ones_like(tokens)}
    return own | dict.fromkeys(past, empty)
