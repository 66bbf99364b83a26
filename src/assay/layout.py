"""Where each artifact lives. These paths are the workflow's targets, and so are public."""

SOURCE = "results/{model}/source"
EXPORTED = "results/{model}/graphs/exported"
OPTIMIZED = "results/{model}/graphs/optimized"
TEXTS = "results/{model}/texts/{purpose}"
WEIGHTS = "results/{model}/weights/{recipe}"
OPENVINO_TOKENIZER = "results/{model}/openvino-tokenizer"
VARIANT = "results/{model}/variants/{variant}"
REFERENCE = "results/{model}/reference"
PARITY = "results/{model}/parity/{variant}/{device}/{settings}.json"
BENCHMARK = "results/{model}/benchmark/{variant}/{device}/{settings}/b{batch}-s{sequence}.json"
SUMMARY = "results/summary.csv"
REPORT = "results/report.csv"

DEFAULT_SETTINGS = "default"  # the id of a runtime's settings when the config chooses none
