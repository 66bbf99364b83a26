"""The end of a run: the tables that failed jobs held back, the short answer, and the exit code."""

import sys
from contextlib import suppress
from pathlib import Path

from assay import layout
from assay.config import Config
from assay.config.settings import DEFAULT
from assay.errors import AssayError, describe
from assay.pipeline import Stage, display, history, store
from assay.pipeline.plan import Plan
from assay.pipeline.stages.tables import Summary
from assay.pipeline.worker import failure_in
from assay.records import FailedRecord
from assay.report.grid import subjects
from assay.report.rows import summary_rows
from assay.report.stored import Failures
from assay.report.terminal import short_version


def conclude(
    config: Config, wanted: list[Stage], unfinished: list[Stage], failed: list[tuple[Stage, str]]
) -> None:
    """Raises if a row that was asked for is missing, out of date or over a limit."""
    display.close()
    blame = _Blame(unfinished, failed)
    failures = {path: why for job in wanted if (why := blame(job)) for path in job.products}
    outputs = {job.output for job in wanted}
    problems = [f"error: {why}" for why in dict.fromkeys(failures.values())]
    problems += _over_limit(config, outputs, failures)
    tables = [job for job in wanted if isinstance(job, Summary)]
    try:
        for table in (table for table in tables if table.output in failures):
            store.make_room(table)
            table.write(failures)
            store.commit(table, None)
        history.keep([path for table in tables for path in table.products])
    except OSError as error:
        problems.append(f"The tables were not written: {describe(error)}")
        raise AssayError("\n".join(["", *problems])) from None
    if Path(layout.REPORT) in outputs:
        short, page = short_version(config, failures), Path(layout.PAGE).absolute()
        print(f"\n{short}\nThe whole report is {page}", file=sys.stderr, flush=True)
    if problems:
        kept = ", ".join(sorted(str(path) for table in tables for path in table.products))
        raise AssayError("\n".join(["", *problems, *[f"Every row is in {kept}."] * bool(kept)]))


class _Blame:
    """Why a job has no current output. Each is judged anew, so that no stale row is shown."""

    def __init__(self, unfinished: list[Stage], failed: list[tuple[Stage, str]]) -> None:
        self._plan, self._unfinished = Plan(hashes_outputs=False), {j.output for j in unfinished}
        self._known: dict[Path, str | None] = {
            job.output: f"{rule}: {failure_in(job.log)} (log: {job.log})" for job, rule in failed
        }

    def __call__(self, job: Stage) -> str | None:
        if job.output not in self._known:
            self._known[job.output] = self._find(job)
        return self._known[job.output]

    def _find(self, job: Stage) -> str | None:
        is_unfinished = job.output in self._unfinished
        if not is_unfinished and self._plan.verdict(job).reason is None:
            return None
        if above := min(filter(None, map(self, job.inputs().values())), default=None):
            return above
        if is_unfinished:
            return "the run stopped before this job. Run again."
        with suppress(AssayError):  # a point that failed within a cluster's group job
            return FailedRecord.read(job.output).error
        return f"{job.output} went out of date during the run. Run again."


def _over_limit(config: Config, outputs: set[Path], failures: Failures) -> list[str]:
    rows = zip(subjects(config), summary_rows(config, failures), strict=True)
    return [
        f"over_limit: {row.variant} of {row.model} on {row.device}"
        + ("" if row.settings == DEFAULT else f" with {row.settings}")
        + f": {row.reason}"
        for subject, row in rows
        if row.status == "over_limit" and subject.parity in outputs
    ]
