"""A model's own tokenizer."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from assay.errors import AssayError, describe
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
