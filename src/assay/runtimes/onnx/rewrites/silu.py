"""`x * Sigmoid(x)` → QuickGelu, which is the same function when its alpha is 1."""

import onnx_ir as ir

from assay.runtimes.onnx.graph import VENDOR, Builder, made_by, nodes, replace


def fuse_silu(graph: ir.Graph) -> int:
    build = Builder(graph)
    count = 0
    for product in nodes(graph, "Mul"):
        x, sigmoid = product.inputs[0], made_by(product.inputs[1], "Sigmoid")
        if sigmoid is not None and sigmoid.inputs[0] is x:
            replace(product.outputs[0], build.op("QuickGelu", x, domain=VENDOR, alpha=1.0))
            count += 1
    return count
