"""Files of prompts, for `assay generate` and for the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from assay.config.answers import MOST_PROMPTS, Answers, file_of
from assay.config.text import plain, read_lines
from assay.errors import AssayError
from assay.texts.documents import (
    USUAL_COLUMNS,
    Document,
    as_document,
    check_no_column,
    is_filled,
    key_of,
    located,
    usual_column,
)
from assay.texts.tables import READERS, Row, suffix_of

_COLUMNS = ("prompt", *USUAL_COLUMNS)
_MOST_WITHOUT = 1000  # rows at the start that may lack the column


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
        wanted = [column.lower()] if column else _COLUMNS
        rows = _table(path, reader(path, wanted), column, wanted)
    else:
        check_no_column(path, column)
        rows = _lines(path)
    has_any = False
    for row in rows:
        has_any |= row.prompt is not None
        yield row
    if not has_any:
        raise AssayError(f"{path} holds no prompt. Write one per line.")


def report_prompts(answers: Answers) -> list[Document]:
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
    path: Path, rows: Iterator[Row], column: str | None, wanted: Sequence[str]
) -> Iterator[PromptRow]:
    # JSON may leave a blank cell's key out. The first row that has one decides on the column.
    first = list[Row]()
    for where, row in islice(rows, _MOST_WITHOUT):
        first.append((where, row))
        if _has(row, wanted) or (is_filled(row) and not isinstance(row, dict)):
            break
    else:
        for where, row in first:
            if isinstance(row, dict) and row:
                with located(path, where):
                    key_of(row, column or usual_column(row, wanted))
    for number, (where, row) in enumerate(chain(first, rows), 1):
        with located(path, where):
            cell, others = (None, dict(row)) if isinstance(row, dict) else (row, {})
            if _has(row, wanted):
                column = column or usual_column(row, wanted)
                cell = others.pop(key_of(row, column))
            prompt = as_document(cell, column or "" if isinstance(row, dict) else "")
        is_blank = not prompt or not (isinstance(prompt, str) or is_filled(prompt[-1]["content"]))
        yield PromptRow(number, where, None if is_blank else prompt, cell, others)


def _has(row: Any, wanted: Sequence[str]) -> bool:
    return isinstance(row, dict) and any(name.lower() in wanted for name in row)
