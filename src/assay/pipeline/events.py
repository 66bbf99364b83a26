"""Snakemake's log records, as the logger plugin hands them on, and what `assay run` makes of them.

They arrive on a thread of their own, a moment after the fact. Snakemake's log file has them all.
"""

import re
import sys
import time
from contextlib import suppress
from functools import cached_property
from logging import WARNING, LogRecord
from typing import Any

from snakemake_interface_logger_plugins.common import LogEvent

from assay import layout
from assay.errors import redact
from assay.pipeline import STAGES, Stage, targets
from assay.pipeline.display import Snapshot, display_for, printable
from assay.pipeline.dry_run import listing
from assay.pipeline.estimate import Estimator
from assay.pipeline.run import Run, current
from assay.pipeline.status import Status, jobs_text, subject
from assay.pipeline.worker import failure_in

# Snakemake gives these messages no event.
_IDLE = "Nothing to be done"
_STOPPING = ("Terminating processes on user request", "Will exit after finishing")
_WORTH_SAYING = (
    *_STOPPING,
    "Creating conda environment",
    "Pulling singularity image",
    "Trying to restart",
    "Waiting at most",
)
_FOLLOWS_A_FAILURE = re.compile("Exiting because a job execution failed|At least one job did not")
_NO_RULE = re.compile(r"No rule to produce (.*) \(if you use input", re.DOTALL)
_JOB_FAILED = re.compile(r"^\w+ failed: (.*)", re.MULTILINE)  # as `Run.do` raises it


class Listener:
    def __init__(self, is_dry: bool, no_color: bool = False) -> None:
        self._is_dry, self._display = is_dry, display_for(self._snapshot, no_color)
        self._display.last_words = self._last_words
        self._jobs: dict[int, Stage] = {}  # by Snakemake's ids
        self._due: list[tuple[Stage, str]] = []  # of a dry run, with their reasons
        self._reasons: dict[int | None, str] = {}  # of the failure that each thread is reporting
        self._is_planned = self._is_stale = self._is_stopping = self._has_failed = False

    def hear(self, record: LogRecord) -> None:
        fields, text = vars(record), record.getMessage()
        with self._display.lock:
            match fields.get("event"):
                case LogEvent.WORKFLOW_STARTED if not self._is_dry:
                    self._display.start()
                case LogEvent.RUN_INFO:
                    self._planned()
                case LogEvent.JOB_INFO:
                    self._started(fields, record.created)
                case LogEvent.JOB_FINISHED if job := self._jobs.get(fields["job_id"]):
                    self._status.finish(job, record.created)
                case LogEvent.GROUP_ERROR:
                    logs = ", ".join(fields["aux_logs"])
                    self._failed(
                        f"the jobs of {fields['groupid']}" + f" (log: {logs})" * bool(logs)
                    )
                case LogEvent.JOB_ERROR:
                    self._job_failed(fields, self._reasons.pop(record.thread, None))
                case LogEvent.ERROR if found := _JOB_FAILED.search(text):
                    self._reasons[record.thread] = found[1]
                case LogEvent.ERROR if (found := _NO_RULE.search(text)) and current():
                    advice = targets.advice(found[1], self._run.config, self._rules)
                    self._display.say(f"{found[1]} is no target of this config. {advice}")
                case _:
                    self._pass_on(text, record.levelno)

    def close(self) -> None:
        self._display.close()

    @property
    def _run(self) -> Run:
        run = current()
        assert run is not None, "this logger is for llm-assay's workflow"
        return run

    @cached_property
    def _rules(self) -> dict[str, type[Stage]]:
        return {name: stage for stage in STAGES.values() for name in stage.rules(self._run.config)}

    @cached_property
    def _status(self) -> Status:
        run = self._run
        return Status(Estimator(run.config, run.resources), learns=not run.engine.is_on_cluster)

    def _planned(self) -> None:
        """A dry run says so again when it has listed its jobs."""
        if self._is_dry and self._due:
            run = self._run
            text = listing(run.config, run.resources, self._due)
            with suppress(BrokenPipeError):
                print(*map(printable, text.splitlines()), sep="\n", file=sys.stdout, flush=True)
        elif not self._is_dry:
            self._is_planned = self._is_stale = True
            now = self._snapshot()
            if total := sum(stage.total for stage in now.stages):
                logs = f"Their logs are in {layout.LOGS}."
                rest = " and those that a search adds" if now.may_grow else f", for {now.time_left}"
                self._display.say(f"Running {jobs_text(total)}{rest}. {logs}")

    def _started(self, fields: dict[str, Any], now: float) -> None:
        if stage := self._rules.get(fields["rule_name"]):
            job = stage(self._run.config, fields["wildcards"])
            if self._is_dry:
                self._due.append((job, fields["reason"]))
            else:
                self._jobs[fields["jobid"]], self._is_stale = job, True
                self._status.start(job, now)

    def _job_failed(self, fields: dict[str, Any], reason: str | None) -> None:
        what, logs = fields["rule_name"], ", ".join(fields["log"])
        # A cluster's own words, such as that it refused the job or that its time ran out.
        why = [
            reason or "",
            " ".join((fields["rule_msg"] or "").partition("sbatch call:")[0].split()),
        ]
        if job := self._jobs.get(fields["jobid"]):
            self._status.fail(job)
            self._is_stale = True
            what = f"{what} {subject(job)}".rstrip()
            with suppress(OSError):  # a job that never began has no log, or an empty one
                if reason is None and job.log.stat().st_size:
                    why[0] = failure_in(job.log)
        if not fields["indent"]:  # or else its group's line stands for it
            self._failed(": ".join(filter(None, [what, " ".join(why).strip()])) + f" (log: {logs})")

    def _failed(self, what: str) -> None:
        self._has_failed = True
        if not self._is_stopping:  # which ends every running job
            self._display.say(redact(f"failed: {what}"))

    def _pass_on(self, text: str, level: int) -> None:
        if text.startswith(_IDLE):
            stream = sys.stdout if self._is_dry else sys.stderr
            print(f"{_IDLE}: all that was asked for is up to date.", file=stream, flush=True)
        elif (self._has_failed or self._is_stopping) and _FOLLOWS_A_FAILURE.search(text):
            pass
        elif level >= WARNING or text.startswith(_WORTH_SAYING):
            self._is_stopping |= text.startswith(_STOPPING)
            self._display.say(redact(text))

    def _snapshot(self) -> Snapshot:
        if not self._is_planned:
            return Snapshot([])
        engine, status = self._run.engine, self._status
        if self._is_stale:
            # Snakemake's thread may be changing the DAG. The next snapshot then reads it again.
            with suppress(RuntimeError):
                status.expect(engine.unfinished())
                self._is_stale = False
        return Snapshot(status.stages(time.time()), status.may_grow, engine.is_on_cluster)

    def _last_words(self) -> str:
        if not self._jobs:
            return ""
        self._is_stale = False
        stages = self._snapshot().stages
        done, total = sum(s.counts["done"] for s in stages), sum(s.total for s in stages)
        count = jobs_text(total) if done == total else f"{done} of {jobs_text(total)}"
        return f"Finished {count} in {self._display.clock}."
