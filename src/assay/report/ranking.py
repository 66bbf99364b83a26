"""Which rows may be ranked against each other, which wins, and that verdict in plain words."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from assay.config import Config
from assay.config.settings import DEFAULT
from assay.records import ParityFigures, ParityRecord, TimingFigures
from assay.report import KL_FLOOR, GridPoint, at, count, divergence, limit, name_of, percent, series
from assay.report.grid import subjects
from assay.report.rows import Failures, Missing, ResultRow, load
from assay.runtimes import runtime_named

MARGIN = 0.05  # drift between points, which the spread within a point does not show
LITTLE_KL = 0.02  # the default limit of int8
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
    kl_limit: float | None
    parity_hardware: str | None
    speeds: dict[GridPoint, TimingFigures] = field(default_factory=dict)

    @property
    def is_eligible(self) -> bool:
        """If so, it has a size and a quality."""
        return self.facts.status == "ok"

    @property
    def quality(self) -> ParityFigures:
        assert self.facts.quality is not None
        return self.facts.quality

    @property
    def size(self) -> Figure:
        assert self.facts.size_mb is not None
        return exact(self.facts.size_mb)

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
        """Where the answer is decided: the smallest of the points that most contenders ran."""
        ran = Counter(p for contender in self.eligible or self.contenders for p in contender.speeds)
        return min(ran, key=lambda point: (-ran[point], point))

    @cached_property
    def fastest(self) -> Win:
        return _fastest(self.eligible_at(self.point), self.point)

    @cached_property
    def smallest(self) -> Win:
        return _smallest(self.eligible, self.point)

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
        limits = config.limits_of(config.variants[subject.variant], subject.settings, subject.model)
        parity = load(ParityRecord, subject.parity, failures)
        checked_on = None if isinstance(parity, Missing) else parity.hardware
        own: dict[str | None, Contender] = {}
        for row, speed in timed[*key, subject.settings.id]:
            first = Contender(name, row, limits.kl_mean, checked_on)
            own.setdefault(row.hardware, first).speeds[row.point] = speed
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


def baseline(contest: Contest, contender: Contender) -> Contender | None:
    """The one to hold `contender` against, with the same threads if there is one."""
    field = contest.eligible_at(contest.point)
    found = [c for c in field if runtime_named(c.facts.runtime).is_baseline]
    threads = contender.facts.threads
    return min(found, key=lambda c: c.facts.threads != threads, default=None)


def _fastest(field: list[Contender], point: GridPoint) -> Win:
    figures = {contender: decode(contender.speeds[point]) for contender in field}
    return _win(sorted(field, key=lambda c: -figures[c].value), figures)


def _first_to_answer(field: list[Contender], point: GridPoint) -> Win:
    figures = {contender: first_token(contender.speeds[point]) for contender in field}
    return _win(sorted(field, key=lambda c: figures[c].value), figures)


def _smallest(field: list[Contender], point: GridPoint) -> Win:
    def rate(contender: Contender) -> float:
        return decode(contender.speeds[point]).value if point in contender.speeds else 0.0

    figures = {contender: contender.size for contender in field}
    win = _win(sorted(field, key=lambda c: (figures[c].value, -rate(c))), figures)
    # Settings do not change a variant's files, so a variant is named once.
    others: dict[str, Contender] = {}
    for contender in win.tied:
        others.setdefault(contender.facts.variant, contender)
    others.pop(win.winner.facts.variant, None)
    return Win(win.winner, list(others.values()))


def _win(ranked: list[Contender], figures: Mapping[Contender, Figure]) -> Win:
    """Of those near the first, the one that loses least is put forward. A wide spread only ties."""
    best = figures[ranked[0]]
    near = [ranked[0], *(contender for contender in ranked if figures[contender].is_near(best))]
    least = min((contender.kl for contender in near), key=lambda loss: loss.value)
    winner = next(contender for contender in near if contender.kl.ties(least))
    return Win(winner, [c for c in ranked if c is not winner and figures[c].ties(figures[winner])])


@dataclass(frozen=True)
class Pick:
    role: str  # fastest, smallest, both or faithful
    title: str
    winner: Contender
    speed: TimingFigures | None  # if it was timed at the contest's point
    ties: list[str]
    loss: str
    comparisons: dict[str, str]  # by the rival's name


@dataclass(frozen=True)
class Advice:
    """A contest's verdict, as the page and the terminal give it."""

    contest: Contest
    conditions: str
    picks: list[Pick]
    notes: list[str]


def advise(contest: Contest) -> Advice:
    apart = speculation_notes(contest)
    if not contest.contenders:
        none = f"No variant was timed{' without speculate' * bool(apart)}, so there is no answer."
        return Advice(contest, "", [], [none, *apart])
    threads = sorted({contender.facts.threads or 0 for contender in contest.contenders})
    used = count(threads[0], "thread")
    if len(threads) > 1:
        used = f"{threads[0]} to {threads[-1]} threads"
    conditions = f"{at(contest.point)}, {used}"
    if not contest.eligible:
        none = "No variant passed its quality check, so there is no answer."
        return Advice(contest, conditions, [], [none])
    return Advice(contest, conditions, _picks(contest), _notes(contest) + apart)


def _picks(contest: Contest) -> list[Pick]:
    fastest, smallest = contest.fastest.winner, contest.smallest.winner
    in_speed, in_size = _tie("speed", contest.fastest), _tie("size", contest.smallest)
    if fastest is smallest:
        picks = [_pick(contest, "both", "Fastest and smallest", fastest, in_speed + in_size)]
    else:
        picks = [
            _pick(contest, "fastest", "Fastest", fastest, in_speed, smallest),
            _pick(contest, "smallest", "Smallest", smallest, in_size, fastest),
        ]
    close = [c for c in contest.eligible_at(contest.point) if c.quality.kl_mean <= LITTLE_KL]
    if close and fastest not in close:
        win = _fastest(close, contest.point)
        title = f"Fastest with KL up to {LITTLE_KL}"
        picks.append(_pick(contest, "faithful", title, win.winner, _tie("speed", win), fastest))
    return picks


def _pick(
    contest: Contest,
    role: str,
    title: str,
    winner: Contender,
    tied: list[str],
    rival: Contender | None = None,
) -> Pick:
    comparisons = {
        other.name: _compared(winner, other, contest.point)
        for other in (rival, baseline(contest, winner))
        if other and other is not winner
    }
    speed = winner.speeds.get(contest.point)
    return Pick(role, title, winner, speed, tied, _loss(winner), comparisons)


def _tie(measure: str, win: Win) -> list[str]:
    if not win.tied:
        return []
    loss = win.winner.kl
    others = (contender.kl for contender in win.tied)
    is_best = all(other.value > loss.value and not other.ties(loss) for other in others)
    names = series(contender.name for contender in win.tied)
    return [f"A tie in {measure} with {names}{'; this one loses less' if is_best else ''}."]


def _loss(contender: Contender) -> str:
    allowed = "no limit" if contender.kl_limit is None else f"limit {limit(contender.kl_limit)}"
    loss = f"KL {divergence(contender.quality.kl_mean)}, {allowed}"
    if (agreement := contender.quality.top1_agreement) == 1:
        return f"Its top token is the fp32 model's at every position checked ({loss})."
    share = percent(1 - agreement)
    return f"Its top token differs from the fp32 model's at {share} of positions ({loss})."


def _compared(one: Contender, other: Contender, point: GridPoint) -> str:
    measures = {"size": (one.size, other.size)}
    if (ours := one.speeds.get(point)) and (theirs := other.speeds.get(point)):
        measures = {"speed": (decode(ours), decode(theirs))} | measures
        if ours.peak_memory_mb and theirs.peak_memory_mb:
            measures["memory"] = exact(ours.peak_memory_mb), exact(theirs.peak_memory_mb)
        if ours.gpu_memory_mb and theirs.gpu_memory_mb:
            measures["GPU memory"] = exact(ours.gpu_memory_mb), exact(theirs.gpu_memory_mb)
    if other.kl.value > KL_FLOOR:  # a ratio to rounding noise means nothing
        measures["KL"] = one.kl, other.kl
    level = [noun for noun, (own, rival) in measures.items() if own.ties(rival)]
    parts = [
        _ratio(noun, own.value / rival.value)
        for noun, (own, rival) in measures.items()
        if noun not in level
    ]
    return ", ".join(parts + ([f"a tie in {series(level, most=5)}"] if level else []))


def _ratio(noun: str, ratio: float) -> str:
    if ratio >= 1.5:
        return f"{ratio:,.{1 if ratio < 10 else 0}f}\u00d7 the {noun}"
    if ratio < 0.1:
        return f"1/{1 / ratio:,.0f} of the {noun}"
    less, more = {
        "speed": ("slower", "faster"),
        "size": ("smaller", "larger"),
        "KL": ("lower KL", "higher KL"),
    }.get(noun, (f"less {noun}", f"more {noun}"))
    return f"{abs(ratio - 1):.0%} {less if ratio < 1 else more}"


def _notes(contest: Contest) -> list[str]:
    point = contest.point
    notes = _upset_notes(contest, "Decoding", _fastest)
    notes += _upset_notes(contest, "The first token", _first_to_answer)
    best = decode(contest.fastest.winner.speeds[point])
    barred = [
        contender.name
        for contender in contest.contenders
        if not contender.is_eligible and point in contender.speeds
        if (rate := decode(contender.speeds[point])).value > best.value and not rate.ties(best)
    ]
    absent = [c.name for c in contest.eligible if point not in c.speeds]
    away = [c.name for c in contest.eligible if c.parity_hardware != contest.hardware]
    for opening, names in (
        ("Faster, but without a passed quality check", barred),
        (f"Not timed here at {at(point)}", absent),
        ("Quality was checked on other hardware for", away),
    ):
        notes += [f"{opening}: {series(names)}."] if names else []
    if contest.fastest.winner.facts.runs == 1:
        notes.append("One timed run shows no noise. Raise benchmark.runs to see it.")
    return notes


def speculation_notes(contest: Contest) -> list[str]:
    """Each row's rate at the first point that it ran."""
    rates: dict[str, str] = {}
    for row in contest.speculating:
        if row.speed and contest.hardware in (row.hardware, None):
            rate = f"{row.speed.decode_tokens_per_s:,.1f} tokens/s at {at(row.point)}"
            rates.setdefault(name_of(row.variant, row.settings), rate)
    each = "; ".join(f"{name}: {rate}" for name, rate in rates.items())
    return [f"Not ranked, since speculate's speed depends on the text. {each}."] if rates else []


def _upset_notes(
    contest: Contest, what: str, race: Callable[[list[Contender], GridPoint], Win]
) -> list[str]:
    """Who wins the points that the contest's fastest neither wins nor ties."""
    wins = {p: race(field, p) for p in contest.points if (field := contest.eligible_at(p))}
    points_of: dict[str, list[GridPoint]] = defaultdict(list)
    for point, win in wins.items():
        if contest.fastest.winner not in (leaders := (win.winner, *win.tied)):
            names = series((contender.name for contender in leaders), most=2)
            points_of[names + (" (a tie)" if win.tied else "")].append(point)
    clauses = [f"with {names} {_where(contest, points)}" for names, points in points_of.items()]
    if rest := sum(map(len, list(points_of.values())[_MOST_UPSETS:])):
        clauses[_MOST_UPSETS:] = [f"with others at {count(rest, 'more point')}"]
    return [f"{what} is fastest {'; '.join(clauses)}."] if clauses else []


def _where(contest: Contest, points: list[GridPoint]) -> str:
    if len(points) == len(contest.points) > 1:
        return "at every point"
    if len(points) > 2:
        return f"at {at(points[0])} and {len(points) - 1} more points"
    return " and ".join(f"at {at(point)}" for point in points)
