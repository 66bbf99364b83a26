"""A variant's answers to a task, held against the original model's."""

from dataclasses import dataclass

from assay.config import Config
from assay.report.grid import Subject
from assay.report.stored import Failures, Missing


@dataclass(frozen=True)
class TaskResult:
    score: float
    drop: float  # the original's score, less this one
    low: float  # of the drop's paired 95% interval
    high: float
    changed: int
    rows: int

    def doubt(self, kind: str, bound: float) -> str:
        """Empty if the rows are enough to decide a requirement with this bound."""
        raise NotImplementedError


@dataclass(frozen=True)
class ChangedAnswer:
    row: int
    prompt: str
    expected: str
    original: str
    answer: str


def task_result(
    config: Config, subject: Subject, task: str, failures: Failures
) -> TaskResult | Missing:
    raise NotImplementedError


def changed_answers(
    config: Config, subject: Subject, task: str, failures: Failures
) -> list[ChangedAnswer]:
    raise NotImplementedError
