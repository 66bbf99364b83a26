"""A report or a summary read back: as any release wrote it, or as a spreadsheet saved it again."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from assay.config.base import either
from assay.config.goal import COLUMNS
from assay.config.settings import DEFAULT
from assay.errors import AssayError
from assay.report import GridPoint
from assay.sources.tables import READERS, suffix_of

STATUSES = ("ok", "skipped", "over_limit", "error")  # from the best to the worst
MOST_ROWS = 200_000  # a config gives half as many at most

_NEEDED = ("model", "variant", "status")
_COUNTS = ("batch", "sequence", "new_tokens", "threads", "parity_tokens", "group_size")
_OF_A_TASK = ("score", "drop", "drop_low", "drop_high", "changed", "rows")
_ORIGINAL = "If a spreadsheet has changed the figures, take the original from results/history."
_EMPTY = ("", "nan", "na", "n/a", "#n/a", "none", "null", "-", "\u2013", "\u2014")
_GROUPING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
# By the decimal mark. The other mark may separate thousands.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}([{other}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?%?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}


class Subject(NamedTuple):
    """What has one size and one quality. In lower case, since no two names differ in that alone."""

    model: str
    variant: str
    device: str
    settings: str


@dataclass(frozen=True)
class SavedRow:
    """By the columns' names in lower case, and without the empty cells."""

    texts: Mapping[str, str]
    figures: Mapping[str, float]

    def text(self, column: str) -> str:
        return f"{self.figures[column]:g}" if column in self.figures else self.texts.get(column, "")

    @property
    def subject(self) -> Subject:
        model, variant, device, settings = (self.text(name).lower() for name in Subject._fields)
        return Subject(model, variant, device, settings or DEFAULT)

    @property
    def point(self) -> GridPoint | None:
        """A summary has none."""
        batch, sequence = self.figures.get("batch"), self.figures.get("sequence")
        return None if batch is None or sequence is None else (int(batch), int(sequence))

    @property
    def status(self) -> str:
        return self.text("status").lower()


@dataclass(frozen=True)
class SavedTable:
    path: Path
    rows: dict[Subject, dict[GridPoint | None, SavedRow]]
    tasks: dict[str, str]  # each in lower case, and as it is written

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(subject.model for subject in self.rows))

    @property
    def is_timed(self) -> bool:
        return any(point for points in self.rows.values() for point in points)


def read_table(path: Path) -> SavedTable:
    found = list(_cells(path))
    names = {name.lower(): name for _, cells in found for name in cells}
    tasks = {
        name.removesuffix("_score"): typed[: -len("_score")]
        for name, typed in names.items()
        if name.endswith("_score") and f"{name.removesuffix('_score')}_drop" in names
    }
    numeric = {*COLUMNS, *_COUNTS, *(f"{task}_{kind}" for task in tasks for kind in _OF_A_TASK)}
    lowered = [(where, {k.lower(): v for k, v in cells.items() if v}) for where, cells in found]
    mark = _decimal_mark(lowered, numeric)
    rows: dict[Subject, dict[GridPoint | None, SavedRow]] = {}
    for where, cells in lowered:
        figures = {
            name: _number(cell, mark, f"{where}: {name}")
            for name, cell in cells.items()
            if name in numeric and cell.lower() not in _EMPTY
        }
        row = SavedRow({name: cell for name, cell in cells.items() if name not in numeric}, figures)
        if lacked := [name for name in _NEEDED if not row.text(name)]:
            raise AssayError(f"{where} has no {either(lacked)}. Fill that in, or remove the row.")
        if row.status not in STATUSES:
            raise AssayError(
                f"{where}: the status {row.status!r:.40} is none of {either(STATUSES, 'and')}. "
                "Correct it, or remove the row."
            )
        if rows.setdefault(row.subject, {}).setdefault(row.point, row) != row:
            raise AssayError(
                f"{where} has the model, variant, device, settings, batch and sequence of an "
                "earlier row. Keep those columns, and one run in each table."
            )
    return SavedTable(path, rows, tasks)


def _cells(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    if (reader := READERS.get(suffix_of(path))) is None:
        raise AssayError(f"{path} is no CSV file. Name a report.csv, or save the table as CSV.")
    number = 0
    for where, row in reader(path, _NEEDED):
        cells = {_name(k): _text(v) for k, v in row.items()} if isinstance(row, dict) else {}
        if not number and (lacked := set(_NEEDED) - {name.lower() for name in cells}):
            raise AssayError(
                f"{path} has no column {either(sorted(lacked))}, so it is no table of llm-assay's. "
                "Name a report.csv or a summary.csv."
            )
        is_header = all(cell.lower() == name.lower() for name, cell in cells.items() if cell)
        if not is_header:  # nor empty
            if (number := number + 1) > MOST_ROWS:
                raise AssayError(f"{path} has over {MOST_ROWS:,} rows. Check that it is a report.")
            yield f"{path}: {where}", cells
    if not number:
        raise AssayError(f"{path} has no rows. Name a report.csv or a summary.csv.")


def _name(typed: object) -> str:
    return "_".join(_text(typed).split())


def _text(cell: Any) -> str:
    """Without the mark that keeps a spreadsheet from running it, and safe for a terminal."""
    text = "" if cell is None else " ".join(normalize("NFKC", str(cell)).split()).removeprefix("'")
    return text if text.isprintable() else "".join(filter(str.isprintable, text))


def _bare(cell: str) -> str:
    return _GROUPING.sub("", cell).lower().replace("\u2212", "-").replace(" %", "%")


def _decimal_mark(rows: list[tuple[str, dict[str, str]]], numeric: set[str]) -> str:
    """The one that some figure cannot be read without. 1,234 alone could be either."""
    needed: dict[str, str] = {}
    doubtful = None
    for where, cells in rows:
        for name in numeric & cells.keys():
            cell = _bare(cells[name])
            if ("," in cell or "." in cell) and "e" not in cell:
                place = f"{where}: {name} is {cells[name]}"
                fitting = [mark for mark, form in _NUMBER.items() if form.fullmatch(cell)]
                if len(fitting) == 1:
                    needed.setdefault(fitting[0], place)
                elif fitting and "," in cell:
                    doubtful = doubtful or place
    if len(needed) > 1:
        raise AssayError(
            f"{needed[',']}, and {needed['.']}. Save the table with one decimal mark. {_ORIGINAL}"
        )
    if doubtful and not needed:
        raise AssayError(
            f"{doubtful}, whose comma may mark decimals or thousands. "
            "Save the table with decimal points, and no marks between thousands."
        )
    return next(iter(needed), ".")


def _number(cell: str, mark: str, where: str) -> float:
    if "e" in (bare := _bare(cell)):  # then it has no thousands
        mark = "," if "," in bare else "."
    if _NUMBER[mark].fullmatch(bare):
        plain = bare.replace("," if mark == "." else ".", "").replace(",", ".")
        if math.isfinite(value := float(plain.removesuffix("%"))):
            return value / 100 if plain.endswith("%") else value
    raise AssayError(f"{where} is {cell!r:.40}, which is no number. {_ORIGINAL}")
