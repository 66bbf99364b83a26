"""One pass forward and one back, which shows how much each matrix's outputs matter.

Draw a token from each of the model's own predictions on a sample. Let `g` be the gradient of their
log-probability at a matrix's outputs, and `e` an error in those. To second order, the sample's KL
is the mean of `(g · e)² / 2`.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from assay.checkpoint import Checkpoint
from assay.errors import AssayError
from assay.model.architecture import Architecture
from assay.model.outline import Linear
from assay.progress import track
from assay.reference import StreamedModel, chunks

_TOKENS_PER_HEAD_CALL = 64


@dataclass(frozen=True)
class Flow:
    """What passes through some projections that share an input: `[samples, positions, width]`."""

    inputs: Tensor
    gradients: dict[Linear, Tensor]


def spread_sample(tokens: NDArray[np.int64], most: int) -> Tensor:
    """At most `most` tokens, from rows that are spread over the text."""
    rows = max(1, most // tokens.shape[1])
    return torch.from_numpy(tokens[np.unique(np.arange(rows) * len(tokens) // rows), :most])


class Gradients:
    """Iterate over `layers`; the other attributes are complete after that."""

    normed: Tensor  # the head's inputs
    drawn: Tensor
    doubt: Tensor  # the probability of all but the drawn token
    at_embedding: Tensor

    def __init__(self, checkpoint: Checkpoint, rows: Tensor, device: str = "cpu") -> None:
        self.rows, self._checkpoint = rows, checkpoint
        self._model = StreamedModel(checkpoint, device)

    def layers(self) -> Iterator[Flow]:
        """From the last layer to the first. The layers' inputs wait on disk meanwhile."""
        model, layers = self._model, list(enumerate(self._checkpoint.architecture.layers))
        hidden = model.embed(self.rows)
        with tempfile.TemporaryDirectory() as scratch:
            for index, _ in track(layers, "gradients, forward"):
                np.save(Path(scratch, f"{index}.npy"), hidden.numpy())
                with model.layer(index), model.quickly():
                    model.advance(index, hidden)
            gradient = self._through_head(hidden)
            for index, _ in track(layers[::-1], "gradients, backward"):
                inputs = torch.from_numpy(np.load(Path(scratch, f"{index}.npy")))
                yield from self._through_layer(index, inputs, gradient)
        self.at_embedding = gradient.mul_(self._checkpoint.architecture.embedding_scale)

    def _through_head(self, hidden: Tensor) -> Tensor:
        model, random = self._model, torch.Generator().manual_seed(0)
        head = torch.from_numpy(self._checkpoint.floats(self._checkpoint.architecture.head.weight))
        head = head.to(model.device, model.quick_type)
        normed = model.final_norm(x := hidden.to(model.device).requires_grad_())
        parts = []
        for part in torch.split(
            normed.detach().flatten(0, 1).to(head.dtype), _TOKENS_PER_HEAD_CALL
        ):
            at_logits, drawn = _drawn_gradient(logits := model.capped(part @ head.T), random)
            at_outputs = model.through_cap(at_logits, logits).to(head.dtype)
            parts.append((drawn, -at_logits.gather(1, drawn), at_outputs @ head))
        drawn, doubt, at_normed = map(torch.cat, zip(*parts, strict=True))
        self.normed = normed.detach().cpu()
        self.drawn, self.doubt = (values.view_as(self.rows).cpu() for values in (drawn, doubt))
        return torch.autograd.grad(normed, x, at_normed.float().view_as(x))[0].cpu()

    def _through_layer(self, index: int, inputs: Tensor, gradient: Tensor) -> Iterator[Flow]:
        """Replaces `gradient` with the one at the layer's input."""
        model, layer = self._model, self._checkpoint.architecture.layers[index]
        seen: dict[Linear, list[Tensor]] = {stage[0]: [] for stage in layer.stages}
        found: dict[Linear, list[Tensor]] = {linear: [] for linear in layer.linears}

        def watch(linear: Linear, _: nn.Module, x: tuple[Tensor], y: Tensor) -> None:
            seen.get(linear, []).append(x[0].detach().to(y.dtype))
            y.register_hook(found[linear].append)  # type: ignore[no-untyped-call]

        with model.layer(index), ExitStack() as hooks:
            for linear in layer.linears:
                projection = model.projection(index, linear)
                hooks.enter_context(projection.register_forward_hook(partial(watch, linear)))
            for x, part in zip(chunks(inputs), chunks(gradient), strict=True):
                with model.quickly():
                    y = model.call(index, x := x.clone().requires_grad_())
                # In fp32 the last projection's hook keeps this very tensor, so it is a copy.
                part.copy_(torch.autograd.grad(y, x, part.to(y.device, copy=True))[0])
        for stage in layer.stages:
            gradients = {linear: torch.cat(found.pop(linear)) for linear in stage}
            yield Flow(torch.cat(seen.pop(stage[0])), gradients)


def _drawn_gradient(logits: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Of the negative log-probability of a token drawn from each row, and those tokens."""
    gradient = logits.softmax(-1, dtype=torch.float32)
    cumulative = gradient.cumsum(-1)
    if not cumulative[:, -1].isfinite().all():
        raise AssayError("the model's own logits are not finite. Check its weights.")
    draws = torch.rand(len(logits), 1, generator=random).to(logits.device) * cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, draws)
    return gradient.scatter_add_(1, drawn, torch.full_like(draws, -1.0)), drawn


_FIRST_TOKEN = 6.0


def attended(inputs: Tensor) -> Tensor:
    """Weigh up each row's first token. Every later one attends to it, so its errors add up."""
    weighted = inputs.clone()
    weighted[:, 0] *= _FIRST_TOKEN
    return weighted


@dataclass
class Survey:
    architecture: Architecture
    # The Hessians of the outputs of each head of queries and keys. Those of other projections
    # are nearly diagonal, so there is little to gain from them.
    heads: dict[Linear, Tensor] = field(default_factory=dict)
    embedding: Tensor = field(init=False)  # the Hessian of a looked-up row, per token
    doubt: float = field(init=False)  # turns the head's Hessian into the same unit

    def see(self, flow: Flow) -> None:
        for layer in self.architecture.layers:
            for linear in {layer.query, layer.key} & flow.gradients.keys():
                g = flow.gradients[linear].float().flatten(0, 1)
                # A few tokens have most of the gradient, and would be all that is seen.
                g = g / torch.linalg.vector_norm(g, dim=-1, keepdim=True).sqrt().clamp(min=1e-15)
                g = g.unflatten(1, (-1, self.architecture.head_dim))
                self.heads[linear] = torch.einsum("thi,thj->hij", g, g).cpu()

    def tables(self, head_inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The Hessians of the head and of the embedding, given the mean of `x xᵀ` at the head."""
        head = head_inputs * self.doubt
        return (head + self.embedding,) * 2 if self.architecture.tied else (head, self.embedding)

    def finish(self, gradients: Gradients) -> None:
        g = gradients.at_embedding.flatten(0, 1)
        evened = g / torch.linalg.vector_norm(g, dim=-1, keepdim=True).sqrt().clamp(min=1e-15)
        scale = g.square().sum() / evened.square().sum().clamp(min=1e-30) / len(g)
        self.embedding, self.doubt = evened.T @ evened * scale, float(gradients.doubt.mean())
