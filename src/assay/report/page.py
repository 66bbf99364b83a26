"""report.html: one file that needs no network."""

import base64
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple, dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from assay import __version__
from assay.artifact import Record
from assay.config import Config
from assay.config.settings import DEFAULT
from assay.errors import AssayError
from assay.records import write_text
from assay.report import ranking, wording
from assay.report.grid import Subject, answering
from assay.report.problems import problems, tally, unanswered, withheld_tokenizers
from assay.report.ranking import Contender, Contest, GridPoint, contests, frontier
from assay.report.rows import Failures, Row, load, report_rows
from assay.report.wording import Answer, answer, divergence, number, percent
from assay.sources.documents import Document, as_text, report_prompts


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    show: Callable[[float], str] | None = None  # None for text


_COLUMNS = (
    Column("variant", "Variant"),
    Column("model", "Model"),
    Column("device", "Device"),
    Column("hardware_number", "Hardware", str),
    Column("settings", "Settings"),
    Column("status", "Status"),
    Column("batch", "Batch", str),
    Column("sequence", "Sequence", str),
    Column("decode_tokens_per_s", "Decode, tokens/s", number),
    Column("decode_spread", "Spread", "{:.1%}".format),
    Column("first_token_ms", "First token, ms", number),
    Column("size_mb", "Size, MB", number),
    Column("peak_memory_mb", "Memory, MB", number),
    Column("gpu_memory_mb", "GPU memory, MB", number),
    Column("kl_mean", "KL", divergence),
    Column("top1_agreement", "Top\u20111", percent),
)


def columns(rows: list[Row]) -> list[Column]:
    """Without those that say nothing."""
    return [column for column in _COLUMNS if _informs(column, rows)]


def _informs(column: Column, rows: list[Row]) -> bool:
    values = {row.get(column.key) for row in rows} - {None}
    if column.key in ("model", "device"):
        return len(values) > 1
    return bool(values) and (column.key != "settings" or values != {DEFAULT})


def chart_data(answers: list[Answer]) -> dict[str, Any]:
    timed = [answer for answer in answers if answer.contest.contenders]
    return {"klFloor": ranking.KL_FLOOR, "contests": [_contest(answer) for answer in timed]}


def _contest(answer: Answer) -> dict[str, Any]:
    contest, picked = answer.contest, {pick.name for pick in answer.picks}
    return {
        "title": f"{contest.model} on {contest.device}",
        "hardware": contest.hardware,
        "isSplit": contest.is_split,
        "points": contest.points,
        "point": contest.points.index(contest.point),
        "frontiers": [_frontier(contest, point) for point in contest.points],
        "contenders": [
            _contender(contender, contest.points) | {"isPicked": contender.name in picked}
            for contender in contest.contenders
        ],
    }


def _frontier(contest: Contest, point: GridPoint) -> list[list[str]]:
    return [[c.name for c in (step.winner, *step.tied)] for step in frontier(contest, point)]


def _contender(contender: Contender, points: list[GridPoint]) -> dict[str, Any]:
    facts = contender.facts
    is_checked = "kl_mean" in facts
    return {
        "name": contender.name,
        "runtime": facts["runtime"],
        "isEligible": contender.is_eligible,
        "remark": {"ok": "", "over_limit": " (over limit)"}.get(facts["status"], " (unchecked)"),
        "size": facts.get("size_mb"),
        "kl": ranking.kl(facts).value if is_checked else None,
        "klText": divergence(facts["kl_mean"]) if is_checked else None,
        "timings": [_timing(contender.rows.get(point)) for point in points],
    }


def _timing(row: Row | None) -> dict[str, Any] | None:
    if row is None:
        return None
    return {
        "decode": [float(f"{value:.5g}") for value in astuple(ranking.decode(row))],
        "firstToken": [float(f"{value:.5g}") for value in astuple(ranking.first_token(row))],
        "memory": row.get("peak_memory_mb"),
        "gpuMemory": row.get("gpu_memory_mb"),
    }


_ENDINGS = {"length": "cut at the token limit", "context": "cut at the model's context"}


@dataclass(frozen=True)
class Reply:
    subject: Subject
    text: str = ""
    departure: str = ""  # the rest of the text, from where it differs from PyTorch's
    remark: str = ""
    problem: str = ""


def replies(config: Config, failures: Failures) -> dict[str, dict[str, list[Reply]]]:
    """By model, then by prompt."""
    records: dict[str, list[tuple[Subject, Record | str]]] = defaultdict(list)
    for subject in answering(config):
        records[subject.model].append((subject, load(subject.answers, failures)))
    prompts = report_prompts(config.answers)
    return {
        model: {as_text(prompt): _side_by_side(config, own, prompt) for prompt in prompts}
        for model, own in records.items()
    }


def _side_by_side(
    config: Config, records: list[tuple[Subject, Record | str]], prompt: Document
) -> list[Reply]:
    answers = [(subject, _answer(subject, record, prompt)) for subject, record in records]
    originals = [
        (subject, found["text"])
        for subject, found in answers
        if config.variants[subject.variant].runtime == "pytorch" and not isinstance(found, str)
    ]
    return [_reply(subject, found, next(iter(originals), None)) for subject, found in answers]


def _answer(subject: Subject, record: Record | str, prompt: Document) -> Record | str:
    if isinstance(record, str):
        return record
    stale = f"{subject.answers} has no answer to this prompt. Run the workflow again."
    found = (one.get("skipped", one) for one in record["answers"] if one["prompt"] == prompt)
    return next(found, stale)


def _reply(subject: Subject, found: Record | str, original: tuple[Subject, str] | None) -> Reply:
    if isinstance(found, str):
        return Reply(subject, problem=found)
    text, remarks = found["text"], [_ENDINGS.get(found["finish"], "")]
    remarks += ["the static cache rolled, and lost the oldest text"] * found.get("rolled", False)
    shared = len(text)
    if original and original[0] is not subject:
        pairs = zip(text, original[1], strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        likeness = "same as" if text == original[1] else "differs from"
        remarks.insert(0, f"{likeness} {original[0].variant}")
    return Reply(subject, text[:shared], text[shared:], ", ".join(filter(None, remarks)))


ASSETS = Path(__file__).with_name("assets")


def write_page(config: Config, output: Path, failures: Failures | None = None) -> None:
    failures = failures or {}
    rows = report_rows(config, failures)
    answers = [answer(contest) for contest in contests(config, rows, failures)]
    charts = chart_data(answers)
    scripts = [_asset("table.js")]
    if charts["contests"]:
        scripts += [_plotly(), _asset("labels.js"), _asset("charts.js")]
    hardware = list(dict.fromkeys(row["hardware"] for row in rows if "hardware" in row))
    if len(hardware) > 1:
        numbers = {name: number for number, name in enumerate(hardware, start=1)}
        rows = [row | {"hardware_number": numbers.get(row.get("hardware"))} for row in rows]
    page = _render(
        config=config,
        answers=answers,
        charts=charts,
        rows=rows,
        columns=columns(rows),
        hardware=hardware,
        replies=replies(config, failures),
        problems=unanswered(config, failures, rows) + problems(rows),
        withheld=withheld_tokenizers(rows),
        tally=tally(rows),
        style=_asset("page.css"),
        scripts=scripts,
        policy=_policy(scripts),
    )
    write_text(output, page.encode(errors="replace").decode())  # JSON can hold half a character


def _render(**values: object) -> str:
    import jinja2  # here, because the Snakefile imports this module in every job

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {"words": wording, "margin": ranking.MARGIN, "version": __version__}
    return environment.from_string(_asset("page.html.jinja")).render(values)


def _asset(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def _plotly() -> str:
    try:
        bundle = resources.files("plotly") / "package_data" / "plotly.min.js"
        return bundle.read_text(encoding="utf-8")
    except (ImportError, OSError) as error:
        raise AssayError(
            "The report's charts need plotly.min.js, from the package plotly. Install plotly."
        ) from error


def _policy(scripts: list[str]) -> str:
    """The browser runs these scripts and no other, and fetches nothing."""
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()) for script in scripts)
    allowed = " ".join(f"'sha256-{digest.decode()}'" for digest in digests)
    return (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
