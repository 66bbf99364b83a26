"""The names of a variant's ONNX files and of its tensors, and what its manifest says of them.

Other loaders rely on these names. More than one runtime reads them, since a static variant is the
same ONNX files for each, and a traced model's graph is exported once.
"""

from typing import Literal

from assay.records import Fields, VariantManifest

MODEL = "model.onnx"  # logits for every position
LAST_LOGITS_MODEL = "model_last_logits.onnx"  # the same graph, with each row's last logits only
STEP_MODEL = "model_step.onnx"  # of a static variant: the same graph, for one token
DATA = "model.onnx.data"  # the weights of all

INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"
POSITION_IDS = "position_ids"  # the portable graph, and most other tools'
PAST_POSITION_IDS = "past_position_ids"  # static: the position in each slot of the cache
ROTARY_LENGTH = "rotary_length"  # chooses the rotary frequencies; an input of a static graph
USE_CACHE_BRANCH = "use_cache_branch"  # optimum's merged graphs
LOGITS = "logits"
PAST = "past_key_values"


Cache = Literal["shared", "growing", "rolling"]  # written in place, copied, or kept by the caller


class ForeignGraph(Fields):
    """What a session must know of another tool's graph."""

    file: str
    cache: Cache | None = None
    logits: Literal["all", "last"] | None = None
    rounds_activations: bool | None = None


class GraphVariantManifest(VariantManifest):
    fusions: dict[str, int] | None = None
    cache: Cache | None = None
    graph: ForeignGraph | None = None


def past(layer: int | str, part: str) -> str:
    return f"{PAST}.{layer}.{part}"


def new(layer: int | str, part: str) -> str:
    """What a static graph gives in place of `present`: that of the window's tokens alone."""
    return f"new_key_values.{layer}.{part}"


def present(layer: int | str, part: str) -> str:
    return f"present.{layer}.{part}"
