"""Convert a model's tokenizer once, for all of its OpenVINO variants."""

from pathlib import Path

from assay import artifact
from assay.runtimes.openvino.tokenizer import write_tokenizer


def convert_tokenizer(source: Path, output: Path) -> None:
    libraries = ("openvino", "openvino-tokenizers", "transformers")
    with artifact.create(output, "tokenizer", libraries, **artifact.origin(source)) as (folder, _):
        write_tokenizer(source, folder)
