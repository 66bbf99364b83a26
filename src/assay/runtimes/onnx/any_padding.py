"""Let a graph with GroupQueryAttention take rows that are padded anywhere.

The operator keeps each row's cache packed to the left, and takes positions from the mask's sums. So
a call's real tokens are moved to the front on the way in, and their logits back on the way out.

Sizes are added up on the host and only ever bound a Slice. A CUDA graph could not hold their copy
to the device.
"""

from typing import NamedTuple

import onnx_ir as ir

from assay.runtimes.onnx import interface
from assay.runtimes.onnx.graph import Builder, nodes, operand


class Places(NamedTuple):
    """Columns of the packed rows."""

    each: ir.Value  # [batch, length]: of each of the caller's columns
    last: ir.Value  # [batch, 1]: of each row's last real token


def pack_rows(model: ir.Model) -> Places:
    graph, build = model.graph, Builder(model.graph)
    inputs = {value.name: value for value in graph.inputs}
    tokens, mask = inputs[interface.INPUT_IDS], inputs[interface.ATTENTION_MASK]
    moved = {
        value: list(value.uses())
        for name, value in inputs.items()
        if name in (interface.INPUT_IDS, interface.POSITION_IDS)
    }
    (counted,) = (node.outputs[0] for node in mask.consumers() if node.op_type == "ReduceSum")
    counters, axis = list(counted.uses()), build.constant(1)

    def total(x: ir.Value) -> ir.Value:
        return build.op("ReduceSum", x, build.constant([1]))

    ones = build.cast(build.op("Equal", tokens, tokens), ir.DataType.INT64)
    past = operand(nodes(graph, "GroupQueryAttention")[0], 3)
    held = total(mask)
    if_long, if_short = _new_columns(build, mask, ones, past)
    real = build.op("Where", build.op("Less", held, total(ones)), if_short, if_long)
    padding, count = build.op("Sub", ones, real), total(real)
    ahead = (build.op("CumSum", x, axis, exclusive=1) for x in (real, padding))
    is_real = build.cast(real, ir.DataType.BOOL)
    places = build.op("Where", is_real, next(ahead), build.op("Add", count, next(ahead)))

    for value, uses in moved.items():
        packed = build.op("ScatterElements", value, places, value, axis=1)
        for node, index in uses:
            node.replace_input_with(index, packed)
    # For this call the padding counts as tokens after the real ones. The next call writes over it.
    lengths = build.reshape(build.op("Add", held, total(padding)), -1)
    for node, index in counters:
        node.replace_input_with(index, lengths)
    _choose_frequencies(build, mask, held, tokens, past)
    graph.sort()
    return Places(places, build.op("Sub", count, axis))


def _new_columns(build: Builder, mask: ir.Value, ones: ir.Value, past: ir.Value) -> list[ir.Value]:
    """The new tokens' part of the mask, for a long row and for one shorter than the call.

    Both are the mask's last columns, except in a token step, whose mask may hold each row's ones at
    its front, and in a mask as wide as a shared buffer. Then a long row's new tokens are all real,
    and a short row is a padded first prompt.
    """
    new, cached, width = _size(build, ones, 1), _size(build, past, 2), _size(build, mask, 1)
    one = build.constant([1])
    is_step, is_wide = (
        build.cast(build.op("Equal", *pair), ir.DataType.INT64)
        for pair in ((new, one), (cached, width))
    )
    lines_up = build.op("Sub", one, build.op("Max", is_step, is_wide))
    start = build.op("Sub", width, build.op("Mul", new, lines_up))
    extended = build.op("Concat", mask, ones, axis=1)
    return [
        build.op("Slice", extended, at, build.op("Add", at, new), one)
        for at in (start, build.op("Mod", start, width))
    ]


def _choose_frequencies(
    build: Builder, mask: ir.Value, held: ir.Value, tokens: ir.Value, past: ir.Value
) -> None:
    """By the longest row, or by the mask's width if that is a shared buffer's with slots to spare.

    The latter lets a caller keep one set of rotary frequencies for a whole text.
    """
    stated = [v for node in build.graph for v in node.outputs if v.name == interface.ROTARY_LENGTH]
    if not stated:
        return
    new, cached, width = _size(build, tokens, 1), _size(build, past, 2), _size(build, mask, 1)
    is_shared = build.op("And", build.op("Greater", width, new), build.op("Equal", cached, width))
    last_column = build.op("ReduceMax", build.slice(mask, -1, 2**62), keepdims=0)
    is_wide = build.op("And", is_shared, build.op("Equal", last_column, build.constant(0)))
    longest = build.op("ReduceMax", held, keepdims=0)
    stated[0].replace_all_uses_with(build.op("Where", is_wide, width, longest))


def _size(build: Builder, x: ir.Value, axis: int) -> ir.Value:
    return build.op("Shape", x, start=axis, end=axis + 1)
