"""Which of the grid's rows may be ranked against each other, their frontier, and its upsets."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from assay.config import Config
from assay.config.settings import DEFAULT
from assay.measure.noise import DRIFT, MARGIN
from assay.records import ParityFigures, ParityRecord, TimingFigures
from assay.report import KL_FLOOR, GridPoint, at, count, name_of, number, series
from assay.report.decision import Decision
from assay.report.grid import subjects
from assay.report.rows import ResultRow
from assay.report.stored import Failures, Missing, load

_MOST_UPSETS = 2


@dataclass(frozen=True)
class Figure:
    """A value, with the 10th and 90th percentile of its runs."""

    value: float
    low: float
    high: float

    def ties(self, other: "Figure") -> bool:
        overlap = self.low <= other.high and other.low <= self.high
        return overlap or self.is_near(other)

    def is_near(self, other: "Figure") -> bool:
        return abs(self.value - other.value) < MARGIN * min(self.value, other.value)


def exact(value: float) -> Figure:
    return Figure(value, value, value)


def decode(speed: TimingFigures) -> Figure:
    rate, slow = speed.decode_tokens_per_s, speed.decode_p90_tokens_per_s
    return Figure(rate, slow, slow + speed.decode_spread * rate)


def first_token(speed: TimingFigures) -> Figure:
    ms, slow = speed.first_token_ms, speed.first_token_p90_ms
    return Figure(ms, slow - speed.first_token_spread * ms, slow)


@dataclass(eq=False)
class Contender:
    """A variant with one choice of settings, and the points at which it was timed."""

    name: str
    facts: ResultRow  # for what is the same at every point: status, size and quality
    parity_hardware: str | None
    speeds: dict[GridPoint, TimingFigures] = field(default_factory=dict)
    disturbed: set[GridPoint] = field(default_factory=set)

    def is_of(self, row: ResultRow) -> bool:
        names = ("model", "variant", "device", "settings")
        return all(getattr(self.facts, name) == getattr(row, name) for name in names)

    @property
    def is_eligible(self) -> bool:
        """If so, it has a size and a quality."""
        return self.facts.status == "ok"

    @property
    def quality(self) -> ParityFigures:
        assert self.facts.quality is not None
        return self.facts.quality

    @property
    def kl(self) -> Figure:
        return exact(max(self.quality.kl_mean, KL_FLOOR))


@dataclass(frozen=True)
class Win:
    winner: Contender
    tied: list[Contender]


@dataclass
class Contest:
    model: str
    device: str
    hardware: str | None  # None when nothing was timed
    contenders: list[Contender]
    is_split: bool  # this model and device has rows from other hardware too
    speculating: list[ResultRow]  # timed rows, which are not ranked

    @cached_property
    def points(self) -> list[GridPoint]:
        return sorted({point for contender in self.contenders for point in contender.speeds})

    @cached_property
    def eligible(self) -> list[Contender]:
        return [contender for contender in self.contenders if contender.is_eligible]

    @cached_property
    def point(self) -> GridPoint:
        """Where the charts start: the smallest of the points that most contenders ran."""
        ran = Counter(p for contender in self.eligible or self.contenders for p in contender.speeds)
        return min(ran, key=lambda point: (-ran[point], point))

    def eligible_at(self, point: GridPoint) -> list[Contender]:
        return [contender for contender in self.eligible if point in contender.speeds]


def contests(config: Config, rows: list[ResultRow], failures: Failures) -> list[Contest]:
    timed: dict[tuple[str, ...], list[tuple[ResultRow, TimingFigures]]] = defaultdict(list)
    apart: dict[tuple[str, str], list[ResultRow]] = defaultdict(list)
    for row in rows:
        if row.speed and row.speculates:
            apart[row.model, row.device].append(row)
        elif row.speed:
            timed[row.model, row.variant, row.device, row.settings].append((row, row.speed))
    ways = Counter((s.model, s.variant, s.device) for s in subjects(config))
    fields: dict[tuple[str, str], dict[str | None, list[Contender]]] = {}
    for subject in subjects(config):
        by_hardware = fields.setdefault((subject.model, subject.device), {})
        key = subject.model, subject.variant, subject.device
        name = name_of(subject.variant, subject.settings.id if ways[key] > 1 else DEFAULT)
        parity = load(ParityRecord, subject.parity, failures)
        checked_on = None if isinstance(parity, Missing) else parity.hardware
        own: dict[str | None, Contender] = {}
        for row, speed in timed[*key, subject.settings.id]:
            first = Contender(name, row, checked_on)
            contender = own.setdefault(row.hardware, first)
            contender.speeds[row.point] = speed
            contender.disturbed |= {row.point} if row.timing == "disturbed" else set()
        for hardware, contender in own.items():
            by_hardware.setdefault(hardware, []).append(contender)
    found = []
    for (model, device), by_hardware in fields.items():
        found += [
            Contest(model, device, hardware, contenders, len(by_hardware) > 1, apart[model, device])
            for hardware, contenders in by_hardware.items()
        ] or [Contest(model, device, None, [], False, apart[model, device])]
    return found


def frontier(contest: Contest, point: GridPoint) -> list[Win]:
    """The fastest, then the fastest of those with a clearly lower KL, and so on.

    A step's `tied` are level with it in both speed and KL.
    """
    steps = []
    field = contest.eligible_at(point)
    while field:
        win = _fastest(field, point)
        loss = win.winner.kl
        steps.append(Win(win.winner, [c for c in win.tied if c.kl.ties(loss)]))
        field = [c for c in field if c.kl.value < loss.value and not c.kl.ties(loss)]
    return steps


def _fastest(field: list[Contender], point: GridPoint) -> Win:
    figures = {contender: decode(contender.speeds[point]) for contender in field}
    return _win(sorted(field, key=lambda c: -figures[c].value), figures)


def _win(ranked: list[Contender], figures: Mapping[Contender, Figure]) -> Win:
    """Of those near the first, the one that loses least is put forward. A wide spread only ties."""
    best = figures[ranked[0]]
    near = [ranked[0], *(contender for contender in ranked if figures[contender].is_near(best))]
    least = min((contender.kl for contender in near), key=lambda loss: loss.value)
    winner = next(contender for contender in near if contender.kl.ties(least))
    return Win(winner, [c for c in ranked if c is not winner and figures[c].ties(figures[winner])])


@dataclass(frozen=True)
class Advice:
    """What the grid's timings add to the decision."""

    contest: Contest
    conditions: str
    notes: list[str]


def advise(contest: Contest, decision: Decision) -> Advice:
    apart = speculation_notes(contest)
    if not contest.contenders:
        none = f"No variant was timed{' without speculate' * bool(apart)}."
        return Advice(contest, "", [none, *apart])
    threads = sorted({contender.facts.threads or 0 for contender in contest.contenders})
    used = count(threads[0], "thread")
    if len(threads) > 1:
        used = f"{threads[0]} to {threads[-1]} threads"
    chosen = decision.models.get(contest.model, decision).winner
    winner = next((c for c in contest.eligible if chosen and c.is_of(chosen.row)), None)
    return Advice(contest, f"{at(contest.point)}, {used}", _notes(contest, winner) + apart)


def _notes(contest: Contest, winner: Contender | None) -> list[str]:
    notes = _upset_notes(contest, winner, "Decoding", decode, max)
    notes += _upset_notes(contest, winner, "The first token", first_token, min)
    away = [c.name for c in contest.eligible if c.parity_hardware != contest.hardware]
    notes += [f"Quality was checked on other hardware for: {series(away)}."] if away else []
    if any(contender.facts.runs == 1 for contender in contest.eligible):
        notes.append("One timed run shows no noise. Leave benchmark.runs out to see it.")
    return notes


def speculation_notes(contest: Contest) -> list[str]:
    """Each row's rate at the first point that it ran."""
    rates: dict[str, str] = {}
    for row in contest.speculating:
        if row.speed and contest.hardware in (row.hardware, None):
            rate = f"{number(row.speed.decode_tokens_per_s)} tokens/s at {at(row.point)}"
            rates.setdefault(name_of(row.variant, row.settings), rate)
    each = "; ".join(f"{name}: {rate}" for name, rate in rates.items())
    return [f"Not ranked, since speculate's speed depends on the text. {each}."] if rates else []


def _upset_notes(
    contest: Contest,
    winner: Contender | None,
    what: str,
    measure: Callable[[TimingFigures], Figure],
    best_of: Callable[[Iterable[float]], float],
) -> list[str]:
    """Who leads at the points where the winner is behind by more than the machine drifts."""
    leaders: dict[GridPoint, list[Contender]] = {}
    for point in contest.points:
        figures = {c: measure(c.speeds[point]) for c in contest.eligible_at(point)}
        if winner not in figures or winner is None or point in winner.disturbed:
            continue
        own, best = figures[winner], best_of(one.value for one in figures.values())
        top = next(one for one in figures.values() if one.value == best)
        if not own.ties(top) and max(best, own.value) > (1 + DRIFT) * min(best, own.value):
            ranked = sorted(figures, key=lambda c: abs(figures[c].value - best))
            leaders[point] = [c for c in ranked if figures[c].ties(top)]
    clauses: list[str] = []
    while leaders and len(clauses) < _MOST_UPSETS:
        wins = Counter(contender for own in leaders.values() for contender in own)
        firsts = Counter(own[0] for own in leaders.values())
        first = max(wins, key=lambda c: (wins[c], firsts[c]))
        points = [point for point, own in leaders.items() if first in own]
        leaders = {point: own for point, own in leaders.items() if first not in own}
        clauses.append(f"with {first.name} {_where(contest, points)}")
    clauses += [f"with others at {count(len(leaders), 'more point')}"] if leaders else []
    return [f"{what} is fastest {'; '.join(clauses)}."] if clauses else []


def _where(contest: Contest, points: list[GridPoint]) -> str:
    if len(points) == len(contest.points) > 1:
        return "at every point"
    if len(points) > 2:
        return f"at {at(points[0])} and {len(points) - 1} more points"
    return " and ".join(f"at {at(point)}" for point in points)
