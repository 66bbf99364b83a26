"""Read and compile a variant's model with its settings, and time both."""

import time
from collections import Counter
from pathlib import Path

import openvino as ov

from assay.artifact import read_manifest
from assay.config.devices import index_of, kind_of
from assay.errors import AssayError
from assay.runtimes.openvino import interface
from assay.runtimes.openvino.graph import shared_core
from assay.runtimes.openvino.properties import (
    compile_properties,
    settings_in_force,
    wanted_settings,
)
from assay.session import SessionSettings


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
    def __init__(
        self, folder: Path, settings: SessionSettings, file: str = interface.MODEL
    ) -> None:
        self.manifest = read_manifest(folder)
        self._core, self._device = shared_core(), settings.device.upper().replace(":", ".")
        start = time.perf_counter()
        file = self.manifest.get("graph", {}).get("file", file)
        self.model = self._core.read_model(folder / file)
        self.times = {"read_ms": (time.perf_counter() - start) * 1000, "compile_ms": 0.0}
        self._wanted = wanted_settings(self.model, self.manifest["settings"], settings)
        self._properties = compile_properties(self._wanted, settings)
        self._halves = settings.chosen.cache_halves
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
