"""The embedding or the head as two matrices, so that each may have its own precision.

A tokenizer numbers its tokens roughly from the most common to the rarest. The first eighth of the
rows then makes most of what quantizing the whole table loses.
"""

from collections.abc import Container

from assay.model.outline import Linear

_COMMON_SHARE = 8


def bands(table: Linear) -> dict[Linear, slice]:
    """The common tokens' rows and the rare ones'."""
    common = -(-table.outputs // _COMMON_SHARE)
    return {
        Linear(f"{table.name}.common", common, table.inputs): slice(common),
        Linear(f"{table.name}.rare", table.outputs - common, table.inputs): slice(common, None),
    }


def pieces(matrix: Linear, whole: Container[Linear]) -> dict[Linear, slice]:
    """The matrix itself if it is among the `whole` ones, and otherwise its bands."""
    return {matrix: slice(None)} if matrix in whole else bands(matrix)
