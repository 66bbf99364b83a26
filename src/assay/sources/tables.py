"""The rows of JSONL, JSON, CSV and Parquet files. A large file is read only as far as needed."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from assay.config.text import LONGEST_ROW, TOO_LONG, open_text, read_lines
from assay.errors import AssayError, describe

Located = tuple[str, Any]  # where a row is, and its content

_LINES, _CHARACTERS = 100, 2**16  # at the start, which decide how the file is split
_MOST_TITLE_LINES = 20
_ROWS_PER_READ = 64
_BLOCK = 2**16
_MOST_MESSAGES = 10_000  # in the first line of JSONL, for it to be told from a list of rows
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class _Layout:
    """One way to read the file: `start` lines come before the names."""

    start: int
    delimiter: str

    def reader(self, head: Sequence[str], rest: Iterable[str] = (), strict: bool = False) -> Any:
        # A space before a cell is part of its text, unless the names have one too.
        names = head[self.start]
        is_spaced = 0 < names.count(f"{self.delimiter} ") == names.count(self.delimiter)
        lines = chain(head[self.start :], rest)
        return csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=is_spaced, strict=strict
        )

    def names(self, head: Sequence[str]) -> list[str]:
        return [name.strip() for name in next(self.reader(head))]


def _delimited(path: Path, wanted: Sequence[str], delimiters: str) -> Iterator[Located]:
    """As for `csv.DictReader` and pandas, an empty line is no row, but a line of empty cells is."""
    csv.field_size_limit(LONGEST_ROW)
    lines, skipped = read_lines(path), 0
    for first in lines:
        if by_excel := re.fullmatch(r"sep=([^\w\n\"])\n", first, re.IGNORECASE):
            delimiters = by_excel[1]
        elif _is_filled(first):
            break
        skipped += 1
    else:
        return
    head, size = [first], len(first)
    while len(head) < _LINES and size < _CHARACTERS and (line := next(lines, "")):
        head.append(line)
        size += len(line)
    layout = _layout([line[:_CHARACTERS] for line in head], wanted, delimiters)
    reader = layout.reader(head, lines, strict=True)
    skipped += layout.start
    try:
        header = [name.strip() for name in next(reader)]
        if len(set(named := list(filter(None, header)))) < len(named):
            raise AssayError(f"{path}: two columns have the same name. Rename one.")
        for cells in reader:
            where = f"line {skipped + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise AssayError(
                    f"{path}: {where} has more cells than line {skipped + 1} has names. "
                    "Start with the columns' names, with no title above them, and put quotes "
                    f"around text with {layout.delimiter!r}."
                )
            if cells and (len(cells) > 1 or len(header) == 1 or cells[0].strip()):
                row = enumerate(zip_longest(header, cells[: len(header)]))
                yield where, {n or f"Unnamed: {at}": cell for at, (n, cell) in row if n or cell}
    except csv.Error as error:
        raise AssayError(
            f"{path}: line {skipped + reader.line_num} is not valid CSV ({error}). "
            "Put quotes around the cell, and double those inside it."
        ) from None


def _layout(head: list[str], wanted: Sequence[str], delimiters: str) -> _Layout:
    """The one that has a wanted column and whose rows fit under its names, if there is one."""

    def merit(layout: _Layout) -> tuple[bool, bool, int, bool, int]:
        names = layout.names(head)
        rows = [cells for cells in islice(layout.reader(head), 1, None) if cells]
        return (
            any(name.lower() in wanted for name in names),
            not any("".join(cells[len(names) :]).strip() for cells in rows),
            -layout.start if _count(names) > 1 else -len(head) - layout.start,  # or it is a title
            all(len(cells) == len(names) for cells in rows),
            len(names),
        )

    layouts = [
        _Layout(start, delimiter)
        for start, line in enumerate(head[: _MOST_TITLE_LINES + 1])
        if start == 0 or _is_filled(line)
        for delimiter in [one for one in delimiters if one in line] or delimiters[0]
    ]
    return max(
        (one for one in layouts if one.start == 0 or _follows_a_title(head, one, wanted)),
        key=merit,
    )


def _follows_a_title(head: list[str], layout: _Layout, wanted: Sequence[str]) -> bool:
    """A row may have a wanted name as a cell, too. So what is above must not look like a table."""
    names = layout.names(head)
    if not any(name.lower() in wanted for name in names):
        return False
    above = list(_Layout(0, layout.delimiter).reader(head[: layout.start]))
    titles = [cells for cells in above if _count(cells)]
    is_apart = not _count(above[-1])
    is_narrower = all(_count(cells) < _count(names) for cells in titles)
    if any(cell.strip().lower() in wanted for cells in titles for cell in cells):
        # Either a title such as "Prompt", or the name of a lone column.
        return is_narrower and (is_apart or len(titles[0]) == len(names))
    if is_apart:
        # Or the names, and an empty line after each row, or a first row that holds a number.
        is_spaced = not all(map(_is_filled, head[layout.start + 1 : layout.start + 2]))
        is_row = is_spaced or any(name.isdigit() for name in names)
        return is_narrower or (len(titles) == 1 and not is_row)
    margin = next(at for at, name in enumerate(names) if name)
    return is_narrower and all(_count(cells[: margin + 1]) for cells in titles)


def _is_filled(line: str) -> bool:
    return bool(line.strip(' ,;\t\n"'))


def _count(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _json_lines(path: Path, _: Sequence[str]) -> Iterator[Located]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield f"line {number}", parse_json(line, f"{path}: line {number}")


def _json(path: Path, names: Sequence[str]) -> Iterator[Located]:
    """A list, or JSONL under this suffix, as the hub's data sets often are."""
    with open_text(path) as file:
        values = _JsonValues(file, path)
        if values.takes("["):
            items = values.items()
            # In JSONL, a list is a chat. What follows it tells the two apart.
            first = list(islice(items, 1))
            if first and _is_a_message(first[0][1]):
                first += islice(items, _MOST_MESSAGES)
            if not (first and values.is_past_the_list and values.peek()):
                yield from chain(first, items)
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

    def items(self) -> Iterator[Located]:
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


def _parquet(path: Path, _: Sequence[str]) -> Iterator[Located]:
    from pyarrow import ArrowException, parquet  # too slow for a run that needs none

    try:
        with parquet.ParquetFile(path, buffer_size=_BLOCK, pre_buffer=False) as file:
            batches = (batch.to_pylist() for batch in file.iter_batches(_ROWS_PER_READ))
            for number, row in enumerate(chain.from_iterable(batches), 1):
                yield f"row {number}", row
    except (ArrowException, OSError, OverflowError, ValueError) as error:
        raise AssayError(
            f"{path} cannot be read as Parquet ({describe(error)}). Check the path and the file."
        ) from None


# Each also takes the names of the columns that are looked for, in lower case.
READERS: dict[str, Callable[[Path, Sequence[str]], Iterator[Located]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": partial(_delimited, delimiters=",;\t|"),
    ".tsv": partial(_delimited, delimiters="\t,;|"),
    ".parquet": _parquet,
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
