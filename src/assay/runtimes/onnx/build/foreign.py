"""What another tool's ONNX graph takes and gives, and so how to run it."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import onnx_ir as ir
from google.protobuf.message import DecodeError

from assay.artifact import GENAI_CONFIG
from assay.errors import AssayError
from assay.model.outline import Outline
from assay.runtimes import interface
from assay.runtimes.foreign import Foreign, check_sizes

_PRECISIONS = {"FLOAT": "fp32", "FLOAT16": "fp16", "BFLOAT16": "bf16"}
_PRECISIONS |= {"INT8": "int8", "UINT8": "int8", "INT4": "int4", "UINT4": "int4"}
_INTEGER_PRODUCTS = {
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "QLinearMatMul",
}
_OPTIONAL = {interface.POSITION_IDS, interface.USE_CACHE_BRANCH}


def inspect_graph(path: Path, outline: Outline) -> Foreign:
    try:
        model = ir.load(path)
    except DecodeError:
        raise AssayError(f"{path} is damaged, or is not ONNX. Export or copy it again.") from None
    graph = model.graph
    inputs = {str(v.name): v for v in graph.inputs if v.name not in graph.initializers}
    outputs = {str(value.name): value for value in graph.outputs}
    parts = list(outline.caches)
    past = [interface.past(*part) for part in parts]
    needed = [interface.INPUT_IDS, interface.ATTENTION_MASK, *past]
    missing = [name for name in needed if name not in inputs]
    given = [interface.LOGITS, *(interface.present(*part) for part in parts)]
    if missing := missing + [name for name in given if name not in outputs]:
        raise AssayError(
            f"{path} has no {missing[0]}. Use a decoder with a cache (optimum's task "
            f"text-generation-with-past), made from this model of {len(parts) // 2} layers."
        )
    if unknown := sorted(inputs.keys() - needed - _OPTIONAL):
        raise AssayError(
            f"{path} needs the input {unknown[0]}, which llm-assay cannot give. "
            "Use a plain decoder that was made from this model."
        )
    _, kv_heads, _, head_dim = _dimensions(inputs[past[0]], 4)
    _, positions, vocabulary = _dimensions(outputs[interface.LOGITS], 3)
    check_sizes(path, outline, vocabulary=vocabulary, kv_heads=kv_heads, head_dim=head_dim)

    nodes = list(graph.all_nodes())
    tensors = [v.const_value for g in model.graphs() for v in g.initializers.values()]
    tensors += [a.as_tensor() for n in nodes for a in n.attributes.values() if _is_tensor(a)]
    files = {path.name: 0}
    for tensor in tensors:
        if isinstance(tensor, ir.ExternalTensor):
            name = os.path.normpath(tensor.location)
            files[name] = max(files.get(name, 0), (tensor.offset or 0) + tensor.nbytes)
    users = {use.node.op_type for name in past for use in inputs[name].uses()} - {"Shape"}
    config = path.parent / GENAI_CONFIG  # which may be another graph's
    has_config = config.is_file() and f'"{path.name}"'.encode() in config.read_bytes()
    described = interface.ForeignGraph(
        file=path.name,
        cache="shared" if users == {"GroupQueryAttention"} else "growing",
        logits="last" if positions == 1 else "all",
        rounds_activations=any(map(_rounds_activations, nodes)),
    )
    return Foreign(files, _weights(nodes, tensors), described, (GENAI_CONFIG,) * has_config)


def _dimensions(value: ir.Value, rank: int) -> list[Any]:
    return list(value.shape) if value.shape and len(value.shape) == rank else [None] * rank


def _is_tensor(attribute: ir.Attr) -> bool:
    return attribute.type == ir.AttributeType.TENSOR


def _weights(nodes: list[ir.Node], tensors: list[Any]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for size in (node.attributes.get_int for node in nodes if node.op_type == "MatMulNBits"):
        counts[f"int{size('bits', 4)}"] += size("N", 0) * size("K", 0)
    # MatMulNBits packs any width into bytes, so then the tensors' own types say nothing.
    for tensor in [] if counts else tensors:
        if tensor is not None and len(tensor.shape) > 1 and tensor.dtype.name in _PRECISIONS:
            counts[_PRECISIONS[tensor.dtype.name]] += tensor.size
    return counts


def _rounds_activations(node: ir.Node) -> bool:
    if node.op_type == "MatMulNBits":
        return node.attributes.get_int("accuracy_level", 0) == 4
    return node.op_type in _INTEGER_PRODUCTS
