"""The decoder's wiring, written once for every runtime that builds a graph."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from assay.model.architecture import Architecture
from assay.model.outline import Linear

Value = TypeVar("Value")


class Ops(Protocol[Value]):
    """What a runtime provides. Every value is `[batch, length, width]`."""

    def embed(self, table: Linear) -> Value: ...

    def norm(self, x: Value, weight: str) -> Value: ...

    def norm_heads(self, x: Value, weight: str, heads: int) -> Value:
        """Each head on its own."""

    def linear(self, x: Value, *projections: Linear) -> Sequence[Value]:
        """One result per projection. They share `x`, so a runtime may pack them."""

    def attention(self, query: Value, key: Value, value: Value, layer: int, /) -> Value:
        """As the layer's `Attention` says, over its cache and these tokens."""

    def activation(self, x: Value) -> Value: ...

    def add(self, a: Value, b: Value) -> Value: ...

    def multiply(self, a: Value, b: Value) -> Value: ...

    def scale(self, x: Value, factor: float) -> Value: ...

    def tanh(self, x: Value) -> Value: ...


def decoder(ops: Ops[Value], architecture: Architecture) -> Value:
    """Build the model with `ops` and return its logits."""

    def after(x: Value, norm: str | None) -> Value:
        return ops.norm(x, norm) if norm else x

    hidden = ops.embed(architecture.embedding)
    if architecture.embedding_scale != 1:
        hidden = ops.scale(hidden, architecture.embedding_scale)
    for index, layer in enumerate(architecture.layers):
        normed = ops.norm(hidden, layer.attention_norm)
        query, key, value = ops.linear(normed, layer.query, layer.key, layer.value)
        if layer.head_norms:
            query = ops.norm_heads(query, layer.head_norms[0], architecture.heads)
            key = ops.norm_heads(key, layer.head_norms[1], architecture.kv_heads)
        (attended,) = ops.linear(ops.attention(query, key, value, index), layer.output)
        hidden = ops.add(hidden, after(attended, layer.after_attention))

        gate, up = ops.linear(ops.norm(hidden, layer.mlp_norm), layer.gate, layer.up)
        (mixed,) = ops.linear(ops.multiply(ops.activation(gate), up), layer.down)
        hidden = ops.add(hidden, after(mixed, layer.after_mlp))

    (logits,) = ops.linear(ops.norm(hidden, architecture.final_norm), architecture.head)
    if cap := architecture.logit_softcap:
        return ops.scale(ops.tanh(ops.scale(logits, 1 / cap)), cap)
    return logits
