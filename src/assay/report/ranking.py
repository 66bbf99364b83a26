"""Which rows may be ranked against each other, and which wins. The page and the terminal say so."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from assay.config import Config
from assay.config.settings import DEFAULT
from assay.report.grid import subjects
from assay.report.rows import Failures, Row, load

GridPoint = tuple[int, int]  # batch, sequence


@dataclass(eq=False)
class Contender:
    """A variant with one choice of settings, and the points at which it was timed."""

    name: str
    kl_limit: float | None
    parity_hardware: str | None
    rows: dict[GridPoint, Row] = field(default_factory=dict)

    @property
    def facts(self) -> Row:
        """A row, for what is the same at every point: status, size and quality."""
        return next(iter(self.rows.values()))

    @property
    def is_eligible(self) -> bool:
        return self.facts["status"] == "ok"


@dataclass
class Contest:
    model: str
    device: str
    hardware: str | None  # None when nothing was timed
    contenders: list[Contender]
    is_split: bool  # this model and device has rows from other hardware too

    @cached_property
    def points(self) -> list[GridPoint]:
        return sorted({point for contender in self.contenders for point in contender.rows})

    @cached_property
    def eligible(self) -> list[Contender]:
        return [contender for contender in self.contenders if contender.is_eligible]

    @cached_property
    def point(self) -> GridPoint:
        """Where the answer is decided: the smallest of the points that most contenders ran."""
        ran = Counter(p for contender in self.eligible or self.contenders for p in contender.rows)
        return min(ran, key=lambda point: (-ran[point], point))

    def eligible_at(self, point: GridPoint) -> list[Contender]:
        return [contender for contender in self.eligible if point in contender.rows]


def contests(config: Config, rows: list[Row], failures: Failures) -> list[Contest]:
    timed: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        if "decode_tokens_per_s" in row:
            timed[row["model"], row["variant"], row["device"], row["settings"]].append(row)
    ways = Counter((s.model, s.variant, s.device) for s in subjects(config))
    fields: dict[tuple[str, str], dict[str, list[Contender]]] = {}
    for subject in subjects(config):
        by_hardware = fields.setdefault((subject.model, subject.device), {})
        key = subject.model, subject.variant, subject.device
        name = name_of(subject.variant, subject.settings.id if ways[key] > 1 else DEFAULT)
        limits = config.limits_of(config.variants[subject.variant], subject.settings, subject.model)
        parity = load(subject.parity, failures)
        checked_on = None if isinstance(parity, str) else parity["hardware"]
        own: dict[str, Contender] = {}
        for row in timed[*key, subject.settings.id]:
            contender = own.setdefault(row["hardware"], Contender(name, limits.kl_mean, checked_on))
            contender.rows[row["batch"], row["sequence"]] = row
        for hardware, contender in own.items():
            by_hardware.setdefault(hardware, []).append(contender)
    found = []
    for (model, device), by_hardware in fields.items():
        found += [
            Contest(model, device, hardware, contenders, is_split=len(by_hardware) > 1)
            for hardware, contenders in by_hardware.items()
        ] or [Contest(model, device, None, [], is_split=False)]
    return found


def name_of(variant: str, settings: str) -> str:
    return variant if settings == DEFAULT else f"{variant} ({settings})"


MARGIN = 0.05  # drift between points, which the spread within a point does not show
KL_FLOOR = 1e-8  # below it, a KL is the rounding of fp32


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


def decode(row: Row) -> Figure:
    rate: float = row["decode_tokens_per_s"]
    slow = row.get("decode_p90_tokens_per_s", rate)
    return Figure(rate, slow, slow + row.get("decode_spread", 0) * rate)


def first_token(row: Row) -> Figure:
    ms: float = row["first_token_ms"]
    slow = row.get("first_token_p90_ms", ms)
    return Figure(ms, slow - row.get("first_token_spread", 0) * ms, slow)


def size(row: Row) -> Figure:
    return exact(row["size_mb"])


def kl(row: Row) -> Figure:
    return exact(max(row["kl_mean"], KL_FLOOR))


LITTLE_KL = 0.02  # the default limit of int8


@dataclass(frozen=True)
class Win:
    winner: Contender
    tied: list[Contender]


@dataclass(frozen=True)
class Verdict:
    fastest: Win
    smallest: Win
    faithful: Win | None  # the fastest that loses very little, where `fastest` loses more
    # The points that `fastest` neither wins nor ties, and who wins them.
    decode_upsets: dict[GridPoint, Win]
    first_token_upsets: dict[GridPoint, Win]


def judge(contest: Contest) -> Verdict | None:
    """None when no contender is within its limits."""
    if not contest.eligible:
        return None
    point = contest.point
    field = contest.eligible_at(point)
    fastest = _fastest(field, point)
    close = [contender for contender in field if contender.facts["kl_mean"] <= LITTLE_KL]
    return Verdict(
        fastest,
        _smallest(contest.eligible, point),
        _fastest(close, point) if close and fastest.winner not in close else None,
        _upsets(contest, fastest.winner, _fastest),
        _upsets(contest, fastest.winner, _first_to_answer),
    )


def frontier(contest: Contest, point: GridPoint) -> list[Win]:
    """The fastest, then the fastest of those with a clearly lower KL, and so on.

    A step's `tied` are level with it in both speed and KL.
    """
    steps = []
    field = contest.eligible_at(point)
    while field:
        win = _fastest(field, point)
        loss = kl(win.winner.facts)
        steps.append(Win(win.winner, [c for c in win.tied if kl(c.facts).ties(loss)]))
        field = [c for c in field if kl(c.facts).value < loss.value and not kl(c.facts).ties(loss)]
    return steps


def baseline(contest: Contest, contender: Contender) -> Contender | None:
    """The PyTorch row to hold `contender` against, with the same threads if there is one."""
    found = [c for c in contest.eligible_at(contest.point) if c.facts["runtime"] == "pytorch"]
    threads = contender.facts["threads"]
    return min(found, key=lambda c: c.facts["threads"] != threads, default=None)


def _fastest(field: list[Contender], point: GridPoint) -> Win:
    figures = {contender: decode(contender.rows[point]) for contender in field}
    return _win(sorted(field, key=lambda c: -figures[c].value), figures)


def _first_to_answer(field: list[Contender], point: GridPoint) -> Win:
    figures = {contender: first_token(contender.rows[point]) for contender in field}
    return _win(sorted(field, key=lambda c: figures[c].value), figures)


def _smallest(field: list[Contender], point: GridPoint) -> Win:
    def rate(row: Row | None) -> float:
        return decode(row).value if row else 0.0

    figures = {contender: size(contender.facts) for contender in field}
    win = _win(sorted(field, key=lambda c: (figures[c].value, -rate(c.rows.get(point)))), figures)
    # Settings do not change a variant's files, so a variant is named once.
    others: dict[str, Contender] = {}
    for contender in win.tied:
        others.setdefault(contender.facts["variant"], contender)
    others.pop(win.winner.facts["variant"], None)
    return Win(win.winner, list(others.values()))


def _win(ranked: list[Contender], figures: Mapping[Contender, Figure]) -> Win:
    """Of those near the first, the one that loses least is put forward. A wide spread only ties."""
    best = figures[ranked[0]]
    near = [ranked[0], *(contender for contender in ranked if figures[contender].is_near(best))]
    least = min((kl(contender.facts) for contender in near), key=lambda loss: loss.value)
    winner = next(contender for contender in near if kl(contender.facts).ties(least))
    return Win(winner, [c for c in ranked if c is not winner and figures[c].ties(figures[winner])])


def _upsets(
    contest: Contest, favourite: Contender, race: Callable[[list[Contender], GridPoint], Win]
) -> dict[GridPoint, Win]:
    wins = {p: race(field, p) for p in contest.points if (field := contest.eligible_at(p))}
    return {p: win for p, win in wins.items() if favourite not in (win.winner, *win.tied)}
