"""transformers: eager, or with a static cache and its token step under `torch.compile`."""

from importlib.metadata import version
from typing import Any

import torch
from transformers import AutoModelForCausalLM, CompileConfig

from comparison.engines import Generated, Rows, Setup
from comparison.engines.hf_generate import prompt_logits, timed_generate


class Engine:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        self._model = AutoModelForCausalLM.from_pretrained(
            setup.folder, dtype=setup.options["dtype"]
        ).eval()
        self._options: dict[str, Any] = {}
        if setup.options.get("compile"):
            # Freezing lets Inductor repack the weights, as PyTorch's CPU guide recommends.
            config = CompileConfig(fullgraph=True, mode=None, options={"freezing": True})
            config._compile_all_devices = True  # else `generate` compiles on a GPU only
            self._options = {"cache_implementation": "static", "compile_config": config}
        self.versions = {name: version(name) for name in ("torch", "transformers")}

    def generate(self, prompts: Rows, new_tokens: int) -> Generated:
        generated = timed_generate(self._model, prompts, new_tokens, **self._options)
        if self._options and not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            raise RuntimeError("generate compiled nothing")
        return generated

    def logits(self, row: list[int]) -> Any:
        return prompt_logits(self._model, row)
