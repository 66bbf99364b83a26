"""The figures that assets/charts.js draws."""

from typing import Any

from assay.config.registry import runtimes
from assay.report import KL_FLOOR, GridPoint, divergence, ranking
from assay.report.decision import Decision
from assay.report.page.table import flaws, is_as_stored
from assay.report.ranking import Contender, Contest, Figure, frontier
from assay.report.rows import ResultRow

Way = tuple[str, str, str, str]  # model, variant, device, settings


def _way(row: ResultRow) -> Way:
    return row.model, row.variant, row.device, row.settings


def chart_data(
    contests: list[Contest], rows: list[ResultRow], decision: Decision
) -> dict[str, Any]:
    timed = {(_way(row), row.point): row for row in rows}
    drawn = [contest for contest in contests if contest.contenders]
    first = decision.standings[0].row
    homes = (n for n, one in enumerate(drawn) if any(c.is_of(first) for c in one.contenders))
    return {
        "klFloor": KL_FLOOR,
        "klBound": decision.goal.require.get("kl_mean"),
        "opening": next(homes, 0),
        "contests": [_contest(contest, timed, decision) for contest in drawn],
    }


def _contest(
    contest: Contest, rows: dict[tuple[Way, GridPoint], ResultRow], decision: Decision
) -> dict[str, Any]:
    winner = decision.models.get(contest.model, decision).winner
    raced = decision.standings[0].row.point
    contenders = []
    for one in contest.contenders:
        own = [rows[_way(one.facts), p] if p in one.speeds else None for p in contest.points]
        is_winner = winner is not None and one.is_of(winner.row)
        contenders.append(
            _contender(one) | {"isWinner": is_winner, "timings": list(map(_timing, own))}
        )
    return {
        "title": f"{contest.model} on {contest.device}",
        "hardware": contest.hardware,
        "isSplit": contest.is_split,
        "points": contest.points,
        "point": contest.points.index(raced if raced in contest.points else contest.point),
        "frontiers": [_frontier(contest, point) for point in contest.points],
        "contenders": contenders,
    }


def _frontier(contest: Contest, point: GridPoint) -> list[list[str]]:
    return [[c.name for c in (step.winner, *step.tied)] for step in frontier(contest, point)]


def _contender(contender: Contender) -> dict[str, Any]:
    facts = contender.facts
    return {
        "name": contender.name,
        "shape": list(runtimes()).index(facts.runtime),
        "isEligible": contender.is_eligible,
        "remark": {"ok": "", "over_limit": " (over limit)"}.get(facts.status, " (unchecked)"),
        "size": facts.size_mb,
        "isAsStored": is_as_stored(facts),
        "kl": contender.kl.value if facts.quality else None,
        "klText": divergence(facts.quality.kl_mean) if facts.quality else None,
    }


def _timing(row: ResultRow | None) -> dict[str, Any] | None:
    if row is None or (speed := row.speed) is None:
        return None
    flawed = flaws(speed, row.timing)
    return {
        "decode": _figure(ranking.decode(speed), flawed.get("decode_tokens_per_s", "")),
        "firstToken": _figure(ranking.first_token(speed), flawed.get("first_token_ms", "")),
        "memory": speed.peak_memory_mb,
        "gpuMemory": speed.gpu_memory_mb,
    }


def _figure(figure: Figure, flaw: str) -> dict[str, Any]:
    return {name: float(f"{value:.5g}") for name, value in vars(figure).items()} | {"flaw": flaw}
