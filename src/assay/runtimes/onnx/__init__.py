"""ONNX Runtime: export a portable graph, rewrite it, bind weights to it, run it."""

from pathlib import Path

from assay.config import Variant
from assay.records import VariantManifest
from assay.runtimes import Runtime


class OnnxRuntime(Runtime):
    libraries = ("onnxruntime",)
    exporter_environment = "optimum.yaml"
    graph_file = "model.onnx"
    options = "run.loading"

    def inputs(self, variant: Variant) -> tuple[str, ...]:
        if variant.route != "assay":
            return ("tokenizer",)
        return "tokenizer", "exported" if variant.is_standard else "optimized"

    def gpus_of(self, folder: Path) -> int:
        return getattr(VariantManifest.read(folder).settings, "tensor_parallel", 1)
