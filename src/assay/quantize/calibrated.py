"""Run GPTQ over a whole model. Each layer is fitted to the output of the quantized ones before."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from assay.model.architecture import Layer, Linear
from assay.model.checkpoint import Checkpoint
from assay.model.streaming import StreamedModel, chunks
from assay.progress import note, track
from assay.quantize.gptq import gptq
from assay.quantize.grid import Scheme
from assay.quantize.rtn import rtn
from assay.weights import Floats, QuantizedWeight

_STRIP = 256  # rows of a Hessian per matrix product


class _InputsSeen(Exception):
    """Ends a layer's forward pass once its last projection has its input."""


class _Hessian:
    """The sum of `x xᵀ` over a projection's inputs. Only the upper half is computed."""

    def __init__(self, size: int, device: str) -> None:
        self._upper = torch.zeros(size, size, device=device)

    def add(self, inputs: Tensor) -> None:
        x = inputs.flatten(0, -2)
        for at in range(0, x.shape[1], _STRIP):
            self._upper[at : at + _STRIP, at:].addmm_(x[:, at : at + _STRIP].T, x[:, at:])

    def observe(self, _module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self.add(arguments[0])

    def whole(self) -> Floats:
        return (self._upper.triu() + self._upper.triu(1).T).cpu().numpy()


def quantize_gptq(
    checkpoint: Checkpoint, scheme: Scheme, tokens: NDArray[np.int64], device: str = "cpu"
) -> Iterator[dict[str, QuantizedWeight]]:
    """Yield the quantized matrices of each layer, then the embedding and the head."""
    architecture = checkpoint.architecture
    model = StreamedModel(checkpoint, device)
    hidden = model.embed(torch.from_numpy(tokens))
    for index, layer in track(list(enumerate(architecture.layers)), "gptq layers"):
        quantized: dict[str, QuantizedWeight] = {}
        with model.layer(index) as module:
            hessians = [_Hessian(stage[0].inputs, device) for stage in layer.stages]
            with ExitStack() as hooks:
                for stage, hessian in zip(layer.stages, hessians, strict=True):
                    first = _projection(module, layer, stage[0])
                    hooks.enter_context(first.register_forward_pre_hook(hessian.observe))
                hooks.enter_context(first.register_forward_pre_hook(_stop))
                for chunk in chunks(hidden):
                    with suppress(_InputsSeen):
                        model.call(index, chunk)
            for stage, hessian in zip(layer.stages, hessians, strict=True):
                quantized |= _quantize_stage(module, layer, stage, hessian, scheme)
            model.advance(index, hidden)
        yield quantized

    if not architecture.tied:
        # A table is looked up, not multiplied, so there is no error for GPTQ to make up for.
        name = architecture.embedding.weight
        yield {name: rtn(checkpoint.floats(name), scheme)}
    note("gptq: output head")
    hessian = _Hessian(architecture.hidden_size, device)
    for chunk in chunks(hidden):
        hessian.add(model.normed(chunk))
    name = architecture.head.weight
    yield {name: gptq(checkpoint.floats(name), hessian.whole(), scheme)}


def _quantize_stage(
    module: nn.Module, layer: Layer, stage: tuple[Linear, ...], hessian: _Hessian, scheme: Scheme
) -> dict[str, QuantizedWeight]:
    """Quantize projections that share an input in one pass, and put the result in `module`."""
    weights = [_projection(module, layer, linear).get_parameter("weight") for linear in stage]
    together = gptq(torch.cat(list(weights)).cpu().numpy(), hessian.whole(), scheme)
    quantized, start = {}, 0
    for linear, weight in zip(stage, weights, strict=True):
        quantized[linear.weight] = together.rows(start, start + linear.outputs)
        weight.copy_(torch.from_numpy(quantized[linear.weight].dequantize()))
        start += linear.outputs
    return quantized


def _projection(module: nn.Module, layer: Layer, linear: Linear) -> nn.Module:
    return module.get_submodule(linear.name.removeprefix(f"{layer.name}."))


def _stop(_module: nn.Module, _arguments: tuple[Tensor, ...]) -> None:
    raise _InputsSeen
