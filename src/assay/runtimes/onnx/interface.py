"""The file and tensor names of an ONNX variant, which other loaders rely on."""

from assay.model.architecture import Architecture
from assay.model.rotary import Rotary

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


def of_rank(file: str, rank: int | None) -> str:
    """The name of a tensor-parallel shard's file."""
    return file if rank is None else f"rank{rank}.{file}"


def past(layer: int | str, part: str) -> str:
    return f"{PAST}.{layer}.{part}"


def new(layer: int | str, part: str) -> str:
    """What a static graph gives in place of `present`: that of the window's tokens alone."""
    return f"new_key_values.{layer}.{part}"


def present(layer: int | str, part: str) -> str:
    return f"present.{layer}.{part}"


_MULTIPLE = 16


def turned_pairs(rotary: Rotary, head_dim: int) -> int:
    """Interleaved pairs can be filled up with some that do not turn."""
    if not rotary.interleaved:
        return rotary.pairs
    return min(rotary.pairs + -rotary.pairs % (_MULTIPLE // 2), head_dim // 2)


def obstacle(architecture: Architecture) -> str | None:
    """Why ONNX Runtime cannot run the model, to follow its name."""
    head_dim = architecture.head_dim
    turned = {2 * turned_pairs(layer.attention.rotary, head_dim) for layer in architecture.layers}
    for name, size in [("a head size", head_dim), *(("a rotary size", n) for n in turned)]:
        if size % _MULTIPLE:
            return (
                f"has {name} of {size}, and ONNX Runtime's attention "
                f"needs a multiple of {_MULTIPLE}"
            )
    return None
