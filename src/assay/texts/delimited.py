"""The rows of a CSV or TSV file, under the line that names their columns."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from assay.config.text import LONGEST_ROW, read_lines
from assay.errors import AssayError

_LINES, _CHARACTERS = 100, 2**16  # at the start, which decide how the file is split
_MOST_TITLE_LINES = 20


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


def delimited_rows(
    path: Path, wanted: Sequence[str], delimiters: str
) -> Iterator[tuple[str, dict[str, str | None]]]:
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
