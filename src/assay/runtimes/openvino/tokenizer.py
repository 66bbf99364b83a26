"""The tokenizer as OpenVINO models, which OpenVINO GenAI needs beside the language model."""

from pathlib import Path

import openvino as ov
from openvino_tokenizers import convert_tokenizer

from assay.model.tokenizer import load_tokenizer
from assay.runtimes.openvino import interface


def write_tokenizer(source: Path, folder: Path) -> None:
    tokenizer, detokenizer = convert_tokenizer(load_tokenizer(source), with_detokenizer=True)
    ov.save_model(tokenizer, folder / interface.TOKENIZER)
    ov.save_model(detokenizer, folder / interface.DETOKENIZER)
