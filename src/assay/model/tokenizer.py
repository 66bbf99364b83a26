"""A model's own tokenizer."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from assay.errors import AssayError, describe
from assay.model.architecture import Architecture
from assay.model.files import require_tokenizer


def load_tokenizer(folder: Path) -> Any:
    require_tokenizer(folder)  # transformers would make an empty one rather than fail
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises the base class
        raise AssayError(
            f"the model's tokenizer does not load ({describe(error)}). "
            "Put a working tokenizer.json in its folder."
        ) from None


def start_tokens(tokenizer: Any) -> list[int]:
    """The start token, if the tokenizer begins each text with one."""
    return [i for i in tokenizer("")["input_ids"][:1] if i == tokenizer.bos_token_id]


def check_vocabulary(rows: list[list[int]], architecture: Architecture) -> None:
    if (highest := max(map(max, rows))) >= architecture.vocabulary:
        raise AssayError(
            f"the tokenizer gave token {highest}, but the model has only "
            f"{architecture.vocabulary}. Use the tokenizer that belongs to these weights."
        )
