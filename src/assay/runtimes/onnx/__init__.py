"""ONNX Runtime: export a portable graph, rewrite it, bind weights to it, run it."""

from assay.config import Variant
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
