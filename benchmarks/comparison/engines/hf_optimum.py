"""optimum's ONNX export, in fp32 or with its dynamic int8, run by `ORTModelForCausalLM`."""

import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import AutoQuantizationConfig, ORTModelForCausalLM, ORTQuantizer

from comparison.engines import Generated, Rows, Setup
from comparison.engines.hf_generate import prompt_logits, timed_generate

_TASK = "text-generation-with-past"


def build(source: Path, output: Path, int8: bool = False) -> None:
    if not int8:
        main_export(str(source), output, _TASK, dtype="fp32", optimize="O2", do_validation=False)
        return
    with tempfile.TemporaryDirectory(dir=output.parent) as floats:
        main_export(str(source), floats, _TASK, dtype="fp32", do_validation=False)
        config = AutoQuantizationConfig.avx512_vnni(is_static=False, per_channel=True)
        ORTQuantizer.from_pretrained(floats).quantize(config, output, file_suffix=None)


class Engine:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(1)  # its threads only choose tokens, and would spin beside ORT's
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = setup.threads
        self._model = ORTModelForCausalLM.from_pretrained(
            setup.folder, session_options=options, use_io_binding=True
        )
        self.versions = {name: version(name) for name in ("optimum-onnx", "onnxruntime")}

    def generate(self, prompts: Rows, new_tokens: int) -> Generated:
        return timed_generate(self._model, prompts, new_tokens)

    def logits(self, row: list[int]) -> Any:
        return prompt_logits(self._model, row)
