"""A folder's tokenizer models as OpenVINO GenAI runs them, for the process that checks them."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from assay.runtimes.openvino import interface
from assay.runtimes.tokenizer_check import Reader, serve
from assay.sources.token_ids import GENERATION_CONFIG


class _GenAI:
    def __init__(self, library: Any) -> None:
        self._library = library
        self.version: str | None = library.__version__.partition("-")[0]

    def load(self, folder: Path) -> None:
        self._tokenizer = self._library.Tokenizer(folder)
        self._config = self._library.GenerationConfig(folder / GENERATION_CONFIG)

    def encode(self, text: str, with_start: bool = False) -> list[int]:
        return (
            self._tokenizer.encode(text, add_special_tokens=with_start).input_ids.data[0].tolist()
        )

    def encode_with_start(self, text: str) -> list[int]:
        return self.encode(text, with_start=True)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids)

    def render(self, messages: list[dict[str, str]]) -> str:
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)

    def ends(self, _: None) -> list[int]:
        """A pipeline takes the tokenizer's if the config has none."""
        return sorted(self._config.stop_token_ids or [self._tokenizer.get_eos_token_id()])


class _Plain:
    """Without GenAI, OpenVINO itself still shows wrong ids and text."""

    version: str | None = None

    def load(self, folder: Path) -> None:
        import openvino as ov
        import openvino_tokenizers  # noqa: F401  (it registers its operators)

        self._encoder, self._decoder = (
            ov.Core().compile_model(folder / name, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
            for name in (interface.TOKENIZER, interface.DETOKENIZER)
        )

    def encode_with_start(self, text: str) -> list[int]:
        return self._encoder([text])["input_ids"][0].tolist()

    def decode(self, ids: Sequence[int]) -> str:
        import numpy as np

        return str(self._decoder(np.array([ids]))[0][0])


def _reader() -> Reader:
    try:
        return _GenAI(import_module("openvino_genai"))
    except ImportError:
        return _Plain()


def main(*paths: str) -> None:
    serve(_reader, *paths)
