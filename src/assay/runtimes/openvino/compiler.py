"""Read and compile a variant's model with its settings, and time both."""

import time
from pathlib import Path

import openvino as ov

from assay.artifact import read_manifest
from assay.runtimes.openvino import interface
from assay.runtimes.openvino.properties import (
    compile_properties,
    settings_in_force,
    wanted_settings,
)
from assay.session import SessionSettings


class Compiler:
    def __init__(self, folder: Path, settings: SessionSettings) -> None:
        self.manifest = read_manifest(folder)
        self._core, self._device = ov.Core(), settings.device.upper()
        start = time.perf_counter()
        file = self.manifest.get("graph", {}).get("file", interface.MODEL)
        self.model = self._core.read_model(folder / file)
        self.times = {"read_ms": (time.perf_counter() - start) * 1000, "compile_ms": 0.0}
        self._wanted = wanted_settings(self.model, self.manifest["settings"], settings)
        self._properties = compile_properties(self._wanted, settings)
        self.described: dict[str, str] = {}

    def compile(self, model: ov.Model) -> ov.CompiledModel:
        start = time.perf_counter()
        compiled = self._core.compile_model(model, self._device, self._properties)
        self.times["compile_ms"] += (time.perf_counter() - start) * 1000
        found = settings_in_force(compiled, self._wanted)
        rounded = found["activation_group_size"] != "0"
        self.described = found | {
            "compute": "int8" if rounded else found["inference_precision"],
            "model_cache": str(compiled.get_property("LOADED_FROM_CACHE")).lower(),
        }
        return compiled
