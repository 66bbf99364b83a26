"""Refuse to measure a calibrated variant on text that it was calibrated on."""

from pathlib import Path

from assay import artifact
from assay.errors import AssayError
from assay.sources.samples import read_tokens, shared_passage


def check_overlap(source: Path, calibration: Path, parity: Path, output: Path) -> None:
    if passage := shared_passage(read_tokens(parity).tolist(), read_tokens(calibration).tolist()):
        from assay.sources.tokenizer import load_tokenizer  # slow to import

        names = [artifact.read_manifest(f)["settings"]["text"] for f in (calibration, parity)]
        raise AssayError(
            f"calibration.text ({names[0]}) and parity.text ({names[1]}) share text, which would "
            f"flatter the quantizer: {load_tokenizer(source).decode(list(passage))!r}. "
            "Remove it from one of them."
        )
    artifact.write_record(output, {"kind": "overlap", **artifact.origin(source)})
