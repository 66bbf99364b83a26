"""Three projections of one input → one, whose output GroupQueryAttention takes unsplit."""

import onnx_ir as ir

from assay.runtimes.onnx.graph import Builder, nodes
from assay.runtimes.onnx.rewrites.projections import pack_projections


def pack_qkv(graph: ir.Graph) -> int:
    build = Builder(graph)
    count = 0
    for node in nodes(graph, "GroupQueryAttention"):
        if packed := pack_projections(build, node.inputs[:3]):
            for index, value in enumerate([packed, None, None]):
                node.replace_input_with(index, value)
            count += 1
    return count
