"""After the last attention, compute each row's last real token only."""

import onnx_ir as ir

from assay.runtimes.onnx import interface
from assay.runtimes.onnx.graph import Builder, nodes


def keep_last_logits(model: ir.Model) -> None:
    """`logits` becomes `[batch, 1, vocabulary]`. Rows must be padded on the right.

    Only attention mixes positions, so the last layer's MLP is spared the others, as the head is.
    """
    graph = model.graph
    inputs = {value.name: value for value in graph.inputs}
    logits = graph.outputs[0]
    assert logits.shape is not None
    batch, _, vocabulary = logits.shape
    attention = nodes(graph, "GroupQueryAttention")[-1]
    per_token = _after(graph, inputs[interface.INPUT_IDS])
    tail = _after(graph, attention.outputs[0])

    # Only a first prompt is padded. After it, a row holds at least as many tokens as are new.
    build = Builder(graph)
    held = build.op("ReduceSum", inputs[interface.ATTENTION_MASK], build.constant([1]))
    new = build.op("Shape", inputs[interface.INPUT_IDS], start=1)
    last = build.op("Sub", build.op("Min", held, new), build.constant(1))
    indices = build.op("Unsqueeze", last, build.constant([2]))
    for node in tail:
        for index, value in enumerate(node.inputs):
            if value is not None and value.producer() in per_token and value.producer() not in tail:
                node.replace_input_with(index, build.op("GatherND", value, indices, batch_dims=1))
        for output in node.outputs:
            output.shape = None
    # The 1 is how ONNX Runtime GenAI knows that it gets the last position only.
    logits.shape = ir.Shape([batch, 1, vocabulary])


def _after(graph: ir.Graph, start: ir.Value) -> dict[ir.Node, None]:
    """The nodes of a sorted graph that depend on `start`, in order."""
    found: dict[ir.Node, None] = {}
    for node in graph:
        if any(value is start or (value and value.producer() in found) for value in node.inputs):
            found[node] = None
    return found
