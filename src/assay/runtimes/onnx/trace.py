"""The portable graph of any other model, from torch's dynamo exporter.

As in a built graph, the weights are named inputs, so tracing reads none of them.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript import opset23 as op
from torch import Tensor, nn
from torch.func import functional_call
from transformers import DynamicCache

from assay.errors import AssayError, describe
from assay.model.assembled import Assembled
from assay.model.calling import Caller
from assay.model.hollow import hollow_model, load_buffers
from assay.model.outline import Outline
from assay.model.plain import make_plain
from assay.model.traced import runs_own_code
from assay.runtimes.onnx import interface
from assay.runtimes.onnx.export import BATCH, LENGTH, OPSET, PAST, TOTAL

LIBRARIES = ("torch", "transformers", "onnxscript")
# The sample's sizes. torch would take a 0 or a 1 for fixed, and equal ones for the same.
_BATCH, _NEW, _PAST = 2, 5, 3


def trace(source: Path, outline: Outline) -> ir.Model:
    model = hollow_model(source, runs_own_code(source), fused_attention=True)
    load_buffers(model, Assembled(source))
    make_plain(model)
    if outline.tied:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    tokens, mask = (torch.ones(_BATCH, n, dtype=torch.int64) for n in (_NEW, _PAST + _NEW))
    positions = torch.arange(_PAST, _PAST + _NEW).repeat(_BATCH, 1)
    past = [torch.zeros(_BATCH, heads, _PAST, width) for heads, width in outline.caches.values()]
    weights = [torch.empty(shape) for shape in outline.shapes.values()]  # never touched
    ports = {
        interface.INPUT_IDS: {0: BATCH, 1: LENGTH},
        interface.ATTENTION_MASK: {0: BATCH, 1: TOTAL},
        interface.POSITION_IDS: {0: BATCH, 1: LENGTH},
    } | {interface.past(*part): {0: BATCH, 2: PAST} for part in outline.caches}
    results = {interface.LOGITS: {0: BATCH, 1: LENGTH}}
    results |= {interface.present(*part): {0: BATCH, 2: TOTAL} for part in outline.caches}
    axes = [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in ports.values()]
    try:
        program = torch.export.export(
            _Decoder(model, list(outline.shapes)).eval(),
            (tokens, mask, positions, past, weights),
            dynamic_shapes=(*axes[:3], axes[3:], [None] * len(weights)),
            strict=False,
        )
        exported = torch.onnx.export(
            program,
            input_names=[*ports, *outline.shapes],
            output_names=list(results),
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.linear.default: _linear},
            verbose=False,
        )
    except Exception as error:  # the model's code may raise anything
        raise AssayError(
            f"torch cannot trace {type(model).__name__} ({describe(error.__cause__ or error):.400}"
            "). Export it with another tool, and name that folder in a variant's path."
        ) from None
    assert exported is not None
    ClearMetadataAndDocStringPass()(exported.model)  # they hold this machine's paths
    _name_axes(exported.model.graph, ports | results)
    return exported.model


class _Decoder(nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self._parts = model, Caller(model)  # in a tuple, its parameters are not exported
        self._names = names

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor,
        positions: Tensor,
        past: Sequence[Tensor],
        weights: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        (model, caller), cache = self._parts, DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values  # not copies
        named = dict(zip(self._names, weights, strict=True))
        output = functional_call(model, named, (), caller.arguments(tokens, mask, positions, cache))
        return output.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """torch's own translation has several forms."""
    product = op.MatMul(input, op.Transpose(weight, perm=[1, 0]))
    return product if bias is None else op.Add(product, bias)


def _name_axes(graph: ir.Graph, ports: dict[str, dict[int, str]]) -> None:
    for value in (*graph.inputs, *graph.outputs):
        if value.name in ports and value.shape is not None:
            named = ports[value.name]
            value.shape = ir.Shape([named.get(n, size) for n, size in enumerate(value.shape)])
