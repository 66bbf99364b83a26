"""The user's calibration or parity text, cut into samples of token ids."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from assay.config.text import user_path
from assay.errors import AssayError
from assay.model import read_outline
from assay.model.outline import check_context, check_vocabulary
from assay.sources.documents import Document, parse_address, read_documents
from assay.sources.samples import save_texts
from assay.sources.tokenizer import encode_chat, load_tokenizer, start_tokens

_CHARACTERS_PER_TOKEN = 64  # far above any real text's mean; bounds the work on a huge file
_MARGIN = 256  # tokens before a cut, which may differ from those of the whole text


def read_texts(
    source: Path, text: str, column: str | None, samples: int, length: int, output: Path
) -> None:
    """Consecutive samples from the start of a file or a hub data set."""
    outline = read_outline(source)
    check_context(length, outline)
    settings: dict[str, Any] = {"column": column} if column else {}
    most = (samples * length + _MARGIN) * _CHARACTERS_PER_TOKEN
    if address := parse_address(text):
        from assay.sources.hub import DataSet

        dataset = DataSet(address)
        documents = dataset.documents(column, most)
        settings |= {"text": text, "text_revision": dataset.commit}
    else:
        documents = read_documents(user_path(text), column, most)
        settings["text"] = user_path(text).name
    tokenizer = load_tokenizer(source)
    start = start_tokens(tokenizer)
    width = length - len(start)
    needed = samples * width
    ids = _tokens(tokenizer, documents, start, needed)
    if len(ids) < needed:
        raise AssayError(
            f"{text} has {len(ids)} tokens, and {samples} samples of {length} need {needed}. "
            "Add text, or lower parity.tokens or calibration.samples, whichever it is for."
        )
    rows = [start + ids[at : at + width] for at in range(0, needed, width)]
    check_vocabulary(rows, outline)
    save_texts(source, tokenizer, rows, settings, output)


def _tokens(
    tokenizer: Any, documents: Iterable[Document], start: list[int], needed: int
) -> list[int]:
    """A blank line comes before each text but the first. A chat has its template's own marks."""
    ids: list[int] = []
    for document in documents:
        if isinstance(document, str):
            ids += _first_tokens(tokenizer, ("\n\n" if ids else "") + document, needed - len(ids))
        else:
            chat = encode_chat(tokenizer, document, add_generation_prompt=False)
            ids += chat[len(start) :] if not ids and chat[: len(start)] == start else chat
        if len(ids) >= needed:
            break
    return ids


def _first_tokens(tokenizer: Any, text: str, count: int) -> list[int]:
    """At least `count`, if it has them. A tokenizer takes 200 bytes for each character."""
    size = 4 * (count + _MARGIN)
    while True:
        ids = tokenizer(text[:size], add_special_tokens=False, verbose=False)["input_ids"]
        if len(text) <= size or len(ids) >= count + _MARGIN:
            return ids
        size *= 2
