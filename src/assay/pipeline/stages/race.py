"""The race: contenders take turns at the goal's point, since only such timings can be compared."""

import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from assay import layout
from assay.config import Config, Point
from assay.errors import AssayError
from assay.pipeline import Slot, Stage
from assay.pipeline.stages.measurements import Benchmark, is_timed_as_now
from assay.pipeline.stages.search import AfterSearch
from assay.progress import note
from assay.records import Entry, RaceRecord
from assay.report.grid import Subject, subjects
from assay.report.standings import Standing, is_ahead, lead, leader, standings
from assay.report.stored import Failures

LEAST_ROUNDS, MOST_ROUNDS = 3, 10
_BUDGET_S = 45  # for the rounds after the least
_TURN_S = 1  # of timed runs


class Race(AfterSearch):
    """Time the contenders in turns, until the best of those that meet the goal is known."""

    name, pattern, log_pattern = "race", layout.RACE, "_race/{device}.log"
    form = "record"
    record, is_timed, modules = RaceRecord, True, ("assay.measure.timing", "scipy.special")

    @property
    def point(self) -> Point:
        return self.config.goal_point(self.device)

    @cached_property
    def entrants(self) -> list[Subject]:
        on_device = (one for one in subjects(self.tried) if one.device == self.device)
        return [one for one in on_device if not one.settings.speculate]

    def turn_of(self, subject: Subject) -> Benchmark:
        """The job that would time it alone, which knows what a turn needs."""
        at = {"batch": str(self.point.batch), "sequence": str(self.point.sequence)}
        return Benchmark(self.config, subject.names | at)

    def parts(self) -> list[Stage]:
        return list(map(self.turn_of, self.entrants))

    def inputs(self) -> dict[str, Stage]:
        jobs: list[Stage] = []
        for one in self.entrants:
            jobs += [*self.turn_of(one).inputs().values(), *self.checks_of(one)]
        return {str(job.output): job for job in jobs}

    def reads(self, role: str, name: str) -> bool:
        """A check's record counts by whom it lets race."""
        return not role.endswith(".json") and "tokenizer" not in name

    def settings(self) -> Any:
        """Limits and requirements count by whom they let race, so that most edits time nothing."""
        aim, field = self.config.aim, self._standings({}, {})
        timed = {
            n: b for n, b in aim.require.items() if self.config.column(n)[1].source == "timing"
        }
        ways = {
            one.subject.id: [self.turn_of(one.subject).session_settings(), _is_hopeful(one)]
            for one in field
            if one.is_eligible
        }
        return [self.point.model_dump(), aim.best, timed, ways]

    def is_whole(self) -> bool:
        entries = RaceRecord.read(self.output).entries
        first = ((one, entries.get(one.id, Entry()).turns.get(0)) for one in self.entrants)
        return all(is_timed_as_now(turn, self.turn_of(one)) for one, turn in first if turn)

    @property
    def threads(self) -> int | None:
        return None

    @property
    def gpus(self) -> int:
        return max((one.gpus for one in self.parts()), default=1)

    def run(self, output: Path, slot: Slot) -> None:
        self.run_without({}, output, slot)

    def run_without(self, failures: Failures, output: Path, slot: Slot) -> None:
        """Those with a failed job stay out."""
        entries: dict[str, Entry] = {}
        field = [
            one.subject
            for one in self._standings(failures, {})
            if one.is_eligible and not _has_failed(self, one.subject, failures)
        ]
        late = None
        for number in range(min(self.point.runs or MOST_ROUNDS, MOST_ROUNDS)):
            if number == LEAST_ROUNDS:
                late = time.monotonic() + _BUDGET_S
            if not field or (late and time.monotonic() > late):
                break
            # Forth and back, so that a steady drift favours none.
            for subject in field[:: -1 if number % 2 else 1]:
                note(f"round {number + 1}: {subject.variant}")
                self._take_turn(subject, number, entries.setdefault(subject.id, Entry()), slot)
            raced = [one for one in self._standings(failures, entries) if one.turns]
            field = [one.subject for one in still_racing(self.config, raced, number + 1)]
        RaceRecord(point=self.point, entries=entries).write(output)

    def _take_turn(self, subject: Subject, number: int, entry: Entry, slot: Slot) -> None:
        from assay.measure.timing import time_point

        changes = {"point": self.point, "budget_s": _TURN_S, "attempts": 1}
        trial = self.turn_of(subject).trial(slot).model_copy(update=changes)
        if obstacle := trial.obstacle():
            entry.skipped = obstacle
            return
        try:
            entry.turns[number] = time_point(trial, verifies=not entry.turns)
        except AssayError as error:
            raise type(error)(f"{subject.variant}: {error}") from None

    def _standings(self, failures: Failures, entries: dict[str, Entry]) -> list[Standing]:
        found = standings(self.tried, failures, entries)
        return [one for one in found if one.subject.device == self.device]


def _has_failed(race: Race, subject: Subject, failures: Failures) -> bool:
    needed = (job.products[-1] for job in race.turn_of(subject).inputs().values())
    return any(path in failures for path in needed)


def _is_hopeful(one: Standing) -> bool:
    """Whether it meets the requirements, or may once it has been timed some more."""
    timed = (margin for margin in one.lacks if margin.column.source == "timing")
    return set(one.lacks) == {m for m in timed if m.doubt or not one.turns}


def still_racing(config: Config, field: list[Standing], rounds: int) -> list[Standing]:
    """Each model has a winner of its own, and all have one together."""
    groups = [field, *([one for one in field if one.row.model == m] for m in config.models)]
    kept = {one for group in groups for one in _undecided(config, group, rounds)}
    return [one for one in field if one in kept]


def _undecided(config: Config, field: list[Standing], rounds: int) -> Iterator[Standing]:
    name, column = config.column(config.aim.best)
    hopeful = [one for one in field if _is_hopeful(one) and one.value(name) is not None]
    if (first := leader(hopeful, name, column)) is None:
        yield from hopeful
        return
    others = [one for one in hopeful if one is not first]
    rivals = [one for one in others if not is_ahead(first, one, name, column)]
    if column.source != "timing":  # more turns can only settle a timed requirement
        yield from (one for one in (first, *rivals) if any(m.is_close for m in one.margins))
        return
    if rounds > LEAST_ROUNDS:
        rivals = [
            one for one in rivals if not (one.qualifies and lead(first, one, name, column).is_level)
        ]
    if rivals or rounds < LEAST_ROUNDS or any(margin.is_close for margin in first.margins):
        able = (one for one in others if one.qualifies)
        second = min(able, key=lambda one: lead(first, one, name, column).ratio, default=first)
        yield from (first, *rivals, *([second] if rounds < LEAST_ROUNDS else []))
