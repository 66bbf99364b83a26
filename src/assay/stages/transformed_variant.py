"""Write a variant whose float graph another library quantizes."""

from pathlib import Path

from assay.artifact import read_manifest, versions
from assay.checkpoint import Checkpoint
from assay.config import Variant
from assay.quantize.precisions import choose_group_size
from assay.sources.samples import read_tokens
from assay.stages.variant import draft_variant

_NOTES = """\
The graph is llm-assay's, quantized by the library that `manifest.json` names under `versions`."""


def write_transformed_variant(
    variant: Variant,
    source: Path,
    tokenizer: Path,
    graph: Path | None,
    calibration: Path | None,
    output: Path,
) -> None:
    """Only ONNX Runtime needs the optimized `graph`."""
    checkpoint, transform = Checkpoint(source), variant.transform
    assert transform is not None
    if transform.bits == 4:
        size = choose_group_size(checkpoint.architecture, 4, transform.group_size)
        transform = transform.model_copy(update={"group_size": size})
    tokens = read_tokens(calibration) if calibration else None
    with draft_variant(variant, source, source, tokenizer, (), _NOTES, output) as draft:
        settings = draft.manifest["settings"]
        settings |= transform.settings
        if calibration:
            settings["calibration"] = read_manifest(calibration)["settings"]
        if variant.runtime == "onnxruntime":
            from assay.runtimes.onnx.build import transform as onnx
            from assay.runtimes.onnx.interface import MODEL

            assert graph is not None
            libraries: tuple[str, ...] = onnx.LIBRARIES
            files = onnx.write_transformed(
                graph / MODEL, checkpoint, transform, tokens, draft.folder
            )
        else:
            from assay.runtimes.openvino.build import transform as openvino

            libraries = openvino.LIBRARIES
            files = openvino.write_transformed(checkpoint, transform, tokens, draft.folder)
        draft.model_files, draft.manifest["versions"] = files, versions(libraries)
