"""RotaryEmbedding twice, then Attention → GroupQueryAttention with the rotation inside.

The fused operator takes positions from the mask's row sums, so `position_ids` goes. It can write
the present cache over the past one. `any_padding` gives it rows in the form that it needs.
"""

from typing import Any

import onnx_ir as ir

from assay.runtimes.onnx import interface
from assay.runtimes.onnx.graph import VENDOR, Builder, made_by, nodes, operand, replace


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
