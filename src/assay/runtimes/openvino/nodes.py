"""Small constants and shapes."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino import opset13 as ops


def ints(values: int | Sequence[int]) -> ov.Node:
    return ops.constant(np.array(values, np.int64))


def floats(values: object) -> ov.Node:
    return ops.constant(np.array(values, np.float32))


def parameter(name: str, shape: list[int], dtype: ov.Type) -> ov.Node:
    node = ops.parameter(shape, dtype, name=name)
    node.output(0).set_names({name})
    return node


def dimensions(x: ov.Node, axes: int | Sequence[int]) -> ov.Node:
    return ops.gather(ops.shape_of(x), ints(axes), ints(0))
