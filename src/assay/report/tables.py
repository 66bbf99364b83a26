"""The two CSV files. Their columns are public; docs/report.md defines each."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import get_args, get_type_hints

from assay.artifact import write_csv
from assay.config import Config
from assay.records import Fields
from assay.report.rows import TASK_COLUMNS, ResultRow, report_rows, summary_rows
from assay.report.stored import Failures
from assay.runtimes import runtime_named

_SAME_WORK = ["model", "device", "batch", "sequence", "hardware", "threads"]
# These compare two rows, so no row has them. Each comes after the column that it is listed under.
_SPEEDUPS = {"decode_spread": ["decode_speedup"], "first_token_spread": ["first_token_speedup"]}


def columns(with_grid: bool, tasks: Iterable[str] = ()) -> Iterator[str]:
    for name, kind in get_type_hints(ResultRow).items():
        if name == "tasks":
            yield from (f"{task}_{end}" for task in tasks for end in TASK_COLUMNS)
            continue
        is_per_point = hasattr(ResultRow.__annotations__[name], "__metadata__")
        if with_grid or not is_per_point:
            parts = [part.model_fields for part in get_args(kind) if _is_figures(part)]
            for column in parts[0] if parts else [name]:
                yield from (column, *_SPEEDUPS.get(column, ()))


def _is_figures(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Fields)


def write_summary(config: Config, output: Path, failures: Failures) -> None:
    rows = [row.cells() for row in summary_rows(config, failures)]
    write_csv(rows, list(columns(False, config.tasks)), output)


def write_report(config: Config, output: Path, failures: Failures) -> None:
    """A speedup is over the first baseline row that did the same work in the same conditions."""
    import pandas as pd  # here, since planning imports this module

    rows, names = report_rows(config, failures), list(columns(True, config.tasks))
    table = pd.DataFrame([row.cells() for row in rows], columns=names, dtype=object)
    is_compared = pd.Series([bool(row.speed) and not row.speculates for row in rows])
    is_baseline = pd.Series([runtime_named(row.runtime).is_baseline for row in rows])
    baselines = table.loc[is_compared & is_baseline].drop_duplicates(_SAME_WORK)
    baseline = table[_SAME_WORK].merge(baselines, how="left", on=_SAME_WORK).loc[is_compared]
    table["decode_speedup"] = table["decode_tokens_per_s"] / baseline["decode_tokens_per_s"]
    table["first_token_speedup"] = baseline["first_token_ms"] / table["first_token_ms"]
    write_csv(table.to_dict("records"), names, output)
