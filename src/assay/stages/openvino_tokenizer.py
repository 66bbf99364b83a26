"""Convert a model's tokenizer and check it once, for all of its OpenVINO variants."""

from pathlib import Path

from assay.runtimes.openvino.build.tokenizer import write_tokenizer
from assay.stages.tokenizer import fit_tokenizer


def convert_tokenizer(source: Path, output: Path) -> None:
    fit_tokenizer(source, write_tokenizer, ("openvino", "openvino-tokenizers"), output)
