"""A file's documents: each is a text, or the messages of a chat."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from assay.config.base import suggest
from assay.config.text import LONGEST_ROW, read_start
from assay.errors import AssayError
from assay.texts.tables import READERS, parse_json, suffix_of

Messages = list[dict[str, Any]]
Document = str | Messages

_CHAT_COLUMNS = ("messages", "conversations")
USUAL_COLUMNS = ("text", *_CHAT_COLUMNS)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def read_documents(path: Path, column: str | None, most: int = LONGEST_ROW) -> Iterator[Document]:
    """Blank ones are left out, and each text is cut after `most` characters.

    A file of no known suffix is one plain text.
    """
    reader = READERS.get(suffix_of(path))
    if reader is None:
        check_no_column(path, column)
        if text := read_start(path, most):
            yield text
        return
    for where, row in reader(path, [column.lower()] if column else USUAL_COLUMNS):
        with located(path, where):
            if isinstance(row, dict):
                if not any(map(is_filled, row.values())):
                    continue
                # The first row decides, so that no file gives a mix of columns.
                column = column or usual_column(row, USUAL_COLUMNS)
                document = as_document(row[key_of(row, column)], column)
            else:
                document = as_document(row)
        if isinstance(document, str):
            yield document[:most]
        elif document:
            yield [message | {"content": message["content"][:most]} for message in document]


@contextmanager
def located(path: Path, where: str) -> Iterator[None]:
    try:
        yield
    except AssayError as error:
        raise AssayError(f"{path}: {where}: {error}") from None


def check_no_column(path: Path, column: str | None) -> None:
    if column is not None:
        raise AssayError(f"{path} is plain text, which has no columns. Leave column out.")


def usual_column(row: dict[str, Any], usual: Sequence[str]) -> str:
    names = {name.lower() for name in row}
    if found := next((name for name in usual if name in names), None):
        return found
    raise AssayError(
        f"no column is named {usual[0]} or messages, only {', '.join(map(repr, row)):.300}. "
        "Name the one to read as the column, or remove any title above the names."
    )


def key_of(row: dict[str, Any], column: str) -> str:
    """The column's name as the row spells it."""
    for name in (column, *row):
        if name in row and name.lower() == column.lower():
            return name
    raise AssayError(f"there is no column {column!r}. {suggest(column, row):.300}")


def is_filled(value: Any) -> bool:
    """pandas writes a missing text as NaN."""
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def as_document(value: Any, column: str = "") -> Document | None:
    if is_filled(value) and isinstance(value, str) and column.lower() in _CHAT_COLUMNS:
        value = parse_json(value, "the chat")
    if not is_filled(value):
        return None
    if isinstance(value, str):
        return _clean(value)
    if isinstance(value, list):
        return [_message(item) for item in value]
    raise AssayError(f"{value!r:.40} is neither text nor a list of messages. Name another column.")


def _message(item: Any) -> dict[str, Any]:
    if isinstance(item, dict) and {"from", "value"} <= item.keys():
        role = str(item["from"]).lower()
        item = {"role": _SHAREGPT_ROLES.get(role, role), "content": item["value"]}
    if not (isinstance(item, dict) and all(type(item.get(k)) is str for k in ("role", "content"))):
        raise AssayError(f"{item!r:.60} is no message. Give each a role and a text as its content.")
    return {"role": item["role"].strip().lower(), "content": _clean(item["content"])}


def _clean(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    return text.replace("\r\n", "\n").encode(errors="replace").decode()
