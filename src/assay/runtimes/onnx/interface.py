"""The file and tensor names of an ONNX variant, which other loaders rely on."""

MODEL = "model.onnx"  # logits for every position
LAST_LOGITS_MODEL = "model_last_logits.onnx"  # the same graph, with each row's last logits only
DATA = "model.onnx.data"  # the weights of both

INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"
POSITION_IDS = "position_ids"  # the portable graph, and most other tools'
USE_CACHE_BRANCH = "use_cache_branch"  # optimum's merged graphs
LOGITS = "logits"
PAST = "past_key_values"


def past(layer: int | str, part: str) -> str:
    return f"{PAST}.{layer}.{part}"


def present(layer: int | str, part: str) -> str:
    return f"present.{layer}.{part}"
