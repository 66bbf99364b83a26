"""Compute only the positions whose logits are wanted.

The stored model computes every position, as other loaders expect. OpenVINO GenAI makes a cut
like this one when it loads a model, before the head.
"""

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from assay.runtimes.openvino.nodes import parameter

KEPT = "kept"

_MIXERS = ("Attention", "AttentionExtension", "Softmax")


def gather_kept(model: ov.Model, axis: int) -> None:
    """Add an input with the indices, along `axis`, of the tokens to give logits for."""
    kept = parameter(KEPT, [-1], ov.Type.i32)
    for entry in _entries(model):
        entry.replace_source_output(
            ops.gather(entry.get_source_output(), kept, np.int32(axis)).output(0)
        )
    model.add_parameters([kept])
    model.validate_nodes_and_infer_types()


def _entries(model: ov.Model) -> list[ov.Input]:
    """Where the tokens enter the end of the model, in which no position sees another.

    That is the projection after the last attention, if only whole activations lead into what
    follows it. In a graph of another make, it may be the head, or else the output itself.
    """
    nodes = model.get_ordered_ops()
    variable = _after(nodes, model.get_parameters())
    attention = [node for node in nodes if node.get_type_name().endswith(_MIXERS)]
    last = _after(nodes, attention[-1:])
    matmuls = [n for n in nodes if n.get_type_name() == "MatMul" and n.get_instance_id() in last]
    for start in (*matmuls[:1], *matmuls[-1:]):
        tail = _after(nodes, [start])
        entries = [
            entry
            for node in nodes
            if node.get_instance_id() in tail
            for entry in node.inputs()
            if _source(entry) in variable and _source(entry) not in tail
        ]
        if all(len(e.get_partial_shape()) == 3 and e.get_element_type().is_real() for e in entries):
            return entries
    return model.get_results()[0].inputs()


def _source(entry: ov.Input) -> int:
    return entry.get_source_output().get_node().get_instance_id()


def _after(nodes: list[ov.Node], starts: list[ov.Node]) -> set[int]:
    """The ids of `starts` and of the nodes that depend on them."""
    found = {node.get_instance_id() for node in starts}
    for node in nodes:
        if any(_source(entry) in found for entry in node.inputs()):
            found.add(node.get_instance_id())
    return found
