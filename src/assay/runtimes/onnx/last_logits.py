"""Run the output head on each row's last real token only."""

import onnx_ir as ir

from assay.runtimes.onnx import interface
from assay.runtimes.onnx.graph import Builder, made_by, operand


def keep_last_logits(model: ir.Model) -> None:
    """`logits` becomes `[batch, 1, vocabulary]`. Rows must be padded on the right."""
    build = Builder(model.graph)
    inputs = {value.name: value for value in model.graph.inputs}
    logits = model.graph.outputs[0]
    cast = made_by(logits, "Cast")
    head = (operand(cast, 0) if cast else logits).producer()
    assert head is not None
    assert logits.shape is not None
    batch, _, vocabulary = logits.shape

    # Only a first prompt is padded. After it, a row holds at least as many tokens as are new.
    held = build.op("ReduceSum", inputs[interface.ATTENTION_MASK], build.constant([1]))
    new = build.op("Shape", inputs[interface.INPUT_IDS], start=1)
    last = build.op("Sub", build.op("Min", held, new), build.constant(1))
    indices = build.op("Unsqueeze", last, build.constant([2]))
    head.replace_input_with(0, build.op("GatherND", head.inputs[0], indices, batch_dims=1))
    # The 1 is how ONNX Runtime GenAI knows that it gets the last position only.
    logits.shape = head.outputs[0].shape = ir.Shape([batch, 1, vocabulary])
