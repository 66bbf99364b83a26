"""ONNX Runtime's providers. Left alone, it runs on the CPU what one cannot, and only warns."""

from pathlib import Path
from typing import Any

import onnxruntime as ort

from assay.config.devices import index_of, kind_of
from assay.errors import AssayError

PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "rocm": "ROCMExecutionProvider",
    "migraphx": "MIGraphXExecutionProvider",
    "directml": "DmlExecutionProvider",
}
_REMEDIES = {
    "cuda": "Install onnxruntime-gpu in place of onnxruntime (for the workflow, --sdm conda does)"
}
_CUDA_LIBRARY = Path(ort.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
# Arithmetic on shapes is meant to stay on the CPU. These do the model's work.
_WORK = ("MatMul", "Gemm", "Attention", "Norm", "Quantize", "Softmax", "Gelu", "AllReduce")


def require_device(device: str) -> None:
    kind = kind_of(device)
    if PROVIDERS[kind] not in ort.get_available_providers():
        remedy = _REMEDIES.get(kind, f"Install onnxruntime-{kind} in place of onnxruntime")
        raise AssayError(
            f"this build of ONNX Runtime has no {PROVIDERS[kind]}. {remedy}, or use the device cpu."
        )
    if kind == "cuda" and _CUDA_LIBRARY.exists():
        from assay.gpus import missing_code  # only CUDA needs NVML
        from assay.runtimes.onnx.cuda_code import targets

        if why := missing_code("ONNX Runtime", targets(_CUDA_LIBRARY), device):
            raise AssayError(why)


def providers_for(device: str, options: Any, cuda_graph: bool, fixed_shapes: bool) -> list[Any]:
    """Also sets the `options` that the provider needs."""
    require_device(device)
    kind, own = kind_of(device), {"device_id": str(index_of(device))}
    if kind == "cpu":
        return [PROVIDERS[kind]]
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if kind == "directml":
        options.enable_mem_pattern = False
    if kind == "cuda":
        ort.preload_dlls()  # from NVIDIA's pip packages, which are on no search path
        # TF32 would round an fp32 variant's matmuls to ten bits.
        own |= {"use_tf32": "0", "enable_cuda_graph": str(int(cuda_graph))}
    # The arena never joins its blocks, so exact ones pile up where each request is a bit larger.
    if kind == "cuda" and fixed_shapes:
        own["arena_extend_strategy"] = "kSameAsRequested"  # else it grows by powers of two
        options.enable_mem_pattern = False  # the pattern's block would come on top
    return [(PROVIDERS[kind], own)]


def refuse_fallback(session: Any, device: str) -> None:
    if device == "cpu":
        return
    provider = PROVIDERS[kind_of(device)]
    if provider not in session.get_providers():
        raise AssayError(
            f"{provider} did not start on {device}, and ONNX Runtime would use the CPU. The lines "
            "above say why; check the driver, or use the device cpu."
        )
    left = {
        node.op_type
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name != provider
        for node in part.get_nodes()
        if any(word.lower() in node.op_type.lower() for word in _WORK)
    }
    if left:
        raise AssayError(
            f"{provider} cannot run this graph's {', '.join(sorted(left))}, and ONNX Runtime would "
            "use the CPU for them. Try activations: fp16 or portable: true, or use the device cpu."
        )
