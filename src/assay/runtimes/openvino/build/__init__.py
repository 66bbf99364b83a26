"""Write an OpenVINO variant."""

from pathlib import Path

from assay.checkpoint import Checkpoint
from assay.config import Variant
from assay.model import is_traced
from assay.runtimes.onnx.interface import MODEL
from assay.runtimes.openvino.build.decoder import write_openvino
from assay.runtimes.openvino.interface import TYPES
from assay.stages.variant import draft_variant

_NOTES = """\
To compute as llm-assay does, pass `INFERENCE_PRECISION_HINT="{hint}"`. Without it, a CPU that has
bf16 uses that."""


def write_openvino_variant(
    variant: Variant, source: Path, weights: Path, tokenizer: Path, exported: Path, output: Path
) -> None:
    """Only a traced model needs its `exported` graph."""
    traced = exported / MODEL if is_traced(source) else None
    notes = _NOTES.format(hint=TYPES[variant.resolved_activations])
    with draft_variant(variant, source, weights, tokenizer, ("openvino",), notes, output) as draft:
        if not traced:
            draft.snippet = draft.snippets.openvino_genai()
        draft.model_files = write_openvino(
            Checkpoint(weights), draft.folder, precision=variant.precision, traced=traced
        )
