"""Take over the integers of a GPTQ or AWQ checkpoint."""

from collections.abc import Iterator

from assay.model.checkpoint import Checkpoint, Stored
from assay.progress import track


def import_weights(checkpoint: Checkpoint) -> Iterator[dict[str, Stored]]:
    """Yield each layer's matrices, then the embedding and the head. Float ones stay float."""
    for part in track(checkpoint.architecture.parts, "import"):
        names = [matrix.weight for matrix in part]
        yield {
            name: checkpoint.packed[name].read()
            if name in checkpoint.packed
            else checkpoint.stored(name)
            for name in names
        }
