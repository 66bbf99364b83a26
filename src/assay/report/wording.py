"""A verdict, and its figures, in plain words."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from assay.report import ranking
from assay.report.ranking import (
    KL_FLOOR,
    LITTLE_KL,
    Contender,
    Contest,
    GridPoint,
    Verdict,
    Win,
    baseline,
    judge,
)
from assay.report.rows import Row


def number(value: float) -> str:
    """Three digits, or all of those before the point."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value else "0"


def divergence(value: float) -> str:
    if value < KL_FLOOR:
        return f"< {limit(KL_FLOOR)}"
    return number(value) if value >= 1e-3 else f"{value:.1e}".replace("e-0", "e-")


def limit(value: float) -> str:
    return f"{value:g}".replace("e-0", "e-")


def percent(fraction: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    return f"{min(max(fraction, 0.001), 0.999):.1%}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def at(point: GridPoint) -> str:
    return f"batch {point[0]}, sequence {point[1]}"


def series(items: Iterable[str], most: int = 3, comma: str = ", ") -> str:
    """`a, b and c`, or `a, b, c and 7 more`."""
    shown = list(items)
    if len(shown) > most + 1:
        shown[most:] = [f"{len(shown) - most:,} more"]
    return " and ".join(filter(None, (comma.join(shown[:-1]), *shown[-1:])))


_MOST_UPSETS = 2


@dataclass(frozen=True)
class Pick:
    role: str  # fastest, smallest, both or faithful
    title: str
    name: str
    row: Row  # with speed and memory only if it was timed at the contest's point
    ties: list[str]
    loss: str
    comparisons: dict[str, str]  # by the rival's name


@dataclass(frozen=True)
class Answer:
    contest: Contest
    conditions: str
    picks: list[Pick]
    notes: list[str]


def answer(contest: Contest) -> Answer:
    if not contest.contenders:
        return Answer(contest, "", [], ["No variant was timed, so there is no answer."])
    threads = sorted({contender.facts["threads"] for contender in contest.contenders})
    used = count(threads[0], "thread")
    if len(threads) > 1:
        used = f"{threads[0]} to {threads[-1]} threads"
    conditions = f"{at(contest.point)}, {used}"
    if (verdict := judge(contest)) is None:
        none = "No variant passed its quality check, so there is no answer."
        return Answer(contest, conditions, [], [none])
    return Answer(contest, conditions, _picks(contest, verdict), _notes(contest, verdict))


def _picks(contest: Contest, verdict: Verdict) -> list[Pick]:
    fastest, smallest = verdict.fastest.winner, verdict.smallest.winner
    in_speed, in_size = _tie("speed", verdict.fastest), _tie("size", verdict.smallest)
    if fastest is smallest:
        picks = [_pick(contest, "both", "Fastest and smallest", fastest, in_speed + in_size)]
    else:
        picks = [
            _pick(contest, "fastest", "Fastest", fastest, in_speed, smallest),
            _pick(contest, "smallest", "Smallest", smallest, in_size, fastest),
        ]
    if win := verdict.faithful:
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
    row = _row(winner, contest.point)
    comparisons = {
        other.name: _compared(row, _row(other, contest.point))
        for other in (rival, baseline(contest, winner))
        if other and other is not winner
    }
    return Pick(role, title, winner.name, row, tied, _loss(winner), comparisons)


def _row(contender: Contender, point: GridPoint) -> Row:
    timeless = ("runtime", "precision", "method", "size_mb", "kl_mean", "top1_agreement")
    facts = contender.facts
    return contender.rows.get(point) or {key: facts[key] for key in timeless if key in facts}


def _tie(measure: str, win: Win) -> list[str]:
    if not win.tied:
        return []
    loss = ranking.kl(win.winner.facts)
    others = (ranking.kl(contender.facts) for contender in win.tied)
    is_best = all(other.value > loss.value and not other.ties(loss) for other in others)
    names = series(contender.name for contender in win.tied)
    return [f"A tie in {measure} with {names}{'; this one loses less' if is_best else ''}."]


def _loss(contender: Contender) -> str:
    facts = contender.facts
    allowed = "no limit" if contender.kl_limit is None else f"limit {limit(contender.kl_limit)}"
    loss = f"KL {divergence(facts['kl_mean'])}, {allowed}"
    if (agreement := facts.get("top1_agreement")) is None:
        return f"{loss}."
    if agreement == 1:
        return f"Its top token is the fp32 model's at every position checked ({loss})."
    share = percent(1 - agreement)
    return f"Its top token differs from the fp32 model's at {share} of positions ({loss})."


def _compared(row: Row, other: Row) -> str:
    measures = {"size": (ranking.size(row), ranking.size(other))}
    if "decode_tokens_per_s" in row and "decode_tokens_per_s" in other:
        measures = {"speed": (ranking.decode(row), ranking.decode(other))} | measures
    for key, noun in (("peak_memory_mb", "memory"), ("gpu_memory_mb", "GPU memory")):
        if row.get(key) and other.get(key):
            measures[noun] = ranking.exact(row[key]), ranking.exact(other[key])
    if other["kl_mean"] > ranking.KL_FLOOR:  # a ratio to rounding noise means nothing
        measures["KL"] = ranking.kl(row), ranking.kl(other)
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


def _notes(contest: Contest, verdict: Verdict) -> list[str]:
    point = contest.point
    notes = _upsets(contest, "Decoding", verdict.decode_upsets)
    notes += _upsets(contest, "The first token", verdict.first_token_upsets)
    best = ranking.decode(verdict.fastest.winner.rows[point])
    barred = [
        contender.name
        for contender in contest.contenders
        if not contender.is_eligible and point in contender.rows
        if (rate := ranking.decode(contender.rows[point])).value > best.value
        and not rate.ties(best)
    ]
    absent = [c.name for c in contest.eligible if point not in c.rows]
    away = [c.name for c in contest.eligible if c.parity_hardware != contest.hardware]
    for opening, names in (
        ("Faster, but without a passed quality check", barred),
        (f"Not timed here at {at(point)}", absent),
        ("Quality was checked on other hardware for", away),
    ):
        notes += [f"{opening}: {series(names)}."] if names else []
    if verdict.fastest.winner.rows[point]["runs"] == 1:
        notes.append("One timed run shows no noise. Raise benchmark.runs to see it.")
    return notes


def _upsets(contest: Contest, what: str, wins: dict[GridPoint, Win]) -> list[str]:
    points_of: dict[str, list[GridPoint]] = defaultdict(list)
    for point, win in wins.items():
        names = series((contender.name for contender in (win.winner, *win.tied)), most=2)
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
