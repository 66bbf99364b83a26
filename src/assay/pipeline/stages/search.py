"""The rounds of a search. Each is a checkpoint, which names the jobs that the next one reads."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from assay import layout
from assay.config import Config
from assay.config.candidates import narrowed
from assay.errors import AssayError
from assay.model.outline import Outline
from assay.pipeline import Slot, Stage, Work
from assay.records import RoundRecord
from assay.report.grid import Subject, subjects_of


class Checked(Stage):
    """A stage that reads what variants lost."""

    def checks_of(self, subject: Subject) -> list[Stage]:
        """All that a row of the summary is made of."""
        names = subject.names | {"settings": subject.settings.for_parity.id}
        tasks = [self.of(layout.TASK, **names, task=task) for task in self.config.tasks]
        originals = [task.inputs()["original"] for task in tasks]
        return [
            self.of(layout.VARIANT, **names),
            self.of(layout.PARITY, **names),
            *tasks,
            *originals,
        ]


class Round(Checked):
    """Choose the variant to build next, by what the rounds before have measured."""

    name, pattern, log_pattern = "search", layout.ROUND, "{model}/search/round-{round}.log"
    form, record, is_checkpoint = "record", RoundRecord, True

    @property
    def earlier(self) -> list[Stage]:
        return [self.of(layout.ROUND, round=str(n)) for n in range(1, int(self.wildcards["round"]))]

    def checkpoints(self) -> Iterator[Stage]:
        return iter(self.earlier)

    def so_far(self) -> RoundRecord:
        found = _read(self.earlier[-1]) if self.earlier else None
        return found or RoundRecord()

    def inputs(self) -> dict[str, Stage]:
        jobs, before = [self.of(layout.SOURCE), *self.earlier[-1:]], self.so_far()
        for name in dict.fromkeys([*before.timed, *before.verified]):
            (subject, *_) = subjects_of(self.config, self.model, name)
            point = self.config.goal_point(subject.device)
            at = {"batch": str(point.batch), "sequence": str(point.sequence)}
            jobs.append(self.of(layout.VARIANT, **subject.names))
            jobs += [self.of(layout.BENCHMARK, **subject.names | at)] * (name in before.timed)
            jobs += self.checks_of(subject) if name in before.verified else []
        return {str(job.output): job for job in jobs}

    def check_target(self) -> None:
        require_search(self.config)

    def settings(self) -> Any:
        limits = self.config.parity.model_dump()["limits"]
        return [self.config.aim.model_dump(), limits, list(self.config.variants)]

    @classmethod
    def stays_on_submit_host(cls, config: Config) -> bool:
        return True

    def work(self, outline: Outline) -> Work:
        return Work()

    def run(self, output: Path, slot: Slot) -> None:
        from assay.pipeline.search import next_round

        next_round(self.config, self.model, self.source, self.so_far()).write(output)


class AfterSearch(Checked):
    """A stage that reads all the variants. With a search, those are known once it has ended."""

    def checkpoints(self) -> Iterator[Stage]:
        for model in self.config.searched_models if self.config.is_searched else ():
            yield from _rounds(self.config, model)

    @cached_property
    def tried(self) -> Config:
        return tried(self.config)


def require_search(config: Config) -> None:
    if not config.is_searched:
        raise AssayError("the config names its variants, so there is no search. Leave them out.")


def _rounds(config: Config, model: str) -> Iterator[Stage]:
    """Each is read only after it was yielded, so that the caller can wait for it."""
    for number in count(1):
        yield (job := Round(config, {"model": model, "round": str(number)}))
        if (found := _read(job)) is None or found.is_last:
            return


def _read(job: Stage) -> RoundRecord | None:
    """None also for one that chose from other candidates, which is out of date."""
    with suppress(AssayError):
        found = RoundRecord.read(job.output)
        return found if {*found.timed, *found.verified} <= job.config.variants.keys() else None
    return None


def last_rounds(config: Config) -> dict[str, RoundRecord]:
    """By model, as far as each search has come."""
    found = {
        model: list(filter(None, map(_read, _rounds(config, model))))
        for model in config.searched_models
    }
    return {model: own[-1] if own else RoundRecord() for model, own in found.items()}


def tried(config: Config) -> Config:
    """With the variants that the search verified in place of its candidates."""
    if not config.is_searched:
        return config
    return narrowed(config, {m: last.verified for m, last in last_rounds(config).items()})
