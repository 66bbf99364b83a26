"""A variant's answers to a task, held against the original model's."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist, pvariance

from assay import layout
from assay.config import Config
from assay.measure.task_records import ScoredRow, TaskRecord, TaskScores
from assay.report import count
from assay.report.grid import Subject
from assay.report.stored import Failures, Missing, load
from assay.sources.task_rows import folded

_LEVEL = 0.975  # of each end of a 95% interval
_Z = NormalDist().inv_cdf(_LEVEL)
_STEPS = 10**9  # from the drop to each end of its range, among which the interval's ends are found
_SAME = 1e-9  # a score is a sum of floats


@dataclass(frozen=True)
class TaskResult:
    score: float
    drop: float  # the original's score, less this one
    low: float  # of the drop's paired 95% interval
    high: float
    changed: int
    rows: int
    discordant: float = 0  # the share of rows that only one of the two has right
    margin: float | None = None  # half the score's own interval, if the score is no mean of rows

    def doubt(self, kind: str, bound: float) -> str:
        """Empty if the rows are enough to decide a requirement with this bound."""
        if kind == "changed":  # a count of these rows, and no estimate
            return ""
        is_score = kind == "score"
        value = self.score if is_score else self.drop
        low, high = self._score_interval() if is_score else (self.low, self.high)
        if not (low < bound <= high if is_score else low <= bound < high):
            return ""
        start = (
            f"{count(self.rows, 'row')} {'is' if self.rows == 1 else 'are'} too few to tell "
            f"whether the {'score is at least' if is_score else 'drop is at most'} {bound:g}: "
            f"its 95% interval is {low:.3g} to {high:.3g}."
        )
        if abs(value - bound) < _SAME:
            return f"{start} No number of rows would do while it equals the bound."
        needed = max(self._rows_needed(is_score, bound), self.rows + 1)
        return f"{start} At this rate, {needed:,} rows would do."

    def _score_interval(self) -> tuple[float, float]:
        """Wilson's."""
        if self.margin is not None:
            return self.score - self.margin, self.score + self.margin
        extra = _Z**2 / self.rows
        half = math.sqrt(extra * self.score * (1 - self.score) + extra**2 / 4)
        middle = self.score + extra / 2
        return (middle - half) / (1 + extra), (middle + half) / (1 + extra)

    def _rows_needed(self, is_score: bool, bound: float) -> int:
        """For the interval to leave the bound out, if more rows went as these did."""
        gap = (self.score if is_score else self.drop) - bound
        if self.margin is not None:
            half = self.margin if is_score else (self.high - self.low) / 2
            return math.ceil(self.rows * (half / gap) ** 2)
        discordant = max(self.discordant, abs(self.drop))
        variance = bound * (1 - bound) if is_score else _variance(self.drop, discordant, bound)
        return math.ceil(_Z**2 * variance / gap**2)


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
    pair = _load_pair(config, subject, task, failures)
    return pair if isinstance(pair, Missing) else compare(*pair)


def changed_answers(
    config: Config, subject: Subject, task: str, failures: Failures
) -> list[ChangedAnswer]:
    if isinstance(pair := _load_pair(config, subject, task, failures), Missing):
        return []
    return [
        ChangedAnswer(old.row, old.prompt or "", old.expected or "", old.answer, new.answer)
        for old, new in _changed(*pair)
    ]


def compare(original: TaskScores, own: TaskScores) -> TaskResult:
    rows, drop = len(own.rows), original.score - own.score
    if own.left_out is None or own.has_answers:  # not a perplexity, whose score may be tiny
        drop = round(drop, 12)  # or 0.9 - 0.89 would miss a bound of 0.01
    changed = len(_changed(original, own))
    if original.left_out is not None and own.left_out is not None:
        half = _jackknife([a - b for a, b in zip(original.left_out, own.left_out, strict=True)])
        if own.has_answers:  # a jackknife cannot see what no row of these happened to show
            half = max(half, paired_interval(0, 0, rows)[1])
        margin = _jackknife(own.left_out)
        return TaskResult(own.score, drop, drop - half, drop + half, changed, rows, margin=margin)
    pairs = zip(original.rows, own.rows, strict=True)
    discordant = sum(abs((old.score or 0) - (new.score or 0)) for old, new in pairs) / rows
    low, high = paired_interval(drop, discordant, rows)
    return TaskResult(own.score, drop, low, high, changed, rows, discordant)


def paired_interval(drop: float, discordant: float, rows: int) -> tuple[float, float]:
    """Tango's score interval for the difference of two paired proportions.

    Unlike Wald's or a bootstrap's, it is not empty when no row differs. Where a row may be partly
    right, its difference varies less than if it were whole, so the interval errs on the wide side.
    """

    def end(farthest: float) -> float:
        def at(step: int) -> float:
            return drop + (farthest - drop) * step / _STEPS

        def is_rejected(step: int) -> bool:
            return rows * (drop - at(step)) ** 2 > _Z**2 * _variance(drop, discordant, at(step))

        return at(bisect_left(range(_STEPS), True, lo=1, key=is_rejected))

    return end(-1), end(1)


def _variance(drop: float, discordant: float, supposed: float) -> float:
    """Of one row's difference, at its likeliest if the true drop is the `supposed` one."""
    gained = (discordant - drop) / 2
    linear = (2 - drop) * supposed - discordant
    root = math.sqrt(max(linear**2 + 8 * gained * supposed * (1 - supposed), 0))
    return max((root - linear) / 2 + supposed * (1 - supposed), 0)


def _jackknife(left_out: Sequence[float]) -> float:
    """Half the width of the interval."""
    from scipy.special import stdtrit  # too slow for planning

    freedom = len(left_out) - 1
    return float(stdtrit(freedom, _LEVEL)) * math.sqrt(freedom * pvariance(left_out))


def _changed(original: TaskScores, own: TaskScores) -> list[tuple[ScoredRow, ScoredRow]]:
    return [
        (old, new)
        for old, new in zip(original.rows, own.rows, strict=True)
        if old.answer != new.answer
        if old.score != new.score or folded(old.answer) != folded(new.answer)
    ]


def _load_pair(
    config: Config, subject: Subject, task: str, failures: Failures
) -> tuple[TaskScores, TaskScores] | Missing:
    """The original's, and the variant's."""
    names = subject.names | {"task": task, "settings": subject.settings.for_parity.id}
    paths = (
        layout.TASK_ORIGINAL.format(model=config.reference_of(subject.model), task=task),
        layout.TASK.format(**names),
    )
    found = []
    for path in paths:
        if isinstance(record := load(TaskRecord, Path(path), failures), Missing):
            return record
        found.append(record.scores)
    original, own = found
    if len({(one.metric, *(row.row for row in one.rows)) for one in found}) > 1:
        why = f"{task} had other rows than for the original model. Run again with -R task_original."
        return Missing("error", why)
    return original, own
