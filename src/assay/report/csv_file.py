"""CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from assay.records import write_text

# With their full-width forms, which East Asian spreadsheets take for the same signs.
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def write_csv(rows: Sequence[Mapping[str, object]], columns: Sequence[str], output: Path) -> None:
    header = dict(zip(columns, columns, strict=True))
    write_text(output, "".join(_line(row, columns) for row in (header, *rows)))


def _line(row: Mapping[str, object], columns: Sequence[str]) -> str:
    # Some Pythons quote only the line breaks that are in the writer's terminator. So it has both,
    # or a carriage return in a cell would start a row with an unguarded cell.
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\r\n")
    writer.writerow({name: _cell(value) for name, value in row.items()})
    return text.getvalue().removesuffix("\r\n") + "\n"


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, str) and (
        value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(_FORMULA_SIGNS)
    ):
        return f"'{value}"  # a spreadsheet would run it as a formula
    return value
