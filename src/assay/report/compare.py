"""What moved between two runs by more than its noise, and what cannot be compared at all."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from assay.config.goal import Column, columns_with
from assay.errors import AssayError
from assay.report import GridPoint, at, count, name_of, number, series
from assay.report.saved import STATUSES, SavedRow, SavedTable

DRIFT = 0.25  # a machine that runs a fifth slower takes a quarter longer
_Z = 1.96  # standard errors, for 95%


class Noise(NamedTuple):
    """A figure has moved once it differs by more than both."""

    share: float  # of the smaller value
    least: float = 0


# The other columns describe these, or follow from them.
_NOISE = {
    **dict.fromkeys(("folder_mb", "size_mb"), Noise(0.01)),
    "kl_mean": Noise(0.1, 1e-4),
    **dict.fromkeys(("kl_p99", "kl_cached", "kl_ragged"), Noise(0.5, 1e-3)),
    "path_kl": Noise(1, 1e-3),
    "max_logit_diff": Noise(1, 0.1),
    "top1_agreement": Noise(0, 0.005),
    "perplexity_ratio": Noise(0.01),
    **dict.fromkeys(("decode_tokens_per_s", "first_token_ms", "answer_ms"), Noise(DRIFT)),
    "load_ms": Noise(1, 500),  # which is timed once
    **dict.fromkeys(("peak_memory_mb", "gpu_memory_mb"), Noise(0.1, 20)),
}
_SPREADS = {
    "decode_tokens_per_s": ["decode_spread"],
    "first_token_ms": ["first_token_spread"],
    "answer_ms": ["decode_spread", "first_token_spread"],
}
_MEMORY = ("peak_memory_mb", "gpu_memory_mb")  # which no other program disturbs
_SAME_WORK = ("hardware", "threads", "prompt", "new_tokens")
_SAME_TEXT = ("parity_text", "parity_tokens")
_BUILD = ("runtime", "precision", "method", "group_size")

Points = Mapping[GridPoint | None, SavedRow]


class Change(NamedTuple):
    who: str
    what: str


@dataclass
class Comparison:
    old: SavedTable
    new: SavedTable
    shared: int = 0  # rows
    worse: list[Change] = field(default_factory=list)
    better: list[Change] = field(default_factory=list)
    # Each sentence, with the variants that it is true of.
    unjudged: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    notes: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    added: list[str] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        yield f"OLD is {self.old.path}, and NEW is {self.new.path}."
        sections = {
            "Worse": _by_subject(self.worse),
            "Better": _by_subject(self.better),
            "Not compared": _by_sentence(self.unjudged),
            "Only in NEW": self.added,
            "Only in OLD": self.gone,
            "Notes": _by_sentence(self.notes),
        }
        for title, lines in sections.items():
            if lines:
                yield from ("", title, *(f"  {line}" for line in lines))

    @property
    def verdict(self) -> str:
        found = count(len(self.worse), "regression") if self.worse else "No regression"
        but = ", but not every figure was compared" if self.unjudged else ""
        return f"{found} in {count(self.shared, 'shared row')}{but}."


def compare(old: SavedTable, new: SavedTable) -> Comparison:
    result, before = Comparison(old, new), old.rows
    if len(old.models) == len(new.models) == 1 and old.models != new.models:
        before = {one._replace(model=new.models[0]): rows for one, rows in before.items()}
        result.notes[f"the model {old.models[0]} is taken to be {new.models[0]} now"] = {}
    subjects = [*before, *new.rows]
    names_models = len({one.model for one in subjects}) > 1
    names_devices = len({one.device for one in subjects}) > 1
    if old.is_timed != new.is_timed:
        result.unjudged[f"timings, which {'NEW' if old.is_timed else 'OLD'} does not have"] = {}
    judge = _Judge(result)
    for subject in dict.fromkeys(subjects):
        was: Points = before.get(subject, {})
        now: Points = new.rows.get(subject, {})
        who = _who(now or was, names_models, names_devices)
        if old.is_timed != new.is_timed:
            was, now = _as_summary(was), _as_summary(now)
        judge.subject(who, was, now)
    if not result.shared:
        has = [series(_who(one, True, True) for one in t.rows.values()) for t in (old, new)]
        raise AssayError(
            f"{old.path} and {new.path} share no row, so nothing was compared. The first has "
            f"{has[0]}; the second has {has[1]}. Rows are matched by model, variant, device, "
            "settings, batch and sequence."
        )
    return result


class _Judge:
    def __init__(self, result: Comparison) -> None:
        self._result, tables = result, (result.old, result.new)
        self._tasks = result.old.tasks | result.new.tasks
        self._columns = columns_with(self._tasks)
        self._sources = [_sources(table) for table in tables]

    def subject(self, who: str, was: Points, now: Points) -> None:
        result, shared = self._result, [point for point in now if point in was]
        result.shared += len(shared)
        if gone := [point for point in was if point not in now]:
            result.gone.append(f"{who}{_where(gone, was)}")
        added: dict[str, list[GridPoint | None]] = defaultdict(list)
        for point in (point for point in now if point not in was):
            added[now[point].status].append(point)
        for status, points in added.items():
            result.added.append(f"{who}{_where(points, now)}: {status}")
            if status == "error":
                what = f"it is new, and fails{_where(points, now)}{_reason(now[points[0]])}"
                result.worse.append(Change(who, what))
        if not shared:
            return
        self._statuses(who, was, now, shared)
        old, new = was[shared[0]], now[shared[0]]
        if rebuilt := _differences(old, new, _BUILD):
            result.notes[f"built differently, since {rebuilt}"][who] = None
        self._figures(who, "", old, new, self._of("size"))
        self._quality(who, old, new)
        for task in self._tasks:
            self._task(who, task, old, new)
        for point in filter(None, shared):
            self._timings(who, f" at {at(point)}", was[point], now[point])

    def _statuses(self, who: str, was: Points, now: Points, shared: list[GridPoint | None]) -> None:
        alike = defaultdict(list)
        for point in shared:
            alike[was[point].status, now[point].status, _reason(now[point])].append(point)
        for (old, new, reason), points in alike.items():
            if old != new:
                is_worse = STATUSES.index(new) > STATUSES.index(old)
                self._add(who, is_worse, f"status {old} -> {new}{_where(points, now)}{reason}")
            elif new in ("error", "over_limit"):
                self._result.notes[f"the status is still {new}"][who] = None

    def _quality(self, who: str, old: SavedRow, new: SavedRow) -> None:
        why = _differences(old, new, _SAME_TEXT) or self._other_reference(old, new)
        self._figures(who, "", old, new, self._of("parity"), why and f"quality, since {why}")

    def _other_reference(self, old: SavedRow, new: SavedRow) -> str:
        """An entry of `models` may have been renamed, or have been given another source."""
        names = [row.text("parity_model") or row.text("model") for row in (old, new)]
        sources = [
            known.get(name.lower(), "") for known, name in zip(self._sources, names, strict=True)
        ]
        was, now = sources if all(sources) else names
        return "" if was.lower() == now.lower() else f"the reference was {was} and is {now}"

    def _task(self, who: str, task: str, old: SavedRow, new: SavedRow) -> None:
        name, score = self._tasks[task], [f"{task}_score"]
        against = [f"{task}_drop", f"{task}_changed"]  # the reference's answers
        if other := _differences(old, new, [f"{task}_rows"]):
            why = f"the task {name}, since {name}{other.removeprefix(task)}"
            self._figures(who, "", old, new, score + against, why)
            return
        self._figures(who, "", old, new, score)
        other = self._other_reference(old, new)
        self._figures(who, "", old, new, against, other and f"the drop in {name}, since {other}")

    def _timings(self, who: str, where: str, old: SavedRow, new: SavedRow) -> None:
        columns = self._of("timing")
        if other := _differences(old, new, _SAME_WORK):
            self._figures(who, where, old, new, columns, f"speed and memory, since {other}")
            return
        rows = {"OLD": old, "NEW": new}
        hit = [name for name, row in rows.items() if row.text("timing").lower() == "disturbed"]
        why = f"speed{where}, since the timing was disturbed in {' and '.join(hit)}" if hit else ""
        self._figures(who, where, old, new, [one for one in columns if one not in _MEMORY], why)
        self._figures(who, where, old, new, list(_MEMORY))

    def _of(self, source: str) -> list[str]:
        return [name for name in _NOISE if self._columns[name].source == source]

    def _figures(
        self, who: str, where: str, old: SavedRow, new: SavedRow, names: list[str], unlike: str = ""
    ) -> None:
        """`unlike` says why they cannot be compared, if they cannot."""
        unjudged = self._result.unjudged
        lost = [name for name in names if name in old.figures and name not in new.figures]
        if lost and new.status in ("ok", "over_limit"):  # any other explains it
            unjudged[f"{series(map(self._spelled, lost))}, which NEW does not have"][who] = None
        for name in (name for name in names if name in old.figures and name in new.figures):
            if unlike:
                unjudged[unlike][who] = None
                return
            column, was, now = self._columns[name], old.figures[name], new.figures[name]
            moved, is_worse = abs(now - was), (now < was) == column.is_higher_better
            noise, smaller = _NOISE.get(name, Noise(0, 1e-4)), min(abs(was), abs(now))
            usual = max(noise.share * smaller, noise.least)
            if moved <= max(usual, _sampling_error(name, column, old, new)):
                continue
            what = f"{self._spelled(name)} {_figure(was)} -> {_figure(now)}"
            what += f" ({now / was - 1:+.0%})" if noise.share and 0 < now < 10 * was else ""
            if moved > usual + _spread(name, old, new) * smaller:
                self._add(who, is_worse, what + where)
            else:
                unjudged[f"{what}{where}, since its runs vary as much"][who] = None

    def _spelled(self, name: str) -> str:
        task = self._columns[name].task
        return self._tasks[task] + name.removeprefix(task) if task else name

    def _add(self, who: str, is_worse: bool, what: str) -> None:
        (self._result.worse if is_worse else self._result.better).append(Change(who, what))


def _spread(name: str, old: SavedRow, new: SavedRow) -> float:
    """Half of each side's range lies towards the other."""
    spreads = _SPREADS.get(name, ())
    return sum(max((r.figures.get(one, 0) for one in spreads), default=0) for r in (old, new)) / 2


def _sampling_error(name: str, column: Column, old: SavedRow, new: SavedRow) -> float:
    """Of the difference, at 95%. Two intervals are joined by Newcombe's method."""
    low, high = sorted((old, new), key=lambda row: row.figures[name])
    if column.task and name == f"{column.task}_drop":
        up = low.figures.get(f"{name}_high", low.figures[name]) - low.figures[name]
        return math.hypot(
            up, high.figures[name] - high.figures.get(f"{name}_low", high.figures[name])
        )
    counted = f"{column.task}_rows" if column.task else "parity_tokens"
    if (trials := new.figures.get(counted) or old.figures.get(counted, 0)) < 1:
        return 0
    if name == "perplexity_ratio":  # the variance of a token's extra loss is about twice the KL
        divergence = sum(max(row.figures.get("kl_mean", 0), 0) for row in (old, new))
        return _Z * math.sqrt(2 * divergence / trials) * low.figures[name]
    if not (column.is_fraction or column.task):
        return 0
    unit = 1 if column.is_fraction else trials
    lower, higher = low.figures[name] / unit, high.figures[name] / unit
    if not 0 <= lower <= higher <= 1:  # a harness's metric need not be a share of the rows
        return DRIFT * abs(lower) * unit
    return unit * math.hypot(_wilson(lower, trials)[1] - lower, higher - _wilson(higher, trials)[0])


def _wilson(share: float, trials: float) -> tuple[float, float]:
    middle, scale = share + _Z**2 / (2 * trials), 1 + _Z**2 / trials
    half = _Z * math.sqrt(share * (1 - share) / trials + _Z**2 / (4 * trials**2))
    return (middle - half) / scale, (middle + half) / scale


def _differences(old: SavedRow, new: SavedRow, columns: tuple[str, ...] | list[str]) -> str:
    """In the columns that both have filled."""
    values = {name: (old.text(name), new.text(name)) for name in columns}
    return ", and ".join(
        f"{name} was {was} and is {now}"
        for name, (was, now) in values.items()
        if was and now and was.lower() != now.lower()
    )


def _sources(table: SavedTable) -> dict[str, str]:
    """Of each model that has rows. A row that failed early has no revision."""
    found: dict[str, str] = {}
    for subject, points in table.rows.items():
        row = next(iter(points.values()))
        named = " at ".join(filter(None, (row.text("source"), row.text("revision")[:12])))
        found[subject.model] = max(named, found.get(subject.model, ""), key=len)
    return found


def _as_summary(points: Points) -> Points:
    """The row whose status a failed or skipped timing has changed least."""

    def merit(row: SavedRow) -> SavedRow:
        is_sound = row.status == "skipped" and "kl_mean" in row.figures
        return (
            SavedRow({**row.texts, "status": "ok", "reason": ""}, row.figures) if is_sound else row
        )

    rows = map(merit, points.values())
    return {None: min(rows, key=lambda row: STATUSES.index(row.status))} if points else {}


def _who(points: Points, names_model: bool, names_device: bool) -> str:
    row = next(iter(points.values()))
    of = f" of {row.text('model')}" * names_model
    on = f" on {row.subject.device}" if names_device and row.subject.device else ""
    return f"{name_of(row.text('variant'), row.subject.settings)}{of}{on}"


def _where(points: list[GridPoint | None], of: Points) -> str:
    named = map(at, filter(None, points))
    return "" if len(points) == len(of) else f" at {series(named, comma='; ')}"


def _reason(row: SavedRow) -> str:
    return f": {row.text('reason'):.300}" if row.status != "ok" and row.text("reason") else ""


def _figure(value: float) -> str:
    if value.is_integer() and abs(value) < 1e9:
        return f"{value:,.0f}"
    return number(value) if 1e-3 <= abs(value) < 1e9 else f"{value:.2g}"


def _by_subject(changes: list[Change]) -> list[str]:
    grouped = defaultdict(list)
    for who, what in changes:
        grouped[who].append(f"  {what}")
    return [line for who, lines in grouped.items() for line in (who, *lines)]


def _by_sentence(found: Mapping[str, Mapping[str, None]]) -> list[str]:
    return [f"{series(who)}: {what}" if who else what for what, who in found.items()]
