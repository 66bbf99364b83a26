"""One layer's keys, values or recurrent state, as a state of the model."""

from collections.abc import Sequence

import openvino as ov
from openvino import opset13 as ops
from openvino.op.util import Variable, VariableInfo

from assay.runtimes.openvino.nodes import floats, ints


def read_state(
    layer: int, part: str, shape: Sequence[int], batch: ov.Node, beams: ov.Node
) -> tuple[ov.Node, Variable]:
    """What it holds, for each beam, and the variable to assign the next call's state to.

    `shape` is that of one row, with -1 for an axis that grows.
    """
    info = VariableInfo()
    info.data_shape = ov.PartialShape([-1, *shape])
    info.data_type = ov.Type.f32
    info.variable_id = f"past_key_values.{layer}.{part}present.{layer}.{part}"
    variable = Variable(info)
    no_tokens = ops.concat([batch, ints([max(size, 0) for size in shape])], axis=0)
    past = ops.read_value(ops.broadcast(floats(0), no_tokens), variable)
    return ops.gather(past, beams, ints(0)), variable
