"""How much KL each matrix adds when it alone is quantized, from the `gradients` of a sample.

Each output is rounded on its own, so the products between outputs tend to cancel. Leaving them out
makes the estimate far steadier.
"""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from assay.checkpoint import Checkpoint
from assay.model.outline import Linear, bands
from assay.quantize.gptq.balance import gptq_with_factors
from assay.quantize.gptq.gradients import Flow, Gradients, Survey, attended, spread_sample
from assay.quantize.gptq.solver import Hessian, damped
from assay.quantize.grid import Scheme
from assay.quantize.rtn import rtn

# What `gptq_by_head` leaves of the loss of queries and keys. Leaving out the products between
# outputs hides that gain.
_BY_HEAD = 0.45


class Sensitivity:
    """Of plain rounding, or with a `survey` of GPTQ. `losses` is in nats per token."""

    def __init__(self, checkpoint: Checkpoint, scheme: Scheme, survey: Survey | None) -> None:
        self._checkpoint, self._survey = checkpoint, survey
        self._scheme = replace(scheme, clip_search=False) if survey else scheme
        self.losses: dict[Linear, float] = defaultdict(float)

    def see(self, flow: Flow) -> None:
        weights = [self._weight(linear) for linear in flow.gradients]
        hessian = None
        if self._survey is not None:
            attends = any(linear in self._survey.heads for linear in flow.gradients)
            hessian = damped(_of_every_other(attended(flow.inputs) if attends else flow.inputs))
        errors = torch.split(self._error(torch.cat(weights), hessian), list(map(len, weights)))
        for (linear, gradient), error in zip(flow.gradients.items(), errors, strict=True):
            noise = flow.inputs @ error.T.to(flow.inputs)
            loss = self._mean((noise.float() * gradient).sum(1).square().sum(1)) / noise.shape[1]
            is_by_head = self._survey is not None and linear in self._survey.heads
            self.losses[linear] = loss * (_BY_HEAD if is_by_head else 1)

    def finish(self, gradients: Gradients) -> None:
        architecture, rows = self._checkpoint.architecture, gradients.rows
        at_head = at_table = None
        if survey := self._survey:
            at_head = _of_every_other(gradients.normed) / rows[::2].numel()
            at_head, at_table = map(damped, survey.tables(at_head))
        error = self._error(self._weight(architecture.head), at_head)
        noise = (error[gradients.drawn] * gradients.normed).sum(-1)
        for piece, is_own in _owners(architecture.head, gradients.drawn):
            self.losses[piece] += self._mean((noise.square() * gradients.doubt * is_own).mean(1))
        if not architecture.tied:
            error = self._error(self._weight(architecture.embedding), at_table)
        products = error[rows] * gradients.at_embedding
        for piece, is_own in _owners(architecture.embedding, rows):
            squares = (products * is_own[..., None]).sum(1).square().sum(1)
            self.losses[piece] += self._mean(squares) / rows.shape[1]

    def _mean(self, squares: Tensor) -> float:
        """Half the mean over the samples.

        GPTQ on so little text loses less than it will on the samples that it saw, and more on the
        others, by about the same factor.
        """
        if self._survey is None or len(squares) == 1:
            return float(squares.mean()) / 2
        return math.sqrt(squares[::2].mean() * squares[1::2].mean()) / 2

    def _weight(self, matrix: Linear) -> Tensor:
        return torch.from_numpy(self._checkpoint.floats(matrix.weight))

    def _error(self, weight: Tensor, hessian: Tensor | None) -> Tensor:
        if hessian is None:
            quantized = rtn(weight.numpy(), self._scheme)
        else:
            quantized = gptq_with_factors(weight, hessian, self._scheme)
        return torch.from_numpy(quantized.dequantize()).sub_(weight)


def _of_every_other(inputs: Tensor) -> Tensor:
    hessian = Hessian(inputs.shape[-1], inputs.device)
    hessian.add(inputs[::2])
    return hessian.whole()


def _owners(table: Linear, tokens: Tensor) -> list[tuple[Linear, Tensor]]:
    """The whole table and each of its bands, with which of `tokens` have their rows in it."""
    common, rare = bands(table)
    is_common = tokens < common.outputs
    return [(table, torch.ones_like(is_common)), (common, is_common), (rare, ~is_common)]


_TOKENS_FOR_SURVEY, _TOKENS_FOR_LOSSES = 2048, 4096


def study(
    checkpoint: Checkpoint,
    tokens: NDArray[np.int64],
    for_gptq: bool,
    scheme: Scheme | None,
    device: str = "cpu",
) -> tuple[Survey | None, dict[Linear, float]]:
    """A survey if it is `for_gptq`, and with a `scheme` the KL that each matrix would add."""
    survey = Survey(checkpoint.architecture) if for_gptq else None
    sensitivity = Sensitivity(checkpoint, scheme, survey) if scheme else None
    readers = [reader for reader in (survey, sensitivity) if reader]
    rows = spread_sample(tokens, _TOKENS_FOR_LOSSES if scheme else _TOKENS_FOR_SURVEY)
    gradients = Gradients(checkpoint, rows, device)
    for flow in gradients.layers():
        for reader in readers:
            reader.see(flow)
    for reader in readers:
        reader.finish(gradients)
    return survey, dict(sensitivity.losses) if sensitivity else {}
