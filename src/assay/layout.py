"""Where each artifact lives. These paths are the workflow's targets, and so are public."""

RESULTS = "results"
SOURCE = "results/{model}/source"
EXPORTED = "results/{model}/graphs/exported"
OPTIMIZED = "results/{model}/graphs/optimized"
TEXTS = "results/{model}/texts/{purpose}"
OVERLAP = "results/{model}/texts/overlap.json"
PROMPTS = "results/{model}/prompts"
WEIGHTS = "results/{model}/weights/{recipe}"
GPTQMODEL = "results/{model}/gptqmodel/{recipe}"  # temporary
CHECKPOINT = "results/{model}/checkpoints/{recipe}"
TOKENIZER = "results/{model}/tokenizer"
OPENVINO_TOKENIZER = "results/{model}/openvino-tokenizer"
OPTIMUM = "results/{model}/optimum/{variant}"  # temporary
VARIANT = "results/{model}/variants/{variant}"
REFERENCE = "results/{model}/reference"
PARITY = "results/{model}/parity/{variant}/{device}/{settings}.json"
BENCHMARK = "results/{model}/benchmark/{variant}/{device}/{settings}/b{batch}-s{sequence}.json"
PROFILE = "results/{model}/profile/{variant}/{device}/{settings}/b{batch}-s{sequence}"
ANSWERS = "results/{model}/answers/{variant}/{device}/{settings}.json"
CARD = "results/{model}/cards/{variant}.md"
SUMMARY = "results/summary.csv"
REPORT = "results/report.csv"
PAGE = "results/report.html"
LOGS = "results/logs"
SHELF = "results/{model}/earlier/{key}"  # texts and weights that others have replaced
SET_ASIDE = "results/_set_aside"  # the user's files that were in the way of ours
