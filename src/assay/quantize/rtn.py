"""Rounding to nearest, one matrix at a time, and taking over integers that are rounded already."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from assay.checkpoint import Checkpoint, Stored
from assay.model.outline import pieces
from assay.progress import track
from assay.quantize.grid import Scheme, Schemes, fit_grid
from assay.weights import Floats, QuantizedWeight, in_groups, to_fp16

_VALUES_PER_TASK = 1 << 19  # only this much of a matrix is held in fp32 by each thread


def rtn(weight: Floats, scheme: Scheme) -> QuantizedWeight:
    grid = fit_grid(weight, scheme)
    integers = in_groups(weight, scheme.group_size) / grid.scales[..., None]
    np.rint(integers, out=integers)
    integers += grid.zero_points[..., None]
    np.clip(integers, 0, scheme.top, out=integers)
    return grid.holding(integers.astype(np.uint8).reshape(len(weight), -1)[:, : weight.shape[1]])


def quantize_rtn(
    checkpoint: Checkpoint, schemes: Schemes, threads: int = 1
) -> Iterator[dict[str, Stored]]:
    """Yield the matrices of each layer, then the embedding and the head."""
    with ThreadPoolExecutor(threads) as pool:
        for part in track(checkpoint.outline.parts, "rtn"):
            pending = {}
            kept: dict[str, Stored] = {}
            for matrix in part:
                is_packed = matrix.weight in checkpoint.packed
                whole = (checkpoint.floats if is_packed else checkpoint.stored)(matrix.weight)
                for piece, rows in pieces(matrix, schemes).items():
                    name, stored = piece.weight, whole[rows]
                    if (scheme := schemes[piece]) is None:
                        kept[name] = to_fp16(name, stored)
                        continue
                    step = max(1, _VALUES_PER_TASK // matrix.inputs)
                    strips = [stored[at : at + step] for at in range(0, len(stored), step)]
                    balance = checkpoint.outline.balance(matrix)
                    pending[name] = pool.map(partial(_rounded, scheme, balance), strips)
            yield kept | {name: QuantizedWeight.stack(list(done)) for name, done in pending.items()}


def _rounded(scheme: Scheme, balance: list[float] | None, strip: Floats) -> QuantizedWeight:
    if balance is None:
        return rtn(strip.astype(np.float32), scheme)
    factors = np.array(balance, np.float32)
    return replace(rtn(strip.astype(np.float32) * factors, scheme), factors=np.reciprocal(factors))


def import_weights(checkpoint: Checkpoint) -> Iterator[dict[str, Stored]]:
    """Yield each layer's matrices, then the embedding and the head. Float ones stay float."""
    for part in track(checkpoint.architecture.parts, "import"):
        names, packed = [matrix.weight for matrix in part], checkpoint.packed
        yield {n: packed[n].read() if n in packed else checkpoint.stored(n) for n in names}
