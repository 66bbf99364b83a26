"""How much KL each matrix adds when it alone is rounded, from one pass forward and one back.

Draw a token from each of the model's own predictions on a sample. Let `g` be the gradient of their
log-probability at a matrix's outputs, and `e` what rounding adds to those. To second order, the
sample's KL is the mean of `(g · e)² / 2`. Each output is rounded on its own, so the products
between outputs tend to cancel. Leaving them out makes the estimate far steadier.
"""

import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from assay.errors import AssayError
from assay.model.architecture import Linear
from assay.model.checkpoint import Checkpoint
from assay.model.streaming import StreamedModel, chunks
from assay.progress import note, track
from assay.quantize.grid import Scheme
from assay.quantize.rtn import rtn

_MOST_TOKENS = 4096  # spread over the calibration text
_TOKENS_PER_HEAD_CALL = 256


def measure_losses(
    checkpoint: Checkpoint, scheme: Scheme, tokens: NDArray[np.int64]
) -> dict[Linear, float]:
    """In nats per token. The layers' inputs wait on disk between the two passes."""
    most_rows = max(1, _MOST_TOKENS // tokens.shape[1])
    rows = torch.from_numpy(tokens[:: -(-len(tokens) // most_rows), :_MOST_TOKENS].copy())
    architecture, model = checkpoint.architecture, StreamedModel(checkpoint)
    totals: dict[Linear, float] = defaultdict(float)

    def error(matrix: Linear) -> Tensor:
        weight = checkpoint.floats(matrix.weight)
        return torch.from_numpy(rtn(weight, scheme).dequantize() - weight)

    def add(matrix: Linear, noise: Tensor, gradient: Tensor) -> None:
        """Both are `[samples, positions, outputs]`, or `[tokens, inputs]` at the head."""
        totals[matrix] += float((gradient * noise).sum(1).square().sum()) / 2

    def watch(matrix: Linear, error: Tensor, _: nn.Module, x: tuple[Tensor], y: Tensor) -> None:
        y.register_hook(partial(add, matrix, x[0].detach() @ error.T))  # type: ignore[no-untyped-call]

    hidden = model.embed(rows)
    layers = list(enumerate(architecture.layers))
    with tempfile.TemporaryDirectory() as scratch:
        for index, _ in track(layers, "sensitivity, forward"):
            np.save(Path(scratch, f"{index}.npy"), hidden.numpy())
            with model.layer(index):
                model.advance(index, hidden)

        note("sensitivity: output head")
        head = torch.from_numpy(checkpoint.floats(architecture.head.weight))
        head_error, random = error(architecture.head), torch.Generator().manual_seed(0)
        for part in torch.split(hidden.view(-1, hidden.shape[-1]), _TOKENS_PER_HEAD_CALL):
            normed = model.final_norm(x := part.clone().requires_grad_())
            at_logits = _drawn_gradient(normed.detach() @ head.T, random)
            add(architecture.head, normed.detach(), at_logits @ head_error)
            part.copy_(torch.autograd.grad(normed, x, at_logits @ head)[0])
        del head, head_error

        gradient = hidden
        for index, layer in track(layers[::-1], "sensitivity, backward"):
            inputs = torch.from_numpy(np.load(Path(scratch, f"{index}.npy")))
            with model.layer(index), ExitStack() as hooks:
                for linear in layer.linears:
                    hook = partial(watch, linear, error(linear))
                    hooks.enter_context(model.projection(index, linear).register_forward_hook(hook))
                for x, part in zip(chunks(inputs), chunks(gradient), strict=True):
                    x = x.clone().requires_grad_()
                    part.copy_(torch.autograd.grad(model.call(index, x), x, part)[0])
    add(architecture.embedding, error(architecture.embedding)[rows], gradient)
    return {matrix: total / rows.numel() for matrix, total in totals.items()}


def _drawn_gradient(logits: Tensor, random: torch.Generator) -> Tensor:
    """Of the negative log-probability of a token drawn from each row."""
    if not logits.isfinite().all():
        raise AssayError("the model's own logits are not finite. Check its weights.")
    gradient = logits.softmax(-1)
    drawn = torch.multinomial(gradient, 1, generator=random)
    return gradient.scatter_add_(1, drawn, torch.full(drawn.shape, -1.0))
