"""Which kernels a compiled model really runs."""

from collections import Counter

import openvino as ov

FUSED_CACHE = "ScaledDotProductAttention[cache]"  # it appends to the key and value states itself


def count_kernels(compiled: ov.CompiledModel) -> dict[str, int]:
    """Counts by kernel type. Matmuls are told apart by the type in which they read weights."""
    counts: Counter[str] = Counter()
    for node in compiled.get_runtime_model().get_ordered_ops():
        kind = node.get_rt_info()["layerType"].astype(str)
        if kind == "FullyConnected":
            kind += f"[{node.get_input_element_type(1).get_type_name()}]"
        elif kind == "ScaledDotProductAttention" and node.get_output_size() == 3:
            kind = FUSED_CACHE
        if kind not in ("Const", "Input", "Output"):
            counts[kind] += 1
    return dict(sorted(counts.items()))
