"""Where a run stands: its jobs by stage, what the running ones do, and the time that is left."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Literal

from assay.config.settings import DEFAULT
from assay.pipeline import Stage
from assay.pipeline.estimate import Estimate
from assay.progress import Note, latest

State = Literal["waiting", "running", "done", "failed", "blocked"]

_PRIOR_SECONDS = 20  # of finished jobs, which count as much as the estimate that they correct
_REUSED_SECONDS = 0.3  # a job that ends sooner found an earlier result, and says nothing of speed
_LAST_SHARE = 0.1  # of its time so far, which a job that is overdue is given on top
_FOLLOWED = 3  # running jobs of a stage whose logs are read; a cluster has hundreds


@dataclass
class _Job:
    stage: Stage
    estimate: Estimate
    inputs: list[Path]
    state: State = "waiting"
    started: float = 0


@dataclass
class StageStatus:
    name: str
    counts: Counter[State] = field(default_factory=Counter)
    seconds_left: float = 0
    doing: list[str] = field(default_factory=list)  # of the first few running jobs

    @property
    def total(self) -> int:
        return self.counts.total()

    @property
    def is_over(self) -> bool:
        return not self.counts["waiting"] and not self.counts["running"]


class Status:
    def __init__(self, estimate: Callable[[Stage], Estimate], learns: bool = True) -> None:
        """A cluster's jobs also wait in its queue, so that nothing `learns` from their times."""
        self._estimate, self._learns = estimate, learns
        self._jobs: dict[Path, _Job] = {}
        self._order: list[str] = []
        self._taken: dict[str, float] = {}  # seconds, of each stage's finished jobs
        self._expected: dict[str, float] = {}
        self._knows_more = False  # since a checkpoint, or an unknown model's download, finished

    @property
    def may_grow(self) -> bool:
        ahead = (one for one in self._jobs.values() if one.state in ("waiting", "running"))
        return any(one.stage.is_checkpoint for one in ahead)

    def expect(self, due: Iterable[Stage]) -> None:
        """All the unfinished jobs, which a checkpoint may change."""
        by_output = {job.output: job for job in due}
        for output, one in list(self._jobs.items()):
            is_outdated = self._knows_more or output not in by_output
            if is_outdated and one.state in ("waiting", "blocked"):
                del self._jobs[output]
        self._knows_more = False
        for job in by_output.values():
            self._add(job)
        self._arrange()

    def start(self, job: Stage, now: float) -> None:
        one = self._add(job)
        one.state, one.started = "running", now

    def finish(self, job: Stage, now: float) -> None:
        one = self._jobs[job.output]
        one.state, taken = "done", now - one.started
        self._knows_more |= job.is_checkpoint or not one.estimate.is_known
        if self._learns and one.estimate.is_known and taken > _REUSED_SECONDS:
            self._taken[job.name] = self._taken.get(job.name, 0) + taken
            self._expected[job.name] = self._expected.get(job.name, 0) + one.estimate.seconds

    def fail(self, job: Stage) -> None:
        self._jobs[job.output].state = "failed"

    def stages(self, now: float) -> list[StageStatus]:
        """In the order in which they can end."""
        overall = _ratio(sum(self._taken.values()), sum(self._expected.values()), 1)
        stages = {name: StageStatus(name) for name in self._order}
        for one in self._jobs.values():
            name = one.stage.name
            stage = stages.get(name) or stages.setdefault(name, StageStatus(name))
            stage.counts[one.state] += 1
            if one.state not in ("waiting", "running"):
                continue
            ratio = _ratio(self._taken.get(name, 0), self._expected.get(name, 0), overall)
            left = one.estimate.seconds * ratio
            if one.state == "running":
                note, spent = Note(), now - one.started
                if len(stage.doing) < _FOLLOWED:
                    note = latest(one.stage.log)
                    stage.doing.append(_doing(one.stage, note))
                if self._learns:
                    left = max(left - spent, note.seconds_left, _LAST_SHARE * spent)
            stage.seconds_left += left * one.estimate.share
        return [stage for stage in stages.values() if stage.total]

    def _add(self, job: Stage) -> _Job:
        if job.output not in self._jobs:
            job = job.of(job.pattern)  # a stage remembers its inputs, so this is one of our own
            inputs = [one.output for one in job.inputs().values()]
            self._jobs[job.output] = _Job(job, self._estimate(job), inputs)
        return self._jobs[job.output]

    def _arrange(self) -> None:
        """Order the stages, and find the jobs that a failure keeps from running."""
        jobs, depths, last = self._jobs, dict[Path, int](), dict[str, int]()
        graph = {output: [p for p in one.inputs if p in jobs] for output, one in jobs.items()}
        for output in TopologicalSorter(graph).static_order():
            one, above = jobs[output], graph[output]
            depths[output] = depth = 1 + max(map(depths.__getitem__, above), default=0)
            last[one.stage.name] = max(depth, last.get(one.stage.name, 0))
            if one.state in ("waiting", "blocked"):
                is_blocked = any(jobs[path].state in ("failed", "blocked") for path in above)
                one.state = "blocked" if is_blocked else "waiting"
        self._order = sorted(last, key=lambda name: (last[name], name))


def _ratio(taken: float, expected: float, prior: float) -> float:
    return (taken + prior * _PRIOR_SECONDS) / (expected + _PRIOR_SECONDS)


def _doing(job: Stage, note: Note) -> str:
    says_nothing = note.text.startswith(f"{job.name}: ")  # that it has started or finished
    return ": ".join(filter(None, [subject(job), "" if says_nothing else note.text]))


def subject(job: Stage) -> str:
    """What tells it from the other jobs of its stage."""
    usual = {"device": "cpu", "settings": DEFAULT}
    if len(job.config.models) == 1:
        usual["model"] = next(iter(job.config.models))
    return ", ".join(
        f"{name} {value}" if value.isdigit() else value
        for name, value in job.wildcards.items()
        if usual.get(name) != value
    )


def jobs_text(count: int) -> str:
    return f"{count} job{'s' * (count != 1)}"
