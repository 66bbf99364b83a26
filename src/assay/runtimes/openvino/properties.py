"""From a variant's settings to the properties that OpenVINO compiles it with, and back."""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import openvino as ov

from assay.config.base import suggest
from assay.config.devices import kind_of
from assay.errors import AssayError
from assay.runtimes.openvino import interface
from assay.runtimes.openvino.graph import shared_core
from assay.session import SessionSettings

_PROPERTIES = {
    "threads": "INFERENCE_NUM_THREADS",
    "inference_precision": "INFERENCE_PRECISION_HINT",
    "cache_precision": "KV_CACHE_PRECISION",
    "activation_group_size": "DYNAMIC_QUANTIZATION_GROUP_SIZE",
    "pinning": "ENABLE_CPU_PINNING",
    "hyper_threading": "ENABLE_HYPER_THREADING",
}
_SWITCHES = {"true": "YES", "false": "NO"}
_COMPRESSED = ("u4", "i4", "u8", "i8")
_VECTOR = 16  # activations that the int8 kernel takes at once
_OUR_NAMES = {theirs: ours for ours, theirs in interface.TYPES.items()}


def wanted_settings(
    model: ov.Model, variant: Mapping[str, Any], settings: SessionSettings
) -> dict[str, str]:
    """By our names. Whatever changes the numbers is set, so that no plugin default decides it."""
    if settings.device != "cpu":
        return _for_accelerator(settings)
    group_size = variant.get("group_size", 0) if "static" in variant else weight_group_size(model)
    defaults = interface.runtime_options(variant["precision"], group_size)
    wanted = {
        "inference_precision": variant.get("activations", "fp32"),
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


def weight_group_size(model: ov.Model) -> int:
    """What divides the groups of all its compressed weights; 0 if it has none."""
    constants = [node for node in model.get_ops() if node.get_type_name() == "Constant"]
    integers = [n for n in constants if n.get_element_type().get_type_name() in _COMPRESSED]
    # A zero point's last axis is 1.
    return math.gcd(*(n.shape[-1] for n in integers if len(n.shape) > 1 and n.shape[-1] > 1))


def compile_properties(wanted: Mapping[str, str], settings: SessionSettings) -> dict[str, str]:
    theirs = interface.TYPES | _SWITCHES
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
