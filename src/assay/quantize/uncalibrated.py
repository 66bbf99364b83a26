"""Round a whole model to nearest, one matrix at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from assay.model.checkpoint import Checkpoint
from assay.progress import track
from assay.quantize.grid import Scheme
from assay.quantize.rtn import rtn
from assay.weights import QuantizedWeight

_VALUES_PER_TASK = 1 << 19  # only this much of a matrix is held in fp32 by each thread


def quantize_rtn(
    checkpoint: Checkpoint, scheme: Scheme, threads: int = 1
) -> Iterator[dict[str, QuantizedWeight]]:
    """Yield the quantized matrices of each layer, then the embedding and the head."""
    with ThreadPoolExecutor(threads) as pool:
        for part in track(checkpoint.architecture.parts, "rtn"):
            pending = {}
            for matrix in part:
                is_packed = matrix.weight in checkpoint.packed
                stored = (checkpoint.floats if is_packed else checkpoint.stored)(matrix.weight)
                step = max(1, _VALUES_PER_TASK // matrix.inputs)
                strips = [stored[at : at + step] for at in range(0, len(stored), step)]
                pending[matrix.weight] = pool.map(
                    lambda s: rtn(s.astype(np.float32), scheme), strips
                )
            yield {name: QuantizedWeight.stack(list(done)) for name, done in pending.items()}
