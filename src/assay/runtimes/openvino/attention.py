"""Attention over a cache that is the model's state, in the patterns that the plugins fuse."""

from functools import cache

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from assay.model.architecture import Architecture, Attention
from assay.runtimes.openvino.nodes import dimensions, floats, ints
from assay.runtimes.openvino.rotation import Rotation
from assay.runtimes.openvino.state import read_state

_HIDDEN = np.finfo(np.float16).min  # added to a masked score; finite in every precision


class StatefulAttention:
    def __init__(
        self,
        model: Architecture,
        tokens: ov.Node,
        padding: ov.Node,
        positions: ov.Node,
        beams: ov.Node,
    ) -> None:
        self._model, self._tokens, self._padding, self._beams = model, tokens, padding, beams
        self._batch = dimensions(tokens, [0])
        self._rotation = cache(lambda rotary: Rotation(rotary, model.head_dim, positions))
        self._score_bias = cache(self._make_score_bias)
        self._sharpening = cache(lambda base: _sharpening(positions, base))
        self.assignments: list[ov.Node] = []

    def __call__(self, query: ov.Node, key: ov.Node, value: ov.Node, layer: int) -> ov.Node:
        model, own = self._model, self._model.layers[layer].attention
        rotate = self._rotation(own.rotary)
        if own.sharpens_past:
            query = ops.multiply(query, self._sharpening(own.sharpens_past))
        query = rotate(self._heads(query, model.heads))
        keys = self._cached(rotate(self._heads(key, model.kv_heads)), layer, "key")
        values = self._cached(self._heads(value, model.kv_heads), layer, "value")
        operands = query, self._repeat(keys), self._repeat(values), self._score_bias(own.window)
        if own.softcap:
            attended = _with_softcap(*operands, own)
        else:
            attended = ops.scaled_dot_product_attention(*operands, floats(own.scale))
        merged = ops.transpose(attended, ints([0, 2, 1, 3]))
        return ops.reshape(merged, ints([0, 0, model.heads * model.head_dim]), special_zero=True)

    def _heads(self, x: ov.Node, heads: int) -> ov.Node:
        """`[batch, heads, length, head_dim]`."""
        split = ops.reshape(x, ints([0, 0, heads, self._model.head_dim]), special_zero=True)
        return ops.transpose(split, ints([0, 2, 1, 3]))

    def _cached(self, new: ov.Node, layer: int, part: str) -> ov.Node:
        """The state with `new` appended, which also becomes the next call's state."""
        shape = self._model.kv_heads, -1, self._model.head_dim
        past, variable = read_state(layer, part, shape, self._batch, self._beams)
        present = ops.concat([past, new], axis=2)
        self.assignments.append(ops.assign(present, variable))
        return present

    def _repeat(self, x: ov.Node) -> ov.Node:
        """One key or value head per query head. The fused kernel makes no such copy."""
        model = self._model
        if model.heads == model.kv_heads:
            return x
        times = ints([1, 1, model.heads // model.kv_heads, 1, 1])
        repeated = ops.broadcast(ops.unsqueeze(x, ints(2)), times, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(repeated, ints([0, model.heads, -1, model.head_dim]), special_zero=True)

    def _make_score_bias(self, window: int | None) -> ov.Node:
        """`[batch, 1, length, total]`: zero where a new token may attend."""
        total = dimensions(self._padding, 1)
        first = ops.subtract(total, dimensions(self._tokens, 1))
        columns = ops.range(ints(0), total, ints(1), ov.Type.i64)
        own = ops.unsqueeze(ops.range(first, total, ints(1), ov.Type.i64), ints(1))
        real = ops.unsqueeze(ops.convert(self._padding, ov.Type.boolean), ints([1, 2]))
        is_earlier = ops.less_equal(columns, own)
        if window is None:
            return ops.select(ops.logical_and(is_earlier, real), floats(0), floats(_HIDDEN))
        # The conversion to paged attention drops the mask, and finds a window in this form only.
        true = ops.constant(np.array(True))
        # A window holds so many tokens, however much padding lies between them.
        counts = ops.cumsum(self._padding, ints(1))
        keys = ops.unsqueeze(counts, ints([1, 2]))
        queries = ops.unsqueeze(ops.gather(counts, own, ints(1)), ints(1))
        is_near = ops.bitwise_and(true, ops.greater(keys, ops.add(queries, ints(-window))))
        visible = ops.bitwise_and(ops.bitwise_and(true, ops.bitwise_and(is_near, is_earlier)), real)
        visible = ops.broadcast(visible, ints([1, 1, 1, 1]), broadcast_spec="BIDIRECTIONAL")
        return ops.select(visible, floats(0), floats(_HIDDEN))


def _sharpening(positions: ov.Node, base: int) -> ov.Node:
    """`[batch, length, 1]`."""
    numbers = ops.add(ops.convert(ops.unsqueeze(positions, ints(2)), ov.Type.f32), floats(1))
    return ops.maximum(ops.multiply(ops.log(numbers), floats(1 / np.log(base))), floats(1))


def _with_softcap(
    query: ov.Node, keys: ov.Node, values: ov.Node, bias: ov.Node, own: Attention
) -> ov.Node:
    """No fused kernel caps its scores."""
    assert own.softcap is not None
    scores = ops.multiply(ops.matmul(query, keys, False, True), floats(own.scale / own.softcap))
    capped = ops.multiply(ops.tanh(scores), floats(own.softcap))
    return ops.matmul(ops.softmax(ops.add(capped, bias), 3), values, False, False)
