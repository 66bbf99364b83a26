"""A model's own tokenizer."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from assay.errors import AssayError, describe


def load_tokenizer(folder: Path) -> Any:
    # Without its files, transformers makes an empty tokenizer rather than failing.
    if not any((folder / n).exists() for n in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise AssayError("the model has no tokenizer. Add tokenizer.json to its folder.")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises the base class
        raise AssayError(
            f"the model's tokenizer does not load ({describe(error)}). "
            "Put a working tokenizer.json in its folder."
        ) from None
