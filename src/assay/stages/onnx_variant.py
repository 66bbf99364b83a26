"""Write an ONNX Runtime variant."""

from pathlib import Path

from assay.artifact import read_manifest
from assay.config import Variant
from assay.model.checkpoint import Checkpoint
from assay.model.traced import is_traced
from assay.runtimes.onnx.interface import MODEL
from assay.runtimes.onnx.write import write_onnx
from assay.stages.variant import draft_variant

_FILES = """\
`model.onnx` gives every position's logits and `model_last_logits.onnx` each row's last; both read
`model.onnx.data`."""
_GENAI = """\
ONNX Runtime GenAI loads this folder as it is. Its tokenizer leaves out a start token unless you
call `tokenizer.update_options(add_special_tokens="true")`."""
_LEFT = "Pad batches on the left."
_RIGHT = """\
**Pad batches on the right.** GroupQueryAttention takes each row's positions from the sum of its
attention mask, so a batch that is padded on the left gives wrong logits without an error."""


def write_onnx_variant(
    variant: Variant, source: Path, weights: Path, graph: Path, output: Path
) -> None:
    fusions = read_manifest(graph)["fusions"]
    is_fused = fusions["grouped_query_attention"] > 0
    notes = "\n\n".join(
        [_FILES, *[_GENAI] * (not is_traced(source)), _RIGHT if is_fused else _LEFT]
    )
    with draft_variant(variant, source, weights, ("onnx", "onnx-ir"), notes, output) as draft:
        draft.manifest |= {"fusions": fusions, "cache": "shared" if is_fused else "growing"}
        draft.model_files = write_onnx(
            graph / MODEL,
            Checkpoint(weights),
            source,
            draft.folder,
            precision=variant.precision,
            activations=variant.resolved_activations,
        )
