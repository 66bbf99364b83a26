"""The decoder's wiring, written once for every runtime that builds a graph."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from assay.model.architecture import Architecture, Linear

Value = TypeVar("Value")


class Ops(Protocol[Value]):
    """What a runtime provides. Every value is `[batch, length, width]`."""

    def embed(self, table: Linear) -> Value: ...

    def norm(self, x: Value, weight: str) -> Value: ...

    def linear(self, x: Value, *projections: Linear) -> Sequence[Value]:
        """One result per projection. They share `x`, so a runtime may pack them."""

    def attention(self, query: Value, key: Value, value: Value, layer: int) -> Value:
        """Causal attention with rotary positions, over the layer's cache and these tokens."""

    def activation(self, x: Value) -> Value: ...

    def add(self, a: Value, b: Value) -> Value: ...

    def multiply(self, a: Value, b: Value) -> Value: ...


def decoder(ops: Ops[Value], architecture: Architecture) -> Value:
    """Build the model with `ops` and return its logits."""
    hidden = ops.embed(architecture.embedding)
    for index, layer in enumerate(architecture.layers):
        normed = ops.norm(hidden, layer.attention_norm)
        query, key, value = ops.linear(normed, layer.query, layer.key, layer.value)
        (attended,) = ops.linear(ops.attention(query, key, value, index), layer.output)
        hidden = ops.add(hidden, attended)

        gate, up = ops.linear(ops.norm(hidden, layer.mlp_norm), layer.gate, layer.up)
        (mixed,) = ops.linear(ops.multiply(ops.activation(gate), up), layer.down)
        hidden = ops.add(hidden, mixed)

    (logits,) = ops.linear(ops.norm(hidden, architecture.final_norm), architecture.head)
    return logits
