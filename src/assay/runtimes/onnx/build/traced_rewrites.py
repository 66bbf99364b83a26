"""The rewrites that hold for any model's graph, and not only for one that was built here."""

from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from assay.model.outline import Outline
from assay.runtimes.onnx import interface
from assay.runtimes.onnx.build.graph import VENDOR, Builder, made_by, nodes, operand, replace, tidy
from assay.runtimes.onnx.build.rewrites import fuse_silu, lengths_of


def optimize_traced(model: ir.Model, outline: Outline) -> tuple[ir.Model, dict[str, int]]:
    """The rewritten graph, and each rewrite's count."""
    model = with_fused_attention(model, outline) or model
    counts = {
        "grouped_query_attention": len(nodes(model.graph, "GroupQueryAttention")),
        "silu": fuse_silu(model.graph),
    }
    settle(model)
    return model, counts


def settle(model: ir.Model) -> None:
    """What a traced graph needs before its weights are bound. It adds no vendor's operator."""
    _widen_bf16(model.graph)
    tidy(model)
    # torch's notes of types and shapes would not hold in fp16, or for the last position alone.
    for value in (output for node in model.graph for output in node.outputs):
        if not value.is_graph_output():
            value.type = value.shape = None


def _widen_bf16(graph: ir.Graph) -> None:
    """Some models ask for bf16 in places, in which the CPU provider has no arithmetic."""
    build = Builder(graph)
    for node in nodes(graph, "Add", "Sub", "Mul", "Div"):
        if node.outputs[0].dtype == ir.DataType.BFLOAT16:
            wide = [build.cast(operand(node, n), ir.DataType.FLOAT) for n in (0, 1)]
            replace(
                node.outputs[0], build.cast(build.op(node.op_type, *wide), ir.DataType.BFLOAT16)
            )


# A traced graph's Attention over a joined cache → GroupQueryAttention, which writes it in place.
#
# The fused operator makes its own mask, so each layer's is first evaluated and compared.

_REPEATS = ("Reshape", "Expand", "Unsqueeze")  # of each key or value head, once per query head
_HEAD_MULTIPLE = 8
_SWAP = [0, 2, 1, 3]


def with_fused_attention(model: ir.Model, outline: Outline) -> ir.Model | None:
    """A copy. The session keeps one kind of cache, so it is all layers or none."""
    if not outline.attends_only:
        return None
    model = model.clone()
    graph, build = model.graph, Builder(model.graph)
    attention = nodes(graph, "Attention")
    (kv_heads, width), *other_shapes = set(outline.caches.values())
    if other_shapes or width % _HEAD_MULTIPLE or 2 * len(attention) != len(outline.caches):
        return None
    window_of = cache(lambda mask: _window(model, mask, outline))
    found = [
        (node, _joins(node), len(node.inputs) == 4 and window_of(node.inputs[3]))
        for node in attention
    ]
    if not all(joins and window for _, joins, window in found):
        return None

    mask = next(value for value in graph.inputs if value.name == interface.ATTENTION_MASK)
    old_readers = _readers(mask)
    _, *lengths = lengths_of(build, mask)
    for node, joins, window in found:
        query = operand(node, 0)
        assert query.shape is not None
        heads = query.shape[1]
        flat = [
            build.op("Reshape", build.op("Transpose", x, perm=_SWAP), build.constant([0, 0, -1]))
            for x in (query, *(join.inputs[1] for join in joins))
        ]
        attended, *present = build.node(
            "GroupQueryAttention",
            [*flat, *(join.inputs[0] for join in joins), *lengths],
            outputs=3,
            domain=VENDOR,
            num_heads=heads,
            kv_num_heads=kv_heads,
            scale=node.attributes.get_float("scale", width**-0.5),
            local_window_size=window,
        )
        split = build.op("Reshape", attended, build.constant([0, 0, heads, width]))
        replace(node.outputs[0], build.op("Transpose", split, perm=_SWAP))
        for join, new in zip(joins, present, strict=True):
            replace(join.outputs[0], new)
    tidy(model)
    # The cache and the mask are now as wide as the session's capacity, whatever they hold.
    caches = [
        v
        for node in nodes(graph, "GroupQueryAttention")
        for v in (*node.inputs[3:5], *node.outputs[1:])
    ]
    readers = {node.op_type for value in caches if value for node in _readers(value)}
    is_alone = readers == {"GroupQueryAttention"} and old_readers.isdisjoint(mask.consumers())
    return model if is_alone else None


def _readers(value: ir.Value) -> set[ir.Node]:
    """But for those that take only the batch size from it."""
    return {
        n for n in value.consumers() if n.op_type != "Shape" or n.attributes.get_int("end") != 1
    }


def _joins(attention: ir.Node) -> list[ir.Node]:
    """The Concats of the past and the new keys and values, if that is what it attends to."""
    joins = []
    for value in attention.inputs[1:3]:
        while value and (node := value.producer()) and node.op_type in _REPEATS:
            value = node.inputs[0]
        join = made_by(value, "Concat")
        if not (join and operand(join, 0).is_graph_input() and join.outputs[0].is_graph_output()):
            return []
        joins.append(join)
    return joins


def _window(model: ir.Model, mask: ir.Value | None, outline: Outline) -> int | None:
    """Of a causal mask: its window, or -1. Any other mask, such as ALiBi's, gives None."""
    if mask is None or mask.dtype != ir.DataType.BOOL:
        return None
    inputs = [v for v in model.graph.inputs if v.name not in outline.shapes]
    try:
        part = ir.convenience.extract(model.graph, inputs, [mask])
    except ValueError:  # it depends on weights
        return None
    for value in (*part.inputs, *(output for node in part for output in node.outputs)):
        value.shape = None
    proto = ir.to_proto(ir.Model(part, ir_version=model.ir_version))
    session = ort.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    windows = {-1, outline.window or -1}
    for new, total in ((5, 5), (5, 8), (3, outline.context), (1, outline.context - 1)):
        own, columns = np.arange(total - new, total)[:, None], np.arange(total)
        past = np.zeros((1, 1, total - new, 1), np.float32)
        known: dict[str, Any] = {
            interface.INPUT_IDS: np.ones_like(own.T),
            interface.ATTENTION_MASK: np.ones_like(columns[None]),
            interface.POSITION_IDS: own.T,
        }
        (seen,) = session.run(None, {v.name: known.get(v.name, past) for v in session.get_inputs()})
        back = own - columns
        windows = {
            n for n in windows if (seen == (back >= 0) & (back < (n if n > 0 else total))).all()
        }
    return min(windows, default=None)
