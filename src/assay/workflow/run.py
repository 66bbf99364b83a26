"""The start and the end of a run: refuse a wrong config, and keep the tables after a failure."""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from assay import layout
from assay.artifact import write_text
from assay.config.loading import load_config, origin
from assay.config.settings import DEFAULT
from assay.errors import AssayError, redact
from assay.report.grid import subjects
from assay.report.rows import Failures, load, summary_row
from assay.report.tables import write_report, write_summary
from assay.workflow.engine import Engine, FailedJob
from assay.workflow.job import failure_in
from assay.workflow.needs import Needs
from assay.workflow.preflight import (
    check_conda,
    check_hub,
    check_local,
    check_options,
    refuse_undeployed,
)
from assay.workflow.specs import Specs
from assay.workflow.text_checks import check_data_sets

# An input of the tables that is rewritten after each run with a bad row. Snakemake would
# otherwise see the table, say that there is nothing to do, and exit with zero.
_UNSETTLED = Path("results/.unsettled")
_METADATA = Path("results/.metadata")  # so that a copy of results/ alone is a whole cache

_SESSION_RULES = ("parity", "benchmark", "profile")
_TABLES = {Path(layout.SUMMARY): write_summary, Path(layout.REPORT): write_report}


class Run:
    def __init__(self, workflow: Any, root: str) -> None:
        """`root` is the Snakefile's folder."""
        self._engine = Engine(workflow)
        files, overrides = self._engine.config_files(), self._engine.config_overrides()
        self._where = origin(files, overrides)
        with _without_traceback():
            self.config = load_config(files, overrides)
            check_local(self.config, self._where)
            self.specs = Specs(self.config, Path(root, "envs"))
            self.needs = Needs(self.config, self.specs.recipes)
            if self._engine.deploys_with_conda():
                check_conda(self.config, self._where)
        self._engine.limit_machine()
        self._engine.keep_metadata_in(_METADATA)

    def unsettled(self) -> list[str]:
        return [str(_UNSETTLED)] if _UNSETTLED.exists() else []

    def trial(self, stage: str, wildcards: Mapping[str, str]) -> str:
        with _without_traceback():
            return self.specs.trial(stage, **dict(wildcards.items()))

    def parity(self, wildcards: Mapping[str, str]) -> str:
        with _without_traceback():
            return self.specs.parity(**dict(wildcards.items()))

    def start(self) -> None:
        to_run = self._engine.to_run
        with _without_traceback():
            if not self._engine.deploys_with_conda():
                due = to_run("variant", "optimum"), to_run("recipe", "gptqmodel")
                refuse_undeployed(self.config, *due, self._where)
            check_options(self.config, to_run("variant", *_SESSION_RULES), self._where)
            self.needs.fetched = check_hub(self.config, to_run("model", "download"), self._where)
            check_data_sets(self.config, to_run("purpose", "texts"), self._where)

    def finish(self) -> None:
        """Write the tables that failed jobs held back, list what went wrong, and exit if any."""
        wanted, unmade = self._engine.outputs(), self._engine.unmade()
        failures = {path: _reason(job) for path, job in unmade.items()}
        problems = [f"error: {_reason(job)}" for job in dict.fromkeys(unmade.values()) if job]
        problems += _damaged(wanted - failures.keys()) + self._over_limit(wanted, failures)
        for table, write in _TABLES.items():
            if table in failures:
                write(self.config, table, failures)
        if problems or failures:
            tables = [table for table in _TABLES if table.exists()]
            _mark_unsettled(tables)
            kept = [str(table) for table in tables if table in wanted]
            problems += [f"Every row is in {' and '.join(kept)}."] if kept else []
            sys.exit(redact("\n".join(["", *problems])))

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


def _damaged(made: set[Path]) -> list[str]:
    records = [load(path, {}) for path in sorted(made) if path.suffix == ".json" and path.exists()]
    return [f"error: {record}" for record in records if isinstance(record, str)]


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
