"""`assay compare`."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from assay import layout
from assay.config.text import user_path
from assay.errors import AssayError
from assay.pipeline.history import runs
from assay.report.compare import compare as compare_tables
from assay.report.saved import SavedRow, SavedTable, read_table

_SHOWN = 5


def compare(parsed: Namespace) -> None:
    found = compare_tables(_table(parsed.old), _table(parsed.new))
    text, encoding = "\n".join(found.lines()), sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="\n\n", flush=True)
    if found.worse:
        raise AssayError(found.verdict)
    print(found.verdict)


def _table(typed: str) -> SavedTable:
    path = _place(typed)
    if not path.is_dir():
        return read_table(path)
    names = [Path(table).name for table in (layout.REPORT, layout.SUMMARY)]
    for folder in (path, path / layout.RESULTS):
        if tables := [read_table(folder / name) for name in names if (folder / name).is_file()]:
            return tables[0] if _agree(tables[0], tables[-1]) else tables[-1]
    raise AssayError(
        f"{path} holds no {' or '.join(names)}. Name a table, a folder in {layout.HISTORY}, or the "
        "folder that a run was made in."
    )


def _place(typed: str) -> Path:
    """A run may also be named by the start of its name."""
    for path in (user_path(typed), Path(layout.HISTORY, typed)):
        if typed and os.path.exists(path):  # noqa: PTH110  (pathlib fails on long text)
            return path
    kept = runs()
    begun = [run for run in kept if typed and run.name.startswith(typed)]
    if len(begun) == 1:
        return begun[0]
    latest = ", ".join(run.name for run in (begun or kept)[-_SHOWN:])
    if begun:
        raise AssayError(f"{len(begun):,} runs begin with {typed}. Name one, such as {latest}.")
    raise AssayError(
        f"{typed!r:.200} is neither a table, a folder nor a run in {layout.HISTORY}. "
        + (f"The latest runs are {latest}." if kept else "Check the path.")
    )


def _agree(report: SavedTable, summary: SavedTable) -> bool:
    """A run that asks for the summary alone leaves an earlier report beside it."""
    if (report.rows.keys(), report.tasks) != (summary.rows.keys(), summary.tasks):
        return False
    return all(
        _is_part(part, row)
        for subject, points in report.rows.items()
        for row, part in zip(points.values(), summary.rows[subject].values(), strict=False)
    )


def _is_part(summary: SavedRow, report: SavedRow) -> bool:
    """A timing has its own threads, and may fail or be skipped by itself."""
    names = summary.figures.keys() - {"threads"}
    return all(summary.figures[name] == report.figures.get(name) for name in names) and (
        report.status in (summary.status, "error")
        or (summary.status, report.status) == ("ok", "skipped")
    )
