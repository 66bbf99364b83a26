"""The group size of a recipe on one model."""

import math

from assay.config import GROUP_SIZES
from assay.errors import AssayError
from assay.model.outline import Outline

# Four bits need small groups to keep their quality; eight do not, and large groups run faster.
_PREFERRED = {4: 32, 8: 128}


def choose_group_size(outline: Outline, bits: int, requested: int | None) -> int:
    """A `requested` size may leave a short last group in each row. A chosen one does not."""
    smallest = min(GROUP_SIZES)
    for matrix in outline.matrices:
        if matrix.inputs % smallest:
            raise AssayError(
                f"the {matrix.inputs} inputs of {matrix.name} are no multiple of {smallest}, "
                "which the int8 and int4 kernels need. Use precision fp32 or fp16, and name a file "
                "in parity.text, since an int8 build writes the built-in one."
            )
    return requested or dividing_group_size(outline, _PREFERRED[bits])


def dividing_group_size(outline: Outline, group_size: int) -> int:
    """The largest size, up to `group_size`, that divides every matrix's inputs."""
    return math.gcd(group_size, *(matrix.inputs for matrix in outline.matrices))
