"""A file's documents or prompts: each is a text, or the messages of a chat."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from assay.config.base import suggest
from assay.config.sections import MOST_PROMPTS, AnswersSection, file_of
from assay.config.text import LONGEST_ROW, plain, read_lines, read_start
from assay.errors import AssayError
from assay.sources.tables import READERS, Located, parse_json, suffix_of

Messages = list[dict[str, Any]]
Document = str | Messages

_FORM = "hf://datasets/owner/name/path, with @revision after the name if wanted"
_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[^/]+))?/?(.*)", re.ASCII)
_CHAT_COLUMNS = ("messages", "conversations")
_USUAL_COLUMNS = ("text", *_CHAT_COLUMNS)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_PROMPT_COLUMNS = ("prompt", *_USUAL_COLUMNS)
_MOST_WITHOUT = 1000  # rows at the start that may lack the column


@dataclass(frozen=True)
class Address:
    dataset: str
    revision: str | None
    pattern: str  # a file, a folder, or a glob


def parse_address(text: str) -> Address | None:
    """None for a local path."""
    if "://" not in text:
        return None
    if not (match := _ADDRESS.fullmatch(text)):
        raise AssayError(f"this is no address of a hub data set. Write {_FORM}, or name a file.")
    return Address(match[1], match[2] and unquote(match[2]), match[3].rstrip("/"))


def read_documents(path: Path, column: str | None, most: int = LONGEST_ROW) -> Iterator[Document]:
    """Blank ones are left out, and each text is cut after `most` characters.

    A file of no known suffix is one plain text.
    """
    reader = READERS.get(suffix_of(path))
    if reader is None:
        _check_no_column(path, column)
        if text := read_start(path, most):
            yield text
        return
    for where, row in reader(path, [column.lower()] if column else _USUAL_COLUMNS):
        with _naming(path, where):
            if isinstance(row, dict):
                if not any(map(_is_filled, row.values())):
                    continue
                # The first row decides, so that no file gives a mix of columns.
                column = column or _usual_column(row, _USUAL_COLUMNS)
                document = _as_document(row[_key_of(row, column)], column)
            else:
                document = _as_document(row)
        if isinstance(document, str):
            yield document[:most]
        elif document:
            yield [message | {"content": message["content"][:most]} for message in document]


@contextmanager
def _naming(path: Path, where: str) -> Iterator[None]:
    try:
        yield
    except AssayError as error:
        raise AssayError(f"{path}: {where}: {error}") from None


def _check_no_column(path: Path, column: str | None) -> None:
    if column is not None:
        raise AssayError(f"{path} is plain text, which has no columns. Leave column out.")


def _usual_column(row: dict[str, Any], usual: Sequence[str]) -> str:
    names = {name.lower() for name in row}
    if found := next((name for name in usual if name in names), None):
        return found
    raise AssayError(
        f"no column is named {usual[0]} or messages, only {', '.join(map(repr, row)):.300}. "
        "Name the one to read as the column, or remove any title above the names."
    )


def _key_of(row: dict[str, Any], column: str) -> str:
    """The column's name as the row spells it."""
    for name in (column, *row):
        if name in row and name.lower() == column.lower():
            return name
    raise AssayError(f"there is no column {column!r}. {suggest(column, row):.300}")


def _is_filled(value: Any) -> bool:
    """pandas writes a missing text as NaN."""
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def _as_document(value: Any, column: str = "") -> Document | None:
    if _is_filled(value) and isinstance(value, str) and column.lower() in _CHAT_COLUMNS:
        value = parse_json(value, "the chat")
    if not _is_filled(value):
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


@dataclass(frozen=True)
class PromptRow:
    number: int  # from 1, without a table's line of names
    where: str
    prompt: Document | None  # None if it is blank
    cell: Any = None  # as the file has it
    others: dict[str, Any] = field(default_factory=dict)


def read_prompts(path: Path, column: str | None) -> Iterator[PromptRow]:
    """Each row of a table, or each line of a plain text up to the last that is not blank."""
    if reader := READERS.get(suffix_of(path)):
        wanted = [column.lower()] if column else _PROMPT_COLUMNS
        rows = _table(path, reader(path, wanted), column, wanted)
    else:
        _check_no_column(path, column)
        rows = _lines(path)
    has_any = False
    for row in rows:
        has_any |= row.prompt is not None
        yield row
    if not has_any:
        raise AssayError(f"{path} holds no prompt. Write one per line.")


def report_prompts(answers: AnswersSection) -> list[Document]:
    """Those of the config and of the files that it names, each once."""
    prompts = list[Document]()
    for entry in answers.prompts:
        if (path := file_of(entry)) is None:
            prompts.append(entry)
        elif path.is_file():
            stat = path.stat()
            prompts += _in_file(path, answers.column, stat.st_ino, stat.st_size, stat.st_mtime_ns)
        else:
            raise AssayError(
                f"there is no file {path}. Check the path. If this is meant as a prompt, "
                "end it with a full stop or a question mark."
            )
    return list({repr(prompt): prompt for prompt in prompts}.values())


def as_text(prompt: Document) -> str:
    """For a reader, not for a model."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {message['content']}" for message in prompt)


@lru_cache
def _in_file(path: Path, column: str | None, *_stamp: int) -> list[Document]:
    """Planning asks for them once for each job."""
    filled = (row.prompt for row in read_prompts(path, column) if row.prompt is not None)
    if len(prompts := list(islice(filled, MOST_PROMPTS + 1))) > MOST_PROMPTS:
        raise AssayError(
            f"{path} has over {MOST_PROMPTS:,} prompts, and the report shows every variant's "
            "answer to each. Name a shorter file, and use assay generate --prompts for this one."
        )
    return prompts


def _lines(path: Path) -> Iterator[PromptRow]:
    last = 0
    for number, line in enumerate(read_lines(path), 1):
        if text := plain(line, path).rstrip():
            yield from (PromptRow(n, f"line {n}", None, "") for n in range(last + 1, number))
            yield PromptRow(number, f"line {number}", text, text)
            last = number


def _table(
    path: Path, rows: Iterator[Located], column: str | None, wanted: Sequence[str]
) -> Iterator[PromptRow]:
    # JSON may leave a blank cell's key out. The first row that has one decides on the column.
    first = list[Located]()
    for where, row in islice(rows, _MOST_WITHOUT):
        first.append((where, row))
        if _has(row, wanted) or (_is_filled(row) and not isinstance(row, dict)):
            break
    else:
        for where, row in first:
            if isinstance(row, dict) and row:
                with _naming(path, where):
                    _key_of(row, column or _usual_column(row, wanted))
    for number, (where, row) in enumerate(chain(first, rows), 1):
        with _naming(path, where):
            cell, others = (None, dict(row)) if isinstance(row, dict) else (row, {})
            if _has(row, wanted):
                column = column or _usual_column(row, wanted)
                cell = others.pop(_key_of(row, column))
            prompt = _as_document(cell, column or "" if isinstance(row, dict) else "")
        is_blank = not prompt or not (isinstance(prompt, str) or _is_filled(prompt[-1]["content"]))
        yield PromptRow(number, where, None if is_blank else prompt, cell, others)


def _has(row: Any, wanted: Sequence[str]) -> bool:
    return isinstance(row, dict) and any(name.lower() in wanted for name in row)
