"""Which positions a graph gives logits for: each of the caller's, or each row's last real one."""

from pathlib import Path

import onnx_ir as ir

from assay.runtimes.onnx import interface
from assay.runtimes.onnx.any_padding import pack_rows
from assay.runtimes.onnx.graph import Builder, nodes, replace, save

_PER_POSITION = ("Add", "Mul", "Div", "Tanh", "Cast")  # what may follow a traced head


def save_pair(model: ir.Model, whole: Path, last: Path, is_traced: bool = False) -> None:
    """The graph for all positions, and the one whose `logits` is `[batch, 1, vocabulary]`."""
    for path in (whole, last):
        own = model.clone()
        own.graph.sort()
        places = pack_rows(own) if nodes(own.graph, "GroupQueryAttention") else None
        if path == last:
            columns = places.last if places else _last_real_column(own.graph)
            keep_last(own, _tail(own.graph, is_traced), columns)
        elif places:
            _keep_positions(own.graph, _tail(own.graph, is_traced), places.each)
        save(own, path)


def _tail(graph: ir.Graph, is_traced: bool) -> dict[ir.Node, None]:
    """The nodes in which no position sees another: all those after the last attention.

    In a traced graph, whose layers may reshape by the number of tokens, only those from the head.
    """
    if is_traced:
        return _from_head(Builder(graph))
    return after(graph, nodes(graph, "GroupQueryAttention", "Attention")[-1].outputs[0])


def _last_real_column(graph: ir.Graph) -> ir.Value:
    """Of the new tokens, in a graph whose mask lines up with its cache."""
    build, inputs = Builder(graph), {value.name: value for value in graph.inputs}
    new = build.op("Shape", inputs[interface.INPUT_IDS], start=1, end=2)
    bounds = build.op("Neg", new), build.constant([2**62]), build.constant([1])
    real = build.op("Slice", inputs[interface.ATTENTION_MASK], *bounds)
    return build.op("ArgMax", build.cast(real, ir.DataType.FLOAT), axis=1, select_last_index=1)


def keep_last(model: ir.Model, tail: dict[ir.Node, None], columns: ir.Value) -> None:
    """`columns` is `[batch, 1]`."""
    logits = model.graph.outputs[0]
    assert logits.shape is not None
    batch, _, vocabulary = logits.shape
    _keep_positions(model.graph, tail, columns)
    # The 1 is how ONNX Runtime GenAI knows that it gets the last position only.
    logits.shape = ir.Shape([batch, 1, vocabulary])


def _keep_positions(graph: ir.Graph, tail: dict[ir.Node, None], columns: ir.Value) -> None:
    """The nodes of `tail` get these columns of each row."""
    build = Builder(graph)
    per_token = after(graph, next(v for v in graph.inputs if v.name == interface.INPUT_IDS))
    indices = build.op("Unsqueeze", columns, build.constant([2]))
    for node in tail:
        for index, value in enumerate(node.inputs):
            if value is not None and value.producer() in per_token and value.producer() not in tail:
                node.replace_input_with(index, build.op("GatherND", value, indices, batch_dims=1))
        for output in node.outputs:
            if not output.is_graph_output():
                output.shape = None


def _from_head(build: Builder) -> dict[ir.Node, None]:
    """The last product and what follows it. If that is not plain, a new node after the logits."""
    graph = build.graph
    logits = graph.outputs[0]
    for head in reversed(nodes(graph, "MatMul", "MatMulNBits")):
        later = after(graph, head.outputs[0])
        if logits.producer() in (head, *later):
            if all(node.op_type in _PER_POSITION for node in later):
                return {head: None} | later
            break
    copy = ir.node("Identity", [None])
    graph.append(copy)
    replace(logits, copy.outputs[0])
    copy.replace_input_with(0, logits)
    return {copy: None}


def after(graph: ir.Graph, start: ir.Value) -> dict[ir.Node, None]:
    """The nodes of a sorted graph that depend on `start`, in order."""
    found: dict[ir.Node, None] = {}
    for node in graph:
        if any(value is start or (value and value.producer() in found) for value in node.inputs):
            found[node] = None
    return found
