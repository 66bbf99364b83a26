"""Round a whole model to nearest, one matrix at a time."""

from collections.abc import Iterator

from assay.model.checkpoint import Checkpoint
from assay.progress import track
from assay.quantize.grid import Scheme
from assay.quantize.rtn import rtn
from assay.weights import QuantizedWeight


def quantize_rtn(checkpoint: Checkpoint, scheme: Scheme) -> Iterator[dict[str, QuantizedWeight]]:
    """Yield the quantized matrices of each layer, then the embedding and the head."""
    architecture = checkpoint.architecture
    parts = [layer.linears for layer in architecture.layers]
    parts += [[matrix] for matrix in dict.fromkeys([architecture.embedding, architecture.head])]
    for part in track(parts, "rtn"):
        yield {matrix.weight: rtn(checkpoint.floats(matrix.weight), scheme) for matrix in part}
