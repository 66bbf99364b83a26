"""OpenVINO: build a stateful model, and run it."""

from assay.config import Variant
from assay.runtimes import Runtime


class OpenVino(Runtime):
    libraries = ("openvino",)
    exporter_environment = "optimum-intel.yaml"
    options = "properties"

    def inputs(self, variant: Variant) -> tuple[str, ...]:
        if variant.static:
            return "tokenizer", "exported"
        if variant.route != "assay" or variant.transform:
            return ("openvino_tokenizer",)
        return "openvino_tokenizer", "exported"  # in case the model is traced
