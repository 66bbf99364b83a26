"""The start and the end of a run: refuse a wrong config, and keep the tables after a failure."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from assay import HOME, layout
from assay.artifact import ERROR, read_record, write_text
from assay.config.loading import load_config, origin
from assay.config.settings import DEFAULT
from assay.errors import AssayError, describe, redact
from assay.gpus import visible
from assay.pipeline.preflight import (
    check_conda,
    check_data_sets,
    check_devices,
    check_hub,
    check_local,
    check_options,
    refuse_undeployed,
)
from assay.report.grid import subjects
from assay.report.page import write_page
from assay.report.rows import Failures, load, summary_row
from assay.report.tables import write_report, write_summary
from assay.report.terminal import short_version
from assay.workflow.engine import Engine, FailedJob
from assay.workflow.job import failure_in
from assay.workflow.lock import lock_folder
from assay.workflow.needs import Needs
from assay.workflow.pinned import Plan, pin, pinned
from assay.workflow.placement import Placement
from assay.workflow.slurm import largest_node
from assay.workflow.specs import Specs

# An input of the tables that is rewritten after each run with a bad row. Snakemake would
# otherwise see the table, say that there is nothing to do, and exit with zero.
_UNSETTLED = Path("results/.unsettled")
_METADATA = Path("results/.metadata")  # so that a copy of results/ alone is a whole cache

_SESSIONS = (layout.PARITY, layout.ANSWERS, layout.BENCHMARK, layout.PROFILE)
_TABLES = {
    Path(layout.SUMMARY): write_summary,
    Path(layout.REPORT): write_report,
    Path(layout.PAGE): write_page,
}
_RUNS: dict[int, "Run"] = {}


class Run:
    @classmethod
    def of(cls, workflow: Any, given: Mapping[str, Any]) -> "Run":
        """`given` is Snakemake's `config`. Each `use rule` reads a module's Snakefile again."""
        with _without_traceback():
            known, run = _RUNS.get(id(workflow)), cls(Engine(workflow), given)
            if known and known.config != run.config:
                raise AssayError(
                    "llm-assay is imported twice, with two configs for one results folder. "
                    "Import it once, with all the models and variants."
                )
            if not known:
                run._attach()
        return _RUNS.setdefault(id(workflow), run)

    def __init__(self, engine: Engine, given: Mapping[str, Any]) -> None:
        self._engine, self._is_module = engine, engine.is_module
        if plan := pinned() if engine.is_in_a_job else None:
            self._where, self.config = "the run's config", plan.config
        elif self._is_module:
            self._where = "the module's config"
            self.config = load_config([], given, self._where)
        else:
            files, overrides = engine.config_files(), engine.config_overrides()
            self._where = origin(files, overrides)
            self.config = load_config(files, overrides)
        if engine.moves_paths:
            raise AssayError("llm-assay's files stay in results/. Leave the module's prefix out.")
        check_local(self.config, self._where)
        self.specs = Specs(self.config, HOME / "envs")
        self._needs = Needs(self.config, self.specs.recipes)
        if plan:
            self._needs.largest = plan.largest
        self.placement = Placement(self.config, self.specs.recipes, self._needs, engine)
        if engine.deploys_with_conda():
            check_conda()

    def _attach(self) -> None:
        self._engine.limit_machine()
        self._engine.take_shortcuts()
        self._engine.before_running(self._begin)
        if not self._is_module:  # whose metadata is its importer's too
            self._engine.keep_metadata_in(_METADATA)
        self._engine.add_handler("onstart", self.start)
        for event in ("onsuccess", "onerror"):
            self._engine.add_handler(event, self.finish)
        self._engine.when_idle(self._tell)

    def _begin(self) -> None:
        with _without_traceback():
            lock_folder()
            if self._engine.submits_to_slurm:
                self._needs.largest = largest_node()
            pin(Plan(self.config, self._needs.largest))
        if not self._engine.is_on_cluster and visible():
            self._engine.limit_gpus(len(visible()))

    def unsettled(self) -> list[str]:
        return [str(_UNSETTLED)] if _UNSETTLED.exists() else []

    def checked(self, spec: Callable[..., str], wildcards: Mapping[str, str], *first: str) -> str:
        """A spec for wildcards that a user may have typed in a target."""
        with _without_traceback():
            return spec(*first, **dict(wildcards.items()))

    def start(self) -> None:
        to_run, config, where = self._engine.to_run, self.config, self._where
        with _without_traceback():
            if not self._engine.deploys_with_conda():
                due = to_run("variant", layout.OPTIMUM), to_run("recipe", layout.GPTQMODEL)
                refuse_undeployed(config, *due, where)
            check_options(config, to_run("variant", *_SESSIONS), where)
            if not self._engine.is_on_cluster:
                uses = {(w.variant, w.device) for w in self._engine.due(*_SESSIONS)}
                check_devices(config, uses, self._engine.deploys_with_conda(), where)
            self._needs.fetched = check_hub(config, to_run("model", layout.SOURCE), where)
            check_data_sets(config, to_run("purpose", layout.TEXTS), where)

    def finish(self) -> None:
        """Write the tables that failed jobs held back, list what went wrong, and exit if any."""
        wanted, unmade = self._engine.outputs(), self._engine.unmade()
        failures = {path: _reason(job) for path, job in unmade.items()}
        problems = [f"error: {_reason(job)}" for job in dict.fromkeys(unmade.values()) if job]
        damaged = _damaged(wanted - failures.keys())
        problems += [f"error: {one}" for one in damaged if not any(one in p for p in problems)]
        problems += self._over_limit(wanted, failures)
        try:
            for table in (table for table in _TABLES if table in failures):
                _TABLES[table](self.config, table, failures)
        except OSError as error:
            sys.exit("\n".join(["", *problems, f"The tables were not written: {describe(error)}"]))
        self._tell(failures)
        if problems or failures:
            tables = [table for table in _TABLES if table.exists()]
            with _without_traceback():
                _mark_unsettled(tables)
            for path in filter(_is_a_failure, wanted - failures.keys()):
                path.unlink()  # so that the next run retries it
            kept = [str(table) for table in tables if table in wanted]
            problems += [f"Every row is in {', '.join(kept)}."] if kept else []
            sys.exit(redact("\n".join(["", *problems])))

    def _tell(self, failures: Failures | None = None) -> None:
        if Path(layout.PAGE) in self._engine.outputs():
            short = short_version(self.config, failures or {})
            page = Path(layout.PAGE).absolute()
            print(f"\n{short}\nThe whole report is {page}", file=sys.stderr, flush=True)

    def _over_limit(self, wanted: set[Path], failures: Failures) -> list[str]:
        rows = [
            summary_row(self.config, subject, failures)
            for subject in subjects(self.config)
            if subject.parity in wanted
        ]
        return [
            f"over_limit: {row['variant']} of {row['model']} on {row['device']}"
            + ("" if row["settings"] == DEFAULT else f" with {row['settings']}")
            + f": {row['reason']}"
            for row in rows
            if row["status"] == "over_limit"
        ]


def _is_a_failure(path: Path) -> bool:
    """A point that failed within a cluster's group job leaves a record of that."""
    with suppress(AssayError):
        return path.suffix == ".json" and ERROR in read_record(path)
    return False


def _damaged(made: set[Path]) -> list[str]:
    records = [load(path, {}) for path in sorted(made) if path.suffix == ".json" and path.exists()]
    return [record for record in records if isinstance(record, str)]


def _reason(job: FailedJob | None) -> str:
    if job is None:
        return "the run stopped before this job. Run again."
    return f"{job.rule}: {failure_in(job.log)} (log: {job.log})"


def _mark_unsettled(tables: list[Path]) -> None:
    write_text(_UNSETTLED, f"The run that ended at {time.time_ns()} ns had a bad row.\n")
    earlier = _UNSETTLED.stat().st_mtime - 2  # the coarsest file systems count in twos
    for table in tables:
        os.utime(table, (earlier, earlier))


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except AssayError as error:
        sys.exit(redact(str(error)))
    except OSError as error:
        sys.exit(describe(error))
