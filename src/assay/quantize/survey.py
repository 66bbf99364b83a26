"""What GPTQ needs to know from the gradients before it starts."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from assay.model.architecture import Architecture
from assay.model.outline import Linear
from assay.quantize.gradients import Flow, Gradients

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
