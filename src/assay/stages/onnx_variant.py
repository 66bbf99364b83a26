"""Write an ONNX Runtime variant."""

from pathlib import Path

from assay.artifact import read_manifest
from assay.config import Variant
from assay.model.checkpoint import Checkpoint
from assay.runtimes.onnx.interface import MODEL
from assay.runtimes.onnx.write import write_onnx
from assay.stages.variant import draft_variant

_NOTES = """\
ONNX Runtime GenAI loads this folder as it is. `model.onnx` gives every position's logits and
`model_last_logits.onnx` each row's last; both read `model.onnx.data`. GenAI's tokenizer leaves
out a start token unless you call `tokenizer.update_options(add_special_tokens="true")`.

**Pad batches on the right.** GroupQueryAttention takes each row's positions from the sum of its
attention mask, so a batch that is padded on the left gives wrong logits without an error."""


def write_onnx_variant(
    variant: Variant, source: Path, weights: Path, graph: Path, output: Path
) -> None:
    with draft_variant(variant, source, weights, ("onnx", "onnx-ir"), _NOTES, output) as draft:
        draft.manifest["fusions"] = read_manifest(graph)["fusions"]
        draft.model_files = write_onnx(
            graph / MODEL,
            Checkpoint(weights),
            source,
            draft.folder,
            precision=variant.precision,
            activations=variant.resolved_activations,
        )
