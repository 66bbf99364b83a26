"""Rewrites for ONNX Runtime. Each takes a graph and returns how often it fired."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from assay.runtimes.onnx import interface
from assay.runtimes.onnx.build.graph import VENDOR, Builder, made_by, nodes, operand, replace, tidy


class _Projection(NamedTuple):
    x: ir.Value
    weight: ir.Value  # [outputs, inputs]
    bias: ir.Value | None


def pack_projections(build: Builder, values: Sequence[ir.Value | None]) -> ir.Value | None:
    """`values` side by side from one matmul, if they are projections of the same input."""
    parts = [part for value in values if (part := _projection(value))]
    if len(parts) < len(values) or len({(part.x, part.bias is None) for part in parts}) > 1:
        return None
    weight = build.op("Concat", *(part.weight for part in parts), axis=0)
    packed = build.op("MatMul", parts[0].x, build.op("Transpose", weight))
    if parts[0].bias is None:
        return packed
    return build.op("Add", packed, build.op("Concat", *(part.bias for part in parts), axis=0))


def outputs_of(value: ir.Value) -> int:
    """The width of a projection's result."""
    projection = _projection(value)
    assert projection is not None
    assert projection.weight.shape is not None
    return projection.weight.shape.numpy()[0]


def _projection(value: ir.Value | None) -> _Projection | None:
    bias = None
    if add := made_by(value, "Add"):
        value, bias = add.inputs
    matmul = made_by(value, "MatMul")
    if matmul is None or (transpose := made_by(matmul.inputs[1], "Transpose")) is None:
        return None
    return _Projection(operand(matmul, 0), operand(transpose, 0), bias)


# RotaryEmbedding twice, then Attention → GroupQueryAttention with the rotation inside.
#
# The fused operator takes positions from the mask's row sums, so `position_ids` goes. It can write
# the present cache over the past one. `any_padding` gives it rows in the form that it needs.


def fuse_attention(graph: ir.Graph) -> int:
    build = Builder(graph)
    inputs = {value.name: value for value in graph.inputs}
    lengths, last_positions, total = lengths_of(build, inputs[interface.ATTENTION_MASK])

    count = 0
    for node in nodes(graph, "Attention"):
        query, key = (made_by(value, "RotaryEmbedding") for value in node.inputs[:2])
        if query is None or key is None or query.inputs[1:] != key.inputs[1:]:
            continue
        unrotated = [query.inputs[0], key.inputs[0], node.inputs[2]]
        fused = build.node(
            "GroupQueryAttention",
            [*unrotated, *node.inputs[4:6], last_positions, total, *query.inputs[1:3]],
            outputs=3,
            domain=VENDOR,
            num_heads=node.attributes.get_int("q_num_heads"),
            kv_num_heads=node.attributes.get_int("kv_num_heads"),
            scale=node.attributes.get_float("scale"),
            do_rotary=1,
            rotary_interleaved=query.attributes.get_int("interleaved", 0),
            **_further_attributes(node),
        )
        for old, new in zip(node.outputs, fused, strict=True):
            replace(old, new)
        count += 1
    positions = inputs[interface.POSITION_IDS]
    if any(node.op_type != "RotaryEmbedding" for node in positions.consumers()):
        replace(positions, _positions(build, inputs[interface.INPUT_IDS], lengths))
    return count


def lengths_of(build: Builder, mask: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The rows' lengths; and for the operator, their last positions and the mask's width."""
    one = build.constant(1)
    lengths = build.op("ReduceSum", mask, build.constant([1]), keepdims=0)
    last_positions = build.cast(build.op("Sub", lengths, one), ir.DataType.INT32)
    total = build.cast(build.op("Gather", build.op("Shape", mask), one), ir.DataType.INT32)
    return lengths, last_positions, total


def _positions(build: Builder, tokens: ir.Value, lengths: ir.Value) -> ir.Value:
    """Each row's new tokens are the last that its length counts."""
    zero, one = build.constant(0), build.constant(1)
    new = build.op("Gather", build.op("Shape", tokens), one)
    past = build.op("Max", build.op("Sub", lengths, new), zero)
    past = build.op("Unsqueeze", past, build.constant([1]))
    return build.op("Add", past, build.op("Range", zero, new, one))


def _further_attributes(attention: ir.Node) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if softcap := attention.attributes.get_float("softcap"):
        found["softcap"] = softcap
    both = made_by(attention.inputs[3], "And")
    if both and (is_near := made_by(both.inputs[1], "Less")):
        window = ir.convenience.get_const_tensor(operand(is_near, 1))
        assert window is not None
        found["local_window_size"] = int(window.numpy())
    return found


def pack_qkv(graph: ir.Graph) -> int:
    build = Builder(graph)
    count = 0
    for node in nodes(graph, "GroupQueryAttention"):
        given = [operand(node, index) for index in range(3)]
        projected = list(map(_unscaled, given))
        if not (packed := pack_projections(build, projected)):
            continue
        if projected == given:
            for index, value in enumerate([packed, None, None]):
                node.replace_input_with(index, value)
        else:
            widths = build.constant(list(map(outputs_of, projected)))
            parts = build.node("Split", [packed, widths], outputs=3, axis=-1)
            for old, new in zip(projected, parts, strict=True):
                old.replace_all_uses_with(new)
        count += 1
    return count


def _unscaled(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type in ("Reshape", "RMSNormalization", "Mul"):
        value = operand(node, 0)
    return value


def pack_gate_up(graph: ir.Graph) -> int:
    build = Builder(graph)
    count = 0
    for product in nodes(graph, "Mul"):
        activation = made_by(product.inputs[0], "QuickGelu") or made_by(product.inputs[0], "Gelu")
        if activation is None:
            continue
        parts = [activation.inputs[0], product.inputs[1]]
        if packed := pack_projections(build, parts):
            gate, up = build.node("Split", [packed], outputs=2, axis=-1, num_outputs=2)
            activation.replace_input_with(0, gate)
            product.replace_input_with(1, up)
            count += 1
    return count


def fuse_silu(graph: ir.Graph) -> int:
    build = Builder(graph)
    count = 0
    for product in nodes(graph, "Mul"):
        x, sigmoid = product.inputs[0], made_by(product.inputs[1], "Sigmoid")
        if sigmoid is not None and sigmoid.inputs[0] is x:
            replace(product.outputs[0], build.op("QuickGelu", x, domain=VENDOR, alpha=1.0))
            count += 1
    return count


def fuse_skip_norm(graph: ir.Graph) -> int:
    build = Builder(graph)
    count = 0
    for norm in nodes(graph, "RMSNormalization"):
        add = made_by(norm.inputs[0], "Add")
        if add is None or operand(add, 1).is_graph_input():  # as a bias is
            continue
        normed, mean, inverse_deviation, total = build.node(
            "SkipSimplifiedLayerNormalization",
            [*add.inputs, norm.inputs[1]],
            outputs=4,
            domain=VENDOR,
            epsilon=norm.attributes.get_float("epsilon"),
        )
        mean.name = inverse_deviation.name = ""  # an unnamed output is not computed
        replace(norm.outputs[0], normed)
        replace(add.outputs[0], total)
        count += 1
    return count


REWRITES = {
    "grouped_query_attention": fuse_attention,
    "packed_qkv": pack_qkv,
    "skip_norm": fuse_skip_norm,
    "silu": fuse_silu,
    "packed_gate_up": pack_gate_up,
}


def optimize(model: ir.Model) -> dict[str, int]:
    """Rewrite a portable graph in place, and return each rewrite's count."""
    counts = {}
    for name, rewrite in REWRITES.items():
        counts[name] = rewrite(model.graph)
        tidy(model)
    return counts
