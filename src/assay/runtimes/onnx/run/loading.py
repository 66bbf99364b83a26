"""Open a graph in ONNX Runtime with a variant's settings, on the provider that was asked for."""

import mmap
import struct
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as native

from assay.config.base import suggest
from assay.config.devices import index_of, kind_of
from assay.errors import AssayError
from assay.model.outline import Outline
from assay.runtimes import interface
from assay.runtimes.interface import ForeignGraph, GraphVariantManifest
from assay.session import SessionSettings

if TYPE_CHECKING:  # a variant runs on the CPU without NVML's package
    from assay.gpus import Target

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
_SWITCHES = dict.fromkeys(("true", "yes", "on"), "1") | dict.fromkeys(("false", "no", "off"), "0")
_KEY_FAMILIES = ("session.", "optimization.", "mlas.", "ep.")
TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int64)": np.int64,
    "tensor(int32)": np.int32,
    "tensor(bool)": np.bool_,
}
# In the fat binaries of a CUDA library.
_SECTION, _MAGIC = b".nv_fatbin\0", 0xBA55ED50
_PTX, _CUBIN = 1, 2
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}  # by flag


def require_device(device: str) -> None:
    kind = kind_of(device)
    if PROVIDERS[kind] not in ort.get_available_providers():
        remedy = _REMEDIES.get(kind, f"Install onnxruntime-{kind} in place of onnxruntime")
        raise AssayError(
            f"this build of ONNX Runtime has no {PROVIDERS[kind]}. {remedy}, or use the device cpu."
        )
    if kind == "cuda" and _CUDA_LIBRARY.exists():
        from assay.gpus import missing_code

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


def graph_for(foreign: ForeignGraph | None, all_positions: bool) -> tuple[str, bool]:
    """The file to run, and whether it gives every position's logits. Another tool has only one."""
    if foreign:
        return foreign.file, foreign.logits == "all"
    return interface.MODEL if all_positions else interface.LAST_LOGITS_MODEL, all_positions


def rotary_length(outline: Outline, capacity: int) -> int:
    """The least length that has the rotary frequencies of a text that fills the `capacity`."""
    return max((n + 1 for n in outline.rotary_thresholds if n < capacity), default=0)


def load(
    graph: Path,
    settings: SessionSettings,
    cuda_graph: bool = False,
    prepare: Callable[[Any], None] | None = None,
) -> Any:
    """`prepare` gets the session's options last."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = settings.threads
    providers = providers_for(settings.device, options, cuda_graph, settings.fixed_shapes)
    for name, value in (settings.chosen.options or {}).items():
        _set(options, name.lower(), value)
    if settings.profile and settings.scratch:
        options.enable_profiling = True
        options.profile_file_prefix = str(settings.scratch / graph.stem)
    if prepare:
        prepare(options)
    try:
        session = ort.InferenceSession(graph, options, providers, enable_fallback=False)
    except native.NotImplemented as error:
        raise AssayError(
            f"ONNX Runtime lacks an operator of this graph ({error}). Use openvino, and name a "
            "file in parity.text."
        ) from None
    refuse_fallback(session, settings.device)
    return session


def describe(session: Any, folder: Path, settings: SessionSettings) -> dict[str, str]:
    manifest, provider = GraphVariantManifest.read(folder), PROVIDERS[kind_of(settings.device)]
    past = next(port for port in session.get_inputs() if port.name.startswith(interface.PAST))
    fp16 = TYPES[past.type] is np.float16
    described = {"provider": provider, "cache_precision": "fp16" if fp16 else "fp32"}
    if settings.device != "cpu":  # whose kernels widen the weights, and round no activations
        return described | {"compute": described["cache_precision"]}
    is_quantized = manifest.settings.precision.startswith("int")
    if manifest.graph.rounds_activations if manifest.graph else is_quantized:
        return described | {"compute": "int8"}
    # A GPU build crashes when asked for its kernels, unless it finds every provider's libraries.
    has_kernel = (
        fp16
        and ort.get_device() == "CPU"
        and any(
            (kernel.provider, kernel.op_name) == (provider, "MatMul")
            and "tensor(float16)" in kernel.type_constraints["T"]
            for kernel in native.get_all_opkernel_def()
        )
    )
    return described | {"compute": "fp16" if has_kernel else "fp32"}


def check_option(name: str, value: str) -> None:
    _set(ort.SessionOptions(), name.lower(), value)
    if "." in name and not _is_config_key(name.lower()):
        raise AssayError(
            "this build of ONNX Runtime has no such key. Check its spelling against "
            "onnxruntime_session_options_config_keys.h."
        )


def _set(options: Any, name: str, value: str) -> None:
    """A name with a dot is a config entry; any other is an attribute of SessionOptions."""
    if "." in name:
        options.add_session_config_entry(name, _SWITCHES.get(value.lower(), value))
        return
    attributes = [
        key for key, kind in vars(ort.SessionOptions).items() if isinstance(kind, property)
    ]
    if name not in attributes:
        raise AssayError(f"ONNX Runtime has no such option. {suggest(name, attributes)}")
    kind = type(getattr(options, name))
    members = {"true": True, "false": False} if kind is bool else getattr(kind, "__members__", {})
    choices = {key.lower(): member for key, member in members.items()}
    try:
        setattr(options, name, choices[value.lower()] if choices else kind(value))
    except (KeyError, ValueError, TypeError, RuntimeError):
        remedy = suggest(value, choices) if choices else "Write a whole number within its range."
        raise AssayError(f"ONNX Runtime refuses the value {value!r}. {remedy}") from None


def _is_config_key(name: str) -> bool:
    """ONNX Runtime ignores a key that it does not know, and lists none. Its library holds them."""
    if not name.startswith(_KEY_FAMILIES):
        return False
    with (
        Path(native.__file__).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        return library.find(b"\0" + name.encode() + b"\0") >= 0


@cache
def targets(library: Path) -> frozenset["Target"]:
    """The GPUs that a CUDA library has code for, from the headers of its fat binaries.

    ONNX Runtime does not say. Its provider starts on any GPU, and fails at the first kernel.
    """
    from assay.gpus import Target

    with library.open("rb", buffering=0) as file:
        return frozenset(
            Target.of(number, kind == _PTX, "".join(s for f, s in _SUFFIXES.items() if flags & f))
            for kind, number, flags in _entries(file)
        )


def _entries(file: BinaryIO) -> Iterator[tuple[int, int, int]]:
    """The kind, the compute capability and the flags of each piece of code."""
    at, end = _section(file)
    while at < end:
        magic, header, size = _read(file, at, "<I2xHQ")
        if magic != _MAGIC:  # padding between two
            at += 8
            continue
        entry, at = at + header, at + header + size
        while entry < at:
            kind, header, size, capability, flags = _read(file, entry, "<H2xIQ12xI8xQ")
            if kind in (_PTX, _CUBIN):
                yield kind, capability, flags
            entry += header + size


def _section(file: BinaryIO) -> tuple[int, int]:
    """Where the fat binaries start and end in a 64-bit ELF file."""
    table, size, count, names = _read(file, 0x28, "<Q10xHHH")
    sections = [_read(file, table + n * size, "<I20xQQ") for n in range(count)]
    for name, start, length in sections:
        file.seek(sections[names][1] + name)
        if file.read(len(_SECTION)) == _SECTION:
            return start, start + length
    return 0, 0


def _read(file: BinaryIO, at: int, layout: str) -> tuple[int, ...]:
    file.seek(at)
    return struct.unpack(layout, file.read(struct.calcsize(layout)))
