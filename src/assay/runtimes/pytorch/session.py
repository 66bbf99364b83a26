"""Run the source checkpoint as transformers does by default, in fp32."""

from pathlib import Path

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    DynamicCache,
)

from assay.model.families import FAMILIES
from assay.runtimes.padding import Integers, LeftPaddedSession
from assay.session import Logits, Session, SessionSettings

# transformers imports a family's code on first use. That takes seconds, and is not load time.
_IMPORTED = [MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[name]] for name in FAMILIES]


class PyTorchSession(LeftPaddedSession):
    def __init__(self, folder: Path, settings: SessionSettings) -> None:
        super().__init__(settings)
        torch.set_num_threads(settings.threads)
        self._model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        ).eval()
        self._clear_cache()

    def describe(self) -> dict[str, str]:
        return {"compute": "fp32", "attention": self._model.config._attn_implementation}

    def _forward(self, tokens: Integers, mask: Integers, positions: Integers, keep: int) -> Logits:
        with torch.inference_mode():
            output = self._model(
                torch.from_numpy(tokens),
                torch.from_numpy(mask),
                torch.from_numpy(positions),
                self._cache,  # by position: transformers 5 has had two names for it
                use_cache=True,
                logits_to_keep=keep,
            )
        return output.logits.numpy()

    def _clear_cache(self) -> None:
        # Given the config, it would obey a `sliding_window` key that the model itself ignores.
        self._cache = DynamicCache()

    def _crop_cache(self, columns: int, cached: int) -> None:
        self._cache.crop(columns - cached)


def open_session(folder: Path, settings: SessionSettings) -> Session:
    return PyTorchSession(folder, settings)
