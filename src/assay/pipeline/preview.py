"""The first table of a run: the variants that take seconds to make, while GPTQ is still to come."""

import threading
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from assay import layout
from assay.config import Config
from assay.config.candidates import narrowed
from assay.pipeline import STAGES, Stage
from assay.records import BenchmarkRecord, Entry
from assay.report.grid import Subject, points, subjects
from assay.report.standings import standings
from assay.report.stored import Missing, load
from assay.report.terminal import table


class Preview:
    def __init__(self, config: Config) -> None:
        self._config, self._point = config, min(points(config))
        self._awaited: set[Path] = set()
        self._lock = threading.Lock()

    @cached_property
    def _quick(self) -> Config:
        """Without tasks, which take long. Empty if no variant has to be waited for."""
        config, variants = self._config, self._config.variants
        is_useful = not config.is_searched and any(one.is_calibrated for one in variants.values())
        names = {
            model: [
                name for name, one in config.variants_of(model).items() if not one.is_calibrated
            ]
            for model in (config.models if is_useful else ())
        }
        return narrowed(config, names).model_copy(update={"tasks": {}, "goal": None})

    @cached_property
    def needed(self) -> set[Path]:
        """The outputs of the jobs that it waits for, which therefore run first."""
        waiting = [job for subject in subjects(self._quick) for job in self._jobs(subject)]
        found = set()
        while waiting:
            if (job := waiting.pop()).output not in found:
                found.add(job.output)
                waiting += job.inputs().values()
        return found

    def expect(self, due: Iterable[Stage]) -> None:
        """There is a table only if the run both times these variants and calibrates others."""
        due = list(due)
        outputs = {job.output for job in due}
        calibrates = any(job.is_shelved and job.output not in self.needed for job in due)
        if calibrates and Path(layout.REPORT) in outputs:
            self._awaited = outputs & self.needed

    def after(self, job: Stage) -> str | None:
        with self._lock:
            if job.output not in self._awaited:
                return None
            self._awaited.remove(job.output)
            if self._awaited:
                return None
        timings = {
            one.id: load(BenchmarkRecord, one.benchmark(*self._point), {})
            for one in subjects(self._quick)
        }
        entries = {n: Entry(turns={0: t}) for n, t in timings.items() if not isinstance(t, Missing)}
        rows = table(self._quick, standings(self._quick, {}, entries))
        return "\n".join(["So far, with the calibrated variants still to come:", *rows])

    def _jobs(self, subject: Subject) -> list[Stage]:
        at = {"batch": str(self._point[0]), "sequence": str(self._point[1])}
        checked = subject.names | {"settings": subject.settings.for_parity.id}
        return [
            STAGES[layout.PARITY](self._config, checked),
            STAGES[layout.BENCHMARK](self._config, subject.names | at),
        ]
