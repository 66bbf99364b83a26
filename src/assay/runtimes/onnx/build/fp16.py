"""fp16 activations for the matmuls, the attention and its cache, and nothing else.

Trained models put values of tens of thousands into the residual stream, and the norms square
them, so the stream, the norms and the MLP's gated product stay in fp32.
"""

import numpy as np
import onnx_ir as ir

from assay.runtimes.onnx.build.graph import Builder, made_by, nodes, operand, replace, tidy

# The down projection writes the stream's largest values. It works on inputs that are this much
# smaller. As a power of two, that costs bits only below 4e-3, where they become subnormal.
HEADROOM = 64.0

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_FLOAT_INPUTS = {
    "MatMul": (0, 1),
    "MatMulNBits": (0, 2),
    "GroupQueryAttention": (0, 1, 2, 3, 4, 7, 8),
}


def narrow_activations(model: ir.Model) -> None:
    """Rewrite a graph whose weights are bound. `logits` stays fp32."""
    build = Builder(model.graph)
    # A traced graph also multiplies scores, routers' inputs and positions, which stay in fp32.
    narrowed = [
        node
        for node in nodes(model.graph, *_FLOAT_INPUTS)
        if node.op_type != "MatMul" or _widened(operand(node, 1))
    ]
    for node in (node for node in narrowed if node.op_type != "GroupQueryAttention"):
        reordered = made_by(node.inputs[0], "Gather")
        product = made_by((reordered or node).inputs[0], "Mul")
        if product is not None and not operand(product, 1).is_initializer():  # as factors are
            smaller = build.op("Mul", node.inputs[0], build.constant(1 / HEADROOM, np.float32))
            node.replace_input_with(0, smaller)
            _append(node.outputs[0], build.op("Mul", None, build.constant(HEADROOM, np.float32)))

    for node in narrowed:
        _append(node.outputs[0], build.cast(node.outputs[0], _FLOAT))
        for output in node.outputs:
            output.dtype = _HALF
    halves: dict[ir.Value, ir.Value] = {}
    for node in narrowed:
        for index in _FLOAT_INPUTS[node.op_type]:
            if index < len(node.inputs) and (value := node.inputs[index]) is not None:
                if value not in halves:
                    halves[value] = _as_half(build, value)
                node.replace_input_with(index, halves[value])
    tidy(model)


def _append(value: ir.Value, after: ir.Value) -> None:
    """Put the node that makes `after` between `value` and its users, as its first input."""
    node = after.producer()
    assert node is not None
    replace(value, after)
    node.replace_input_with(0, value)
    value.type = ir.TensorType(_FLOAT)  # its own object: a graph output's went to `after`


def _as_half(build: Builder, value: ir.Value) -> ir.Value:
    if value.is_graph_input():  # the cache
        value.dtype = _HALF
        return value
    return _widened(value) or build.cast(value, _HALF)


def _widened(value: ir.Value) -> ir.Value | None:
    """The fp16 value that it is a Cast of."""
    cast = made_by(value, "Cast")
    return operand(cast, 0) if cast is not None and operand(cast, 0).dtype == _HALF else None
