"""Run GPTQ over a whole model. Each layer is fitted to the output of the quantized ones before."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from assay.model.architecture import Linear
from assay.model.checkpoint import Checkpoint, Stored
from assay.model.streaming import StreamedModel, chunks
from assay.progress import note, track
from assay.quantize.gptq import gptq
from assay.quantize.grid import Scheme, Schemes
from assay.quantize.rtn import rtn
from assay.weights import Floats, to_fp16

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
    checkpoint: Checkpoint, schemes: Schemes, tokens: NDArray[np.int64], device: str = "cpu"
) -> Iterator[dict[str, Stored]]:
    """Yield the matrices of each layer, then the embedding and the head."""
    architecture = checkpoint.architecture
    model = StreamedModel(checkpoint, device)
    hidden = model.embed(torch.from_numpy(tokens))
    for index, layer in track(list(enumerate(architecture.layers)), "gptq layers"):
        quantized: dict[str, Stored] = {}
        with model.layer(index):
            hessians = [_Hessian(stage[0].inputs, device) for stage in layer.stages]
            with ExitStack() as hooks:
                for stage, hessian in zip(layer.stages, hessians, strict=True):
                    first = model.projection(index, stage[0])
                    hooks.enter_context(first.register_forward_pre_hook(hessian.observe))
                hooks.enter_context(first.register_forward_pre_hook(_stop))
                for chunk in chunks(hidden):
                    with suppress(_InputsSeen):
                        model.call(index, chunk)
            for stage, hessian in zip(layer.stages, hessians, strict=True):
                for scheme, alike in itertools.groupby(stage, schemes.get):
                    weights = {m: model.projection(index, m).get_parameter("weight") for m in alike}
                    quantized |= _quantize_together(weights, hessian, scheme)
            model.advance(index, hidden)
        yield quantized

    if not architecture.tied:
        # A table is looked up, not multiplied, so there is no error for GPTQ to make up for.
        name, scheme = architecture.embedding.weight, schemes[architecture.embedding]
        table = checkpoint.floats(name)
        yield {name: rtn(table, scheme) if scheme else to_fp16(name, table)}
        del table
    note("gptq: output head")
    hessian = _Hessian(architecture.hidden_size, device)
    for chunk in chunks(hidden):
        hessian.add(model.normed(chunk))
    name, scheme = architecture.head.weight, schemes[architecture.head]
    head = checkpoint.floats(name)
    yield {name: gptq(head, hessian.whole(), scheme) if scheme else to_fp16(name, head)}


def _quantize_together(
    weights: Mapping[Linear, Tensor], hessian: _Hessian, scheme: Scheme | None
) -> dict[str, Stored]:
    """Quantize projections that share an input in one pass, and put the result in `weights`."""
    if scheme is None:
        return {m.weight: to_fp16(m.weight, weight.cpu().numpy()) for m, weight in weights.items()}
    together = gptq(torch.cat(list(weights.values())).cpu().numpy(), hessian.whole(), scheme)
    quantized: dict[str, Stored] = {}
    start = 0
    for linear, weight in weights.items():
        quantized[linear.weight] = rows = together.rows(start, start + linear.outputs)
        weight.copy_(torch.from_numpy(rows.dequantize()))
        start += linear.outputs
    return quantized


def _stop(_module: nn.Module, _arguments: tuple[Tensor, ...]) -> None:
    raise _InputsSeen
