"""Scaling a projection's inputs, so that those that matter more get finer steps.

The columns are multiplied by the factors, and whatever makes the inputs is divided by them. That
leaves the function as it was, and costs nothing at run time.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from assay.checkpoint import Stored
from assay.model.architecture import Architecture
from assay.model.outline import Linear
from assay.quantize.gptq.solver import Sweep, gptq, inverse_root
from assay.quantize.grid import Scheme
from assay.weights import QuantizedWeight, to_fp16

_COST_POWER = 0.45  # at a half, a group's largest weights would set its step too often
_MOST = 16.0  # keeps scales and activations well inside fp16
_ROWS_PER_STRIP = 8192  # bounds the copies made of a large table


def balancing(weights: Iterable[Tensor], root: Tensor, sources: Tensor | None = None) -> Tensor:
    """A factor for each input, given the `inverse_root` of their Hessian.

    An input's cost is what the other inputs cannot make up for. Inputs that are made by the same
    output of the projection before, as `sources` says, share a factor.
    """
    costs = 1 / root.square().sum(0)
    sizes = torch.zeros_like(costs)
    for weight in weights:
        squares = weight.square()
        sizes += (1 / squares.mean(1).clamp(min=1e-30)) @ squares
    sizes += 0.01 * sizes.mean() + 1e-30
    if sources is not None:
        costs, sizes = (torch.bincount(sources, values)[sources] for values in (costs, sizes))
    logs = (_COST_POWER * costs.log() - (1 - _COST_POWER) * sizes.log()) / 2
    return (logs - logs.mean()).exp().clamp(1 / _MOST, _MOST)


def gptq_with_factors(weight: Tensor, hessian: Tensor, scheme: Scheme) -> QuantizedWeight:
    """For the embedding and the head, which keep their factors for the runtime to apply."""
    strips = torch.split(weight, _ROWS_PER_STRIP)
    factors = balancing(strips, inverse_root(hessian))
    sweep = Sweep.of(hessian / factors / factors[:, None], scheme)
    scaled = QuantizedWeight.stack([gptq(strip * factors, sweep) for strip in strips])
    return replace(scaled, factors=(1 / factors).numpy())


def sources_of(last: Linear, maker: Linear, architecture: Architecture) -> Tensor:
    """For each input of `last`, the output of `maker` that it is proportional to."""
    outputs = torch.arange(maker.outputs)
    if (repeats := last.inputs // maker.outputs) == 1:
        return outputs
    return outputs.view(-1, architecture.head_dim).repeat_interleave(repeats, 0).flatten()


def with_rows_divided(name: str, weight: Stored, factors: Tensor) -> Stored:
    column = factors.numpy()[:, None]
    if isinstance(weight, QuantizedWeight):
        return replace(weight, scales=to_fp16(name, weight.scales.astype(np.float32) / column))
    return to_fp16(name, weight / column)
