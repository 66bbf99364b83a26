"""How each variant stands against the goal, and against another variant."""

import math
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

from assay import layout
from assay.artifact import CARD
from assay.config import Config
from assay.config.goal import Column
from assay.config.settings import DEFAULT
from assay.measure.noise import DRIFT, MARGIN, Lead, lead_of
from assay.measure.timing import pooled
from assay.records import BenchmarkRecord, Entry
from assay.report import figure, limit, name_of
from assay.report.grid import Subject, subjects
from assay.report.rows import ResultRow, summary_rows
from assay.report.stored import Failures

_TINY = 1e-9  # stands in for a figure or a bound of zero, in a ratio
_SAME_SIZE = 0.01  # so that a longer name in a manifest decides nothing


@dataclass(frozen=True)
class Margin:
    """A variant's figure beside one requirement."""

    name: str
    column: Column
    bound: float
    value: float | None  # None if it was not measured
    doubt: str = ""  # why the figure does not settle it

    @property
    def is_met(self) -> bool:
        return self.value is not None and self.column.is_within(self.value, self.bound)

    @property
    def room(self) -> float:
        """In the column's unit. Below zero, it is what the variant lacks."""
        if self.value is None:
            return -math.inf
        return (self.value - self.bound) * (1 if self.column.is_higher_better else -1)

    @property
    def share(self) -> float:
        """`room` as a fraction of the bound."""
        return self.room / max(abs(self.bound), _TINY)

    @property
    def is_close(self) -> bool:
        """Whether timing it again may well give the other answer."""
        return self.column.source == "timing" and abs(self.share) < DRIFT

    @property
    def requirement(self) -> str:
        side = "at least" if self.column.is_higher_better else "at most"
        return f"{self.name} {side} {limit(self.bound)}"

    def __str__(self) -> str:
        if self.value is None:
            return f"{self.name} was not measured"
        room = figure(self.name, abs(self.room))
        state = f"{room} to spare" if self.is_met else f"misses by {room}"
        return f"{self.requirement}: {figure(self.name, self.value)}, {state}"


@dataclass(eq=False)
class Standing:
    subject: Subject
    name: str
    row: ResultRow  # with the speed of all its turns together
    turns: Mapping[int, BenchmarkRecord]  # by round
    margins: list[Margin]
    runs_own_code: bool

    def value(self, name: str) -> float | None:
        return self.row.cells().get(name)

    @property
    def is_eligible(self) -> bool:
        return self.row.status == "ok" and not self.row.speculates

    @property
    def lacks(self) -> list[Margin]:
        return [margin for margin in self.margins if not margin.is_met]

    @property
    def qualifies(self) -> bool:
        return self.is_eligible and not self.lacks

    @property
    def folder(self) -> Path:
        return Path(layout.VARIANT.format(**self.subject.names))

    @property
    def card(self) -> Path:
        return self.folder / CARD

    @property
    def command(self) -> str:
        device, threads = self.subject.device, self.subject.settings.threads
        flags = [
            *(["--device", device] if device != "cpu" else []),
            *(["--threads", str(threads)] if threads else []),
            *(["--trust-remote-code"] if self.runs_own_code else []),
        ]
        return shlex.join(["assay", "generate", str(self.folder), *flags, "Your prompt"])

    @property
    def unset_settings(self) -> list[str]:
        """Those that it was measured with, and that `command` has no flag for."""
        chosen = self.subject.settings.model_dump(
            exclude={"threads", "speculate"}, exclude_none=True
        )
        chosen |= chosen.pop("options", {})
        return [f"{name}={value}" for name, value in chosen.items()]


def standings(config: Config, failures: Failures, entries: Mapping[str, Entry]) -> list[Standing]:
    """`entries` has the timings of those that have any, by `Subject.id`."""
    everyone = subjects(config)
    found, crashed = [], {path.parent: why for path, why in failures.items()}
    for subject, row in zip(everyone, summary_rows(config, failures), strict=True):
        point = config.goal_point(subject.device)
        row = replace(row, batch=point.batch, sequence=point.sequence, new_tokens=point.new_tokens)
        entry = entries.get(subject.id, Entry())
        if row.status == "ok" and (why := crashed.get(subject.benchmark(1, 1).parent)):
            row.mark("error", why)
        if entry.skipped:
            row.mark("skipped", entry.skipped)
        if entry.turns:
            row.add_timing(pooled(list(entry.turns.values())), subject)
        own_code = config.models[subject.model].trust_remote_code
        name = _name(config, subject)
        found.append(Standing(subject, name, row, entry.turns, margins(config, row), own_code))
    return found


def _name(config: Config, subject: Subject) -> str:
    """With as much as tells it from the others."""
    variant = config.variants[subject.variant]
    is_swept = variant.settings.size > 1 or len(config.settings_of(variant)) > 1
    name = name_of(subject.variant, subject.settings.id if is_swept else DEFAULT)
    name += f" of {subject.model}" if len(config.models) > 1 else ""
    return name + (f" on {subject.device}" if len(config.devices_of(variant)) > 1 else "")


def margins(config: Config, row: ResultRow) -> list[Margin]:
    found, cells = [], row.cells()
    for typed, bound in config.aim.require.items():
        name, column = config.column(typed)
        margin = Margin(name, column, bound, cells.get(name))
        if column.task in row.tasks:
            kind = name.removeprefix(f"{column.task}_")
            margin = replace(margin, doubt=row.tasks[column.task].doubt(kind, bound))
        elif column.source == "timing" and row.timing == "disturbed":
            margin = replace(margin, doubt="Other programs disturbed this timing.")
        elif margin.is_close:
            margin = replace(margin, doubt="A machine's speed drifts by more than this margin.")
        found.append(margin)
    return found


def shortfall(lacks: Iterable[Margin]) -> tuple[int, float]:
    """For finding the nearest: how many requirements it misses, and then by how much."""
    shares = [math.log1p(-margin.share) for margin in lacks]
    return len(shares), sum(shares)


def lead(one: Standing, other: Standing, name: str, column: Column) -> Lead:
    """A timed column is compared round by round, so that drift between rounds cancels."""

    def ratio(ours: float, theirs: float) -> float:
        better, worse = (ours, theirs) if column.is_higher_better else (theirs, ours)
        return max(better, _TINY) / max(worse, _TINY)

    if column.source != "timing":
        ours, theirs = one.value(name) or 0, other.value(name) or 0
        # A drop may be negative, so both are moved above zero.
        floor = min(ours, theirs, 0) * 2
        exact = ratio(ours - floor, theirs - floor)
        return Lead(exact, exact, exact)
    pairs = [(turn, other.turns[n]) for n, turn in one.turns.items() if n in other.turns]
    ratios = [ratio(getattr(a.figures, name), getattr(b.figures, name)) for a, b in pairs]
    return lead_of(ratios, any(turn.is_disturbed for pair in pairs for turn in pair))


def tie_ratio(column: Column) -> float:
    """Up to this lead, two figures are as good as each other."""
    return 1 + {"timing": MARGIN, "size": _SAME_SIZE}.get(column.source, 0)


def is_ahead(one: Standing, other: Standing, name: str, column: Column) -> bool:
    found = lead(one, other, name, column)
    return found.is_clear if column.source == "timing" else found.ratio > tie_ratio(column)


def leader(field: Iterable[Standing], name: str, column: Column) -> Standing | None:
    """Of those that meet the requirements."""
    able = [one for one in field if one.qualifies and one.value(name) is not None]

    def better(one: Standing, other: Standing) -> Standing:
        return other if lead(other, one, name, column).ratio > 1 else one

    return reduce(better, able) if able else None
