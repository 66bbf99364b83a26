"""The rows of JSONL, JSON, CSV and Parquet files. A large file is read only as far as needed."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from assay.config.text import LONGEST_ROW, TOO_LONG, open_text, read_lines
from assay.errors import AssayError, describe
from assay.texts.delimited import delimited_rows

Row = tuple[str, Any]  # where it is, and its content

_ROWS_PER_READ = 64
_BLOCK = 2**16
_MOST_MESSAGES = 10_000  # in the first line of JSONL, for it to be told from a list of rows
_NOT_SPACE = re.compile(r"\S")


def _json_lines(path: Path, _: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield f"line {number}", parse_json(line, f"{path}: line {number}")


def _json(path: Path, names: Sequence[str]) -> Iterator[Row]:
    """A list, or JSONL under this suffix, as the hub's data sets often are."""
    with open_text(path) as file:
        values = _JsonValues(file, path)
        if values.takes("["):
            items = values.items()
            # In JSONL, a list is a chat. What follows it tells the two apart.
            first = list(itertools.islice(items, 1))
            if first and _is_a_message(first[0][1]):
                first += itertools.islice(items, _MOST_MESSAGES)
            if not (first and values.is_past_the_list and values.peek()):
                yield from itertools.chain(first, items)
                if values.peek():
                    raise values.fault("there is more after the list")
                return
    yield from _json_lines(path, names)


def _is_a_message(item: Any) -> bool:
    return isinstance(item, dict) and any(
        keys <= item.keys() for keys in ({"role", "content"}, {"from", "value"})
    )


class _JsonValues:
    """The items of a list in a file, each read when it is asked for."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._number = "", 0, 0
        self.is_past_the_list = False

    def peek(self) -> str:
        """The next character that is no space."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._text, self._at = self._file.read(_BLOCK), 0
            if not self._text:
                return ""
        self._at = found.start()
        return found[0]

    def takes(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def items(self) -> Iterator[Row]:
        while not self.takes("]"):
            if self._number and not self.takes(","):
                raise self.fault("a comma or the closing bracket is missing")
            self._number += 1
            yield f"item {self._number}", self._value()
        self.is_past_the_list = True

    def fault(self, why: str) -> AssayError:
        return _not_json(f"{self._path}: item {self._number}", why)

    def _value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = json.JSONDecoder().raw_decode(self._text, self._at)
                return value
            except RecursionError:
                raise self.fault("it is nested too deeply") from None
            except ValueError as error:
                why, held = getattr(error, "msg", str(error)), self._text[self._at :]
                # A value that was cut off fails at the cut, or at the start of its last text.
                is_cut = why.startswith("Unterminated")
                is_cut |= len(self._text) - getattr(error, "pos", 0) < len("-Infinity") + 3
            if is_cut and len(held) > LONGEST_ROW:
                raise AssayError(f"{self._path}: item {self._number} {TOO_LONG}")
            size = min(max(len(held), _BLOCK), LONGEST_ROW + 1 - len(held))
            if not (is_cut and (more := self._file.read(size))):
                raise self.fault(why)
            self._text, self._at = held + more, 0


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_json(where, str(error)) from None


def _not_json(where: str, why: str) -> AssayError:
    return AssayError(
        f"{where} is not valid JSON ({why}). Write one JSON value per line, "
        "or one list in a .json file."
    )


def _parquet(path: Path, _: Sequence[str]) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet  # too slow for a run that needs none

    try:
        with parquet.ParquetFile(path, buffer_size=_BLOCK, pre_buffer=False) as file:
            batches = (batch.to_pylist() for batch in file.iter_batches(_ROWS_PER_READ))
            for number, row in enumerate(itertools.chain.from_iterable(batches), 1):
                yield f"row {number}", row
    except (ArrowException, OSError, OverflowError, ValueError) as error:
        raise AssayError(
            f"{path} cannot be read as Parquet ({describe(error)}). Check the path and the file."
        ) from None


# Each also takes the names of the columns that are looked for, in lower case.
READERS: dict[str, Callable[[Path, Sequence[str]], Iterator[Row]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": partial(delimited_rows, delimiters=",;\t|"),
    ".tsv": partial(delimited_rows, delimiters="\t,;|"),
    ".parquet": _parquet,
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
