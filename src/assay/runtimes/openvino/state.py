"""One layer's keys or values, as a state of the model."""

import openvino as ov
from openvino import opset13 as ops
from openvino.op.util import Variable, VariableInfo

from assay.runtimes.openvino.nodes import floats, ints


def read_state(
    layer: int, part: str, shape: tuple[int, int], batch: ov.Node, beams: ov.Node
) -> tuple[ov.Node, Variable]:
    """What it holds, for each beam, and the variable to assign the next call's state to."""
    heads, width = shape
    info = VariableInfo()
    info.data_shape = ov.PartialShape([-1, heads, -1, width])
    info.data_type = ov.Type.f32
    info.variable_id = f"past_key_values.{layer}.{part}present.{layer}.{part}"
    variable = Variable(info)
    no_tokens = ops.concat([batch, ints([heads, 0, width])], axis=0)
    past = ops.read_value(ops.broadcast(floats(0), no_tokens), variable)
    return ops.gather(past, beams, ints(0)), variable
