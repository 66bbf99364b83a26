"""optimum-intel's export with NNCF's data-free int4, run by OpenVINO GenAI's `LLMPipeline`."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai

from comparison.engines import Generated, Rows, Setup


def build(source: Path, output: Path, flags: list[str], weight_format: str = "int4") -> None:
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    # NNCF refuses its default group of 128 if that does not divide the model's width.
    if (
        weight_format == "int4"
        and json.loads((source / "config.json").read_bytes())["hidden_size"] % 128
    ):
        command += ["--group-size", "64"]
    command += ["--model", str(source), "--task", "text-generation-with-past"]
    subprocess.run([*command, "--weight-format", weight_format, *flags, str(output)], check=True)


def inputs_of(row: list[int]) -> dict[str, Any]:
    return {
        "input_ids": np.array([row]),
        "attention_mask": np.ones((1, len(row)), np.int64),
        "position_ids": np.arange(len(row))[None],
        "beam_idx": np.zeros(1, np.int32),
    }


class Engine:
    def __init__(self, setup: Setup) -> None:
        self._folder, self._capacity = setup.folder, setup.capacity
        self._properties = {"INFERENCE_NUM_THREADS": setup.threads} | setup.options
        self._pipeline: Any = None
        self._request: Any = None
        self.versions = {n: version(n) for n in ("optimum-intel", "nncf", "openvino-genai")}

    def generate(self, prompts: Rows, new_tokens: int) -> Generated:
        if self._pipeline is None:
            properties = dict(self._properties)
            if properties["ATTENTION_BACKEND"] == "PA":
                # It would answer a repeated prompt from its cache, and not compute it.
                scheduler = openvino_genai.SchedulerConfig()
                scheduler.enable_prefix_caching = False
                scheduler.max_num_batched_tokens = sys.maxsize  # as the pipeline's own default
                # Else it would allocate its cache anew in each call, on the clock.
                scheduler.num_kv_blocks = len(prompts) * (self._capacity // 32 + 2)
                properties["scheduler_config"] = scheduler
            self._pipeline = openvino_genai.LLMPipeline(self._folder, "CPU", **properties)
        ids = np.array(prompts, np.int64)
        tokens = openvino_genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(np.ones_like(ids)))
        result = self._pipeline.generate(
            tokens, max_new_tokens=new_tokens, ignore_eos=True, do_sample=False
        )
        # The pipeline's own clock, in milliseconds, which leaves out its work after the last token.
        steps = result.perf_metrics.raw_metrics.m_new_token_times
        assert len(steps) == new_tokens, f"{len(steps)} steps"
        first = result.perf_metrics.get_ttft().mean
        return Generated(first / 1000, (steps[-1] - steps[0]) / 1000, result.tokens)

    def logits(self, row: list[int]) -> Any:
        """The pipeline gives no logits, so the runtime does, with the same precisions."""
        if self._request is None:
            properties = {k: v for k, v in self._properties.items() if k != "ATTENTION_BACKEND"}
            model = ov.Core().compile_model(self._folder / "openvino_model.xml", "CPU", properties)
            self._request = model.create_infer_request()
        self._request.reset_state()
        return self._request.infer(inputs_of(row))[0][0]
