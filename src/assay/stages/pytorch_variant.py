"""Write the PyTorch variant: the source's own weights, which take its precision on loading."""

from pathlib import Path

from assay.config import Variant
from assay.model.checkpoint import Checkpoint
from assay.stages.download import link_weights
from assay.stages.variant import draft_variant

_NOTES = """\
transformers loads this folder as it is. The weights are links to the source's files, so copy it
with a tool that follows links, such as `cp -RL`."""


def write_pytorch_variant(variant: Variant, source: Path, output: Path) -> None:
    with draft_variant(variant, source, source, (), _NOTES, output) as draft:
        draft.model_files = link_weights(Checkpoint(source), draft.folder)
