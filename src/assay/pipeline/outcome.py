"""The end of a run: the tables that failed jobs held back, the short answer, and the exit code."""

import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

from assay import layout
from assay.config import Config
from assay.config.settings import DEFAULT
from assay.errors import AssayError, describe
from assay.pipeline import Slot, Stage, display, history, store
from assay.pipeline.plan import Plan
from assay.pipeline.stages.race import Race
from assay.pipeline.stages.search import tried
from assay.pipeline.stages.tables import Report, Summary, Tried
from assay.pipeline.worker import failure_in, failure_text
from assay.records import FailedRecord
from assay.report.decision import decide
from assay.report.grid import subjects
from assay.report.rows import summary_rows
from assay.report.stored import Failures
from assay.report.terminal import short_version

_SEARCH_STOPPED = "The search stopped there. To go on without a variant, name it in goal.exclude."


def conclude(
    config: Config,
    wanted: list[Stage],
    unfinished: list[Stage],
    failed: list[tuple[Stage, str]],
    cores: int | None,
) -> None:
    """Raises if a row that was asked for is missing, out of date or over a limit, or if no variant
    meets the goal. `cores` are those that a job could have in this process's environment."""
    display.close()
    blame = _Blame(unfinished, failed)
    failures = {path: why for job in wanted if (why := blame(job)) for path in job.products}
    outputs = {job.output for job in wanted}
    problems = [f"error: {why}" for why in dict.fromkeys(failures.values())]
    if any(job.is_checkpoint and job.output in failures for job in wanted):
        _withdraw_answer(config)
        raise AssayError("\n".join(["", *problems, _SEARCH_STOPPED]))
    if not config.is_searched:  # a search is bound to try some that lose too much
        problems += _over_limit(config, outputs, failures)
    config = tried(config)
    tables = [job for job in wanted if isinstance(job, Summary)]
    try:
        for race in (job for job in wanted if isinstance(job, Race) and job.output in failures):
            if cores and failed and _race_the_rest(race, failures, cores):
                del failures[race.output]
        for table in (table for table in tables if table.output in failures):
            store.make_room(table)
            table.write(failures)
            store.commit(table, None)
        history.keep([path for table in tables for path in table.products])
    except OSError as error:
        problems.append(f"The tables were not written: {describe(error)}")
        raise AssayError("\n".join(["", *problems])) from None
    if Path(layout.REPORT) in outputs:
        decision = decide(config, failures)
        lines = ["", short_version(config, decision, failures)]
        lines.append(f"The whole report is {Path(layout.PAGE).absolute()}")
        lines += [f"Run it with: {decision.winner.command}"] if decision.winner else []
        print("\n".join(lines), file=sys.stderr, flush=True)
        if config.goal and decision.winner is None and not decision.obstacle:
            lacks = "; ".join(map(str, decision.nearest.lacks if decision.nearest else ()))
            problems.append(f"error: {decision.headline} {lacks}".rstrip())
        elif config.goal and decision.winner is None and not problems:
            problems.append(f"error: {decision.headline}")
    if problems:
        rows = sorted(str(table.output) for table in tables if table.output.suffix == ".csv")
        kept = [f"Every row is in {' and '.join(rows)}."] * bool(rows)
        raise AssayError("\n".join(["", *problems, *kept]))


def _withdraw_answer(config: Config) -> None:
    """It was to another question. The history has a copy of its tables."""
    for table in (Report(config, {}), Summary(config, {}), Tried(config, {})):
        store.make_room(table)
        for path in table.products:
            path.unlink(missing_ok=True)


def _race_the_rest(race: Race, failures: Failures, cores: int) -> bool:
    """Snakemake starts no job with a failed input, yet one variant must not cost the answer."""
    race.log.parent.mkdir(parents=True, exist_ok=True)
    with race.log.open("a", encoding="utf-8") as log, redirect_stdout(log):
        try:
            race.run_without(failures, store.staging(race), Slot(cores, race.device))
        except AssayError as error:
            print(failure_text(error))
            return False
    store.commit(race, None)
    return True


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
