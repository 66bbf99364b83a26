"""Tokenize the text that timed prompts are cut from, so that no timed process needs a tokenizer."""

from pathlib import Path

from assay import artifact
from assay.config.text import read_start, user_path
from assay.errors import AssayError
from assay.measure.trial import LINES
from assay.model import read_outline
from assay.model.outline import check_vocabulary
from assay.sources.built_in_texts import PASSAGES
from assay.sources.tokenizer import load_tokenizer, start_tokens

_MOST_CHARACTERS = 1_000_000  # more than a batch of prompts holds; bounds the work on a huge file


def write_prompts(source: Path, prompt: str, output: Path) -> None:
    """`prompt` is the name of a built-in text, or a file."""
    text = PASSAGES.get(prompt) or read_start(user_path(prompt), _MOST_CHARACTERS, strips=True)
    tokenizer = load_tokenizer(source)
    lines = [f"{line}\n" for line in text.split("\n") if line.strip()]
    rows = list(
        filter(None, tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"])
    )
    if not rows:
        raise AssayError(f"the model's tokenizer finds no token in {prompt}. Use another text.")
    check_vocabulary(rows, read_outline(source))
    fields = artifact.origin(source) | {"settings": {"prompt": user_path(prompt).name}}
    with artifact.create(output, "prompts", ("transformers",), **fields) as (folder, _):
        artifact.write_record(folder / LINES, {"start": start_tokens(tokenizer), "lines": rows})
