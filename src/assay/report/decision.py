"""The answer: which variant meets the goal best, by how much, and what is still in doubt."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from assay import layout
from assay.config import Config, Goal
from assay.config.goal import Column
from assay.measure.noise import Lead
from assay.records import Entry, RaceRecord, write_text
from assay.report import KL_FLOOR, at, count, divergence, percent, series
from assay.report.grid import racing_devices
from assay.report.standings import Standing, is_ahead, lead, leader, shortfall, standings, tie_ratio
from assay.report.stored import Failures, Missing, load
from assay.runtimes import runtime_named

_COMPARED = {
    "decode_tokens_per_s": "decode rate",
    "first_token_ms": "time to the first token",
    "folder_mb": "size",
    "peak_memory_mb": "memory",
    "gpu_memory_mb": "GPU memory",
}


@dataclass
class Decision:
    goal: Goal
    best: str  # the column's name
    standings: list[Standing]  # the winner, the others that qualify, then the rest by nearness
    winner: Standing | None = None
    tied: list[Standing] = field(default_factory=list)  # the winner is not shown to be ahead
    runner_up: Standing | None = None
    lead: Lead | None = None  # over the runner-up
    nearest: Standing | None = None  # if there is no winner
    obstacle: str = ""  # why nothing could be decided
    models: dict[str, "Decision"] = field(default_factory=dict)  # each one's own, if several

    @property
    def aim(self) -> str:
        """`the best first_token_ms at batch 1, sequence 400 and 3 new tokens, with ...`"""
        first = self.standings[0]
        where = f"{at(first.row.point)} and {count(first.row.new_tokens, 'new token')}"
        needs = series((margin.requirement for margin in first.margins), most=20)
        return f"the best {self.best} at {where}" + (f", with {needs}" if needs else "")

    @property
    def headline(self) -> str:
        if self.obstacle:
            return f"No winner is named. {self.obstacle}"
        if self.winner is None:
            nearest = f" The nearest is {self.nearest.name}." if self.nearest else ""
            return f"No variant meets the goal.{nearest}"
        if self.tied:
            names = series(one.name for one in (self.winner, *self.tied))
            return f"A tie between {names}. Take {self.winner.name}."
        return f"The winner is {self.winner.name}."

    @property
    def margin_of_victory(self) -> str:
        if self.winner is None:
            return ""
        if self.runner_up is None:
            return "No other variant that was checked meets the requirements."
        if (found := self.lead) is None:
            return f"The next best is {self.runner_up.name}."
        rounds = count(len(self.winner.turns.keys() & self.runner_up.turns.keys()), "round")
        return (
            f"In {self.best} it is {found.ratio:.2f} times as good as {self.runner_up.name} "
            f"(99% interval {found.low:.2f} to {found.high:.2f}, {rounds})."
        )

    @property
    def loss(self) -> str:
        """What the winner gives up."""
        if not (self.winner and (quality := self.winner.row.quality)):
            return ""
        kl = f"KL {divergence(quality.kl_mean)}"
        if quality.top1_agreement == 1:
            return f"Its top token is the fp32 model's at every position checked ({kl})."
        share = percent(1 - quality.top1_agreement)
        return f"Its top token differs from the fp32 model's at {share} of positions ({kl})."

    @property
    def comparison(self) -> str:
        """With the baseline that ran in the same way."""
        if (winner := self.winner) is None:
            return ""
        way = winner.row.model, winner.row.device, winner.row.threads
        for other in self.standings:
            row = other.row
            is_baseline = runtime_named(row.runtime).is_baseline and other is not winner
            if is_baseline and other.turns and (row.model, row.device, row.threads) == way:
                pairs = ((noun, winner.value(n), other.value(n)) for n, noun in _COMPARED.items())
                ratios = [f"{a / b:.2f}\u00d7 the {noun}" for noun, a, b in pairs if a and b]
                return f"Against {other.name}: {series(ratios, most=9)}."
        return ""

    @property
    def notes(self) -> list[str]:
        """What a reader must know before acting on it."""
        shown, notes = self.winner or self.nearest, []
        if shown:
            notes += [f"{m.name}: {m.doubt}" for m in shown.margins if m.doubt]
            if shown.row.status != "ok":
                notes.append(f"{shown.name}: {shown.row.reason}")
            if shown.row.timing == "disturbed":
                notes.append(
                    "Other programs used the CPUs during the race. On a quiet machine, run again "
                    "with --forcerun race."
                )
        if self.winner and (chosen := self.winner.unset_settings):
            notes.append(
                f"It was measured with {series(chosen)}. Set that where you deploy it, since "
                "`assay generate` takes the runtime's defaults."
            )
        undecided = [
            one.name
            for one in self.standings
            if one is not shown and one.is_eligible and one.lacks
            if all(margin.doubt for margin in one.lacks)
        ]
        failed = [one.name for one in self.standings if one.row.status == "error"]
        for opening, names in (
            ("Ruled out by a margin that is in doubt", undecided),
            ("Failed, and so took no part", failed),
        ):
            notes += [f"{opening}: {series(names)}."] if names else []
        return notes


def decide(config: Config, failures: Failures) -> Decision:
    entries: dict[str, Entry] = {}
    obstacle = ""
    for device in racing_devices(config):
        race = load(RaceRecord, Path(layout.RACE.format(device=device)), failures)
        if isinstance(race, Missing):
            obstacle = f"The race on {device} did not run: {race.reason}"
        else:
            entries |= race.entries
    return decide_by(config, failures, entries, obstacle)


def decide_by(
    config: Config, failures: Failures, entries: Mapping[str, Entry], obstacle: str = ""
) -> Decision:
    everyone = standings(config, failures, entries)
    decision = _among(config, everyone, obstacle)
    by_model = {name: [one for one in everyone if one.row.model == name] for name in config.models}
    if sum(map(bool, by_model.values())) > 1:
        decision.models = {n: _among(config, own, obstacle) for n, own in by_model.items() if own}
    return decision


def _among(config: Config, everyone: list[Standing], obstacle: str) -> Decision:
    name, column = config.column(config.aim.best)
    if obstacle:
        return Decision(config.aim, name, everyone, obstacle=obstacle)
    first = leader(everyone, name, column)
    able = [one for one in everyone if one.qualifies and one.value(name) is not None]
    rest = sorted(
        (one for one in everyone if one not in able),
        key=lambda one: (not one.is_eligible, one.row.quality is None, shortfall(one.lacks)),
    )
    if first is None:
        if any(one.qualifies for one in rest):
            return Decision(config.aim, name, rest, obstacle=f"No variant has a figure for {name}.")
        return Decision(config.aim, name, rest, nearest=rest[0] if rest[0].row.quality else None)
    behind = {one: lead(first, one, name, column).ratio for one in able}
    able.sort(key=behind.__getitem__)
    winner = min((one for one in able if behind[one] <= tie_ratio(column)), key=_loss)
    able.remove(winner)
    decision = Decision(config.aim, name, [winner, *able, *rest], winner)
    decision.tied = [one for one in able if not is_ahead(winner, one, name, column)]
    if able:
        decision.runner_up = able[0]
        decision.lead = _timed_lead(winner, able[0], name, column)
    return decision


def _timed_lead(one: Standing, other: Standing, name: str, column: Column) -> Lead | None:
    return lead(one, other, name, column) if column.source == "timing" else None


def _loss(one: Standing) -> float:
    """Of those that are as good as the best, the one that loses least is put forward."""
    return max(one.value("kl_mean") or 0, KL_FLOOR)


def write_best(decision: Decision, output: Path) -> None:
    """Its keys are public; docs/goals.md defines each."""
    winner, timed = decision.winner, decision.lead
    over = decision.runner_up and _named(decision.runner_up)
    values = {
        **(
            _described(winner, decision) if winner else dict.fromkeys(_named(decision.standings[0]))
        ),
        "summary": decision.headline,
        "goal": decision.aim,
        "tied": list(map(_named, decision.tied)),
        "lead": timed and {"over": over, **timed._asdict()},
        "nearest": decision.nearest and _described(decision.nearest, decision),
        "notes": decision.notes,
    }
    write_text(output, json.dumps(values, indent=1, allow_nan=False) + "\n")


def _named(one: Standing) -> dict[str, Any]:
    row = one.row
    names = {"model": row.model, "variant": row.variant, "folder": str(one.folder)}
    return names | {"device": row.device, "settings": row.settings}


def _described(one: Standing, decision: Decision) -> dict[str, Any]:
    requirements = {
        margin.name: {
            "bound": margin.bound,
            "value": margin.value,
            "margin": margin.room if math.isfinite(margin.room) else None,
            "met": margin.is_met,
            "doubt": margin.doubt or None,
        }
        for margin in one.margins
    }
    best = {decision.best: one.value(decision.best)}
    return _named(one) | {"command": one.command, "best": best, "requirements": requirements}
