"""The group size of a recipe on one model."""

import math

from assay.config import GROUP_SIZES, Recipe
from assay.errors import AssayError
from assay.model.outline import Outline

# Four bits need small groups to keep their quality; eight do not, and large groups run faster.
_PREFERRED = {4: 32, 8: 128}


def choose_group_size(outline: Outline, bits: int, requested: int | None) -> int:
    """A `requested` size may leave a short last group in each row, as an odd width always does."""
    return requested or max(dividing_group_size(outline, _PREFERRED[bits]), min(GROUP_SIZES))


def is_odd(width: int) -> bool:
    return bool(width % min(GROUP_SIZES))


def takes_any_width(recipe: Recipe) -> bool:
    """ONNX Runtime's int8 kernel takes a short last group, which plain rounding can write."""
    return (recipe.method, recipe.bits) == ("rtn", 8) and not recipe.overrides


def check_widths(outline: Outline) -> None:
    for matrix in outline.matrices:
        if is_odd(matrix.inputs):
            raise odd_width(f"the {matrix.inputs} inputs of {matrix.name} are")


def odd_width(subject: str) -> AssayError:
    return AssayError(
        f"{subject} no multiple of {min(GROUP_SIZES)}, which most int8 and int4 kernels need. "
        "Use precision fp32 or fp16, or on onnxruntime int8 with method rtn."
    )


def dividing_group_size(outline: Outline, group_size: int) -> int:
    """The largest size, up to `group_size`, that divides every matrix's inputs."""
    return math.gcd(group_size, *(matrix.inputs for matrix in outline.matrices))
