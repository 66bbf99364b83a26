"""Compile a variant's model with its settings as OpenVINO's properties, and read those back."""

import time
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import openvino as ov

from assay.config.base import suggest
from assay.config.devices import index_of, kind_of
from assay.errors import AssayError
from assay.records import VariantSettings
from assay.runtimes.interface import GraphVariantManifest
from assay.runtimes.openvino import cache_halves
from assay.runtimes.openvino.graph import (
    MODEL,
    TYPES,
    runtime_options,
    shared_core,
    weight_group_size,
)
from assay.session import SessionSettings

FUSED_CACHE = "ScaledDotProductAttention[cache]"  # it appends to the key and value states itself
_PROPERTIES = {
    "threads": "INFERENCE_NUM_THREADS",
    "inference_precision": "INFERENCE_PRECISION_HINT",
    "cache_precision": "KV_CACHE_PRECISION",
    "activation_group_size": "DYNAMIC_QUANTIZATION_GROUP_SIZE",
    "pinning": "ENABLE_CPU_PINNING",
    "hyper_threading": "ENABLE_HYPER_THREADING",
}
_SWITCHES = {"true": "YES", "false": "NO"}
_VECTOR = 16  # activations that the int8 kernel takes at once
_OUR_NAMES = {theirs: ours for ours, theirs in TYPES.items()}


def require_device(device: str) -> None:
    """It names a plugin, never AUTO or HETERO, so OpenVINO cannot go to the CPU instead."""
    found = shared_core().available_devices
    own = [name for name in found if name.partition(".")[0] == kind_of(device).upper()]
    if index_of(device) >= len(own):
        raise AssayError(
            f"OpenVINO finds no {device}, only {', '.join(found)}. Install its driver, or use the "
            "device cpu."
        )


class Compiler:
    def __init__(self, folder: Path, settings: SessionSettings, file: str = MODEL) -> None:
        self.manifest = GraphVariantManifest.read(folder)
        self._core, self._device = shared_core(), settings.device.upper().replace(":", ".")
        start = time.perf_counter()
        file = self.manifest.graph.file if self.manifest.graph else file
        self.model = self._core.read_model(folder / file)
        self.times = {"read_ms": (time.perf_counter() - start) * 1000, "compile_ms": 0.0}
        self._wanted = wanted_settings(self.model, self.manifest.settings, settings)
        self._properties = compile_properties(self._wanted, settings)
        self._halves = cache_halves(settings.chosen)
        self.described: dict[str, str] = {}

    def compile(self, model: ov.Model) -> ov.CompiledModel:
        start = time.perf_counter()
        try:
            compiled = self._core.compile_model(model, self._device, self._properties)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]  # the others trace its own source
            raise AssayError(
                f"OpenVINO cannot compile the model ({cause}). "
                "Change the variant's settings or options."
            ) from None
        self.times["compile_ms"] += (time.perf_counter() - start) * 1000
        found = settings_in_force(compiled, self._wanted)
        if self._device != "CPU":
            found["device_name"] = self._core.get_property(self._device, "FULL_DEVICE_NAME")
        if self._halves:
            halves = (self._halves.get(half, found["cache_precision"]) for half in ("key", "value"))
            found["cache_precision"] = "/".join(dict.fromkeys(halves))
        rounded = found.get("activation_group_size", "0") != "0"
        self.described = found | {
            "compute": "int8" if rounded else found["inference_precision"],
            "model_cache": str(compiled.get_property("LOADED_FROM_CACHE")).lower(),
        }
        return compiled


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


def wanted_settings(
    model: ov.Model, variant: VariantSettings, settings: SessionSettings
) -> dict[str, str]:
    """By our names. Whatever changes the numbers is set, so that no plugin default decides it."""
    if settings.device != "cpu":
        return _for_accelerator(settings)
    group_size = (variant.group_size or 0) if variant.static else weight_group_size(model)
    defaults = runtime_options(variant.precision, group_size)
    wanted = {
        "inference_precision": variant.activations or "fp32",
        "cache_precision": _ours(defaults["KV_CACHE_PRECISION"]),
        "activation_group_size": defaults["DYNAMIC_QUANTIZATION_GROUP_SIZE"],
    }
    chosen = {key: value for key, value in settings.chosen.chosen.items() if key in _PROPERTIES}
    if not rounds_activations():
        if chosen.get("activation_group_size"):
            raise AssayError(
                "OpenVINO would ignore activation_group_size, since this processor has no VNNI. "
                "Use 0, or leave it out."
            )
        wanted["activation_group_size"] = "0"
    wanted |= {key: str(value).lower() for key, value in chosen.items()}
    if (narrow := wanted["inference_precision"]) != "fp32":
        # The plugin rounds fp32 activations only, and then has no other float type for the cache.
        narrowed = {"activation_group_size": "0", "cache_precision": narrow}
        wanted |= {key: value for key, value in narrowed.items() if key not in chosen}
    fitting = [size for size in range(_VECTOR, group_size + 1, _VECTOR) if group_size % size == 0]
    if int(wanted["activation_group_size"]) not in (0, *fitting):
        raise AssayError(
            f"OpenVINO would ignore activation_group_size {wanted['activation_group_size']} with "
            f"these weights' groups. Use {' or '.join(map(str, [*fitting[::-1][:4], 0]))}."
        )
    return wanted


@cache
def rounds_activations() -> bool:
    """Without VNNI the plugin takes a group size and reads it back, but multiplies in fp32."""
    info = Path("/proc/cpuinfo")
    return info.exists() and bool({"avx_vnni", "avx512_vnni"} & set(info.read_text().split()))


def _for_accelerator(settings: SessionSettings) -> dict[str, str]:
    """These compute in fp16. An NPU has no other choice to make."""
    chosen = {key: value for key, value in settings.chosen.chosen.items() if key in _PROPERTIES}
    wanted = {"inference_precision": "fp16"}
    if kind_of(settings.device) == "gpu":
        wanted |= {"cache_precision": "fp16", "activation_group_size": "0"}
    chosen.pop("threads", None)  # the host's
    if others := chosen.keys() - wanted.keys():
        raise AssayError(f"{settings.device} has no setting {min(others)}. Leave it out.")
    return wanted | {key: str(value).lower() for key, value in chosen.items()}


def compile_properties(wanted: Mapping[str, str], settings: SessionSettings) -> dict[str, str]:
    theirs = TYPES | _SWITCHES
    properties = {"PERFORMANCE_HINT": "LATENCY"}
    if settings.device == "cpu":
        properties["INFERENCE_NUM_THREADS"] = str(settings.threads)
    properties |= {_PROPERTIES[key]: theirs.get(value, value) for key, value in wanted.items()}
    if settings.chosen.model_cache and settings.scratch:
        properties["CACHE_DIR"] = str(settings.scratch / "compiled")
    if settings.profile:
        properties["PERF_COUNT"] = "YES"
    return properties | _passed_through(settings.chosen.options or {})


def settings_in_force(compiled: ov.CompiledModel, wanted: Mapping[str, str]) -> dict[str, str]:
    """The plugin replaces a value that it cannot honour and says nothing, so each is read back."""
    known = {*compiled.get_property("SUPPORTED_PROPERTIES"), *map(_PROPERTIES.get, wanted)}
    found = {k: _ours(compiled.get_property(n)) for k, n in _PROPERTIES.items() if n in known}
    for key, value in wanted.items():
        if found[key] == value:
            continue
        if key == "inference_precision":
            raise AssayError(
                f"OpenVINO cannot compute in {value} on this processor. Use fp32 for the "
                "variant's activations and inference_precision."
            )
        raise AssayError(
            f"OpenVINO would run with {key} {found[key]} on this machine, not {value}. "
            "Change the setting, or leave it out."
        )
    return found


def check_option(name: str, value: str) -> None:
    core = ov.Core()  # its own, since this changes it
    try:
        core.set_property("CPU", _passed_through({name: value}))
        core.get_property("CPU", "SUPPORTED_PROPERTIES")  # loads the plugin, which then checks
    except RuntimeError:
        supported = shared_core().get_property("CPU", "SUPPORTED_PROPERTIES")
        names = [key.lower() for key, access in supported.items() if access == "RW"]
        if name.lower() not in names:
            remedy = suggest(name, names)
            raise AssayError(f"OpenVINO's CPU plugin has no such property. {remedy}") from None
        raise AssayError(
            f"OpenVINO refuses the value {value!r}. Write it as OpenVINO's documentation does, "
            "in the same letter case."
        ) from None


def _passed_through(options: Mapping[str, str]) -> dict[str, str]:
    return {name.upper(): _SWITCHES.get(value.lower(), value) for name, value in options.items()}


def _ours(value: Any) -> str:
    text = value.get_type_name() if isinstance(value, ov.Type) else str(value).lower()
    return _OUR_NAMES.get(text, text)
