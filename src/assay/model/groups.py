"""The group size of a recipe on one model."""

from assay.config import GROUP_SIZES
from assay.errors import AssayError
from assay.model.architecture import Architecture

# Four bits need small groups to keep their quality; eight do not, and large groups run faster.
_PREFERRED = {4: (32, 16), 8: (128, 64, 32, 16)}


def choose_group_size(architecture: Architecture, bits: int, requested: int | None) -> int:
    """`requested` if it divides every matrix's inputs; without one, the best size that does."""
    matrices = architecture.matrices
    fitting = [size for size in GROUP_SIZES if all(m.inputs % size == 0 for m in matrices)]
    for size in (requested,) if requested else _PREFERRED[bits]:
        if size in fitting:
            return size
    size = requested or min(GROUP_SIZES)
    matrix = next(matrix for matrix in matrices if matrix.inputs % size)
    remedy = (
        f"Use {' or '.join(map(str, fitting))}, or leave group_size out."
        if fitting
        else "No group size fits this model; use precision fp32 or fp16."
    )
    raise AssayError(
        f"{size} does not divide the {matrix.inputs} inputs of {matrix.name}. {remedy}"
    )
