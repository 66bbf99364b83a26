"""OpenVINO: build a stateful model, and run it."""

from assay.config import Variant
from assay.runtimes import Runtime


class OpenVino(Runtime):
    libraries = ("openvino",)
    exporter_environment = "optimum-intel.yaml"
    graph_file = "openvino_model.xml"
    options = "run.compiler"

    def inputs(self, variant: Variant) -> tuple[str, ...]:
        if variant.static:
            return ("tokenizer",)
        if variant.route != "assay" or variant.transform:
            return ("openvino_tokenizer",)
        return "openvino_tokenizer", "exported"  # in case the model is traced
