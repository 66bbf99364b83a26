"""What went wrong, with one entry for the points that share a reason."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from assay.config import Config
from assay.report.grid import answering
from assay.report.ranking import GridPoint, name_of
from assay.report.rows import WITHHELD, Failures, Row, load
from assay.report.wording import at, count, series

_GRAVEST_FIRST = {"error": "failed", "over_limit": "over a limit", "skipped": "skipped"}


@dataclass(frozen=True)
class Problem:
    status: str
    model: str
    name: str
    device: str
    reason: str
    where: str


def problems(rows: list[Row]) -> list[Problem]:
    grid = {(row["batch"], row["sequence"]) for row in rows}
    points_of: dict[tuple[str, str, str, str, str], list[GridPoint]] = defaultdict(list)
    for row in rows:
        if row["status"] != "ok":
            name = name_of(row["variant"], row["settings"])
            key = row["status"], row["model"], name, row["device"], row["reason"]
            points_of[key].append((row["batch"], row["sequence"]))
    found = [
        Problem(*key, "every point" if len(hit) == len(grid) else series(map(at, hit), comma="; "))
        for key, hit in points_of.items()
    ]
    return sorted(found, key=lambda problem: list(_GRAVEST_FIRST).index(problem.status))


def unanswered(config: Config, failures: Failures, rows: list[Row]) -> list[Problem]:
    """The prompts have no row. A failure that a row tells of is not told again."""
    reasons = {row["reason"] for row in rows if row["status"] == "error"}
    return [
        Problem("error", subject.model, subject.variant, subject.device, why, "the prompts")
        for subject in answering(config)
        if isinstance(why := load(subject.answers, failures), str)
        if not any(why in reason for reason in reasons)
    ]


def withheld_tokenizers(rows: list[Row]) -> dict[tuple[str, str], list[str]]:
    """The variants, by their model and the reason. Their rows are sound all the same."""
    variants: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for row in rows:
        status, _, reason = (row.get("tokenizer") or "").partition(": ")
        if status == WITHHELD:
            variants[row["model"], reason][row["variant"]] = None
    return {key: list(names) for key, names in variants.items()}


def tally(rows: list[Row]) -> str:
    """`36 rows: 32 ok, 4 failed`"""
    counts = Counter(row["status"] for row in rows)
    words = {"ok": "ok"} | _GRAVEST_FIRST
    parts = [f"{counts[status]:,} {word}" for status, word in words.items() if counts[status]]
    return f"{count(len(rows), 'row')}: {', '.join(parts)}"
