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

from assay import __version__, report
from assay.config import Config
from assay.config.registry import runtimes
from assay.config.settings import DEFAULT
from assay.errors import AssayError
from assay.records import AnsweredPrompt, AnswersRecord, SkippedPrompt, TimingFigures, write_text
from assay.report import KL_FLOOR, GridPoint, divergence, number, percent, ranking
from assay.report.grid import Subject, answering
from assay.report.ranking import Advice, Contender, Contest, advise, contests, frontier
from assay.report.rows import (
    Failures,
    Missing,
    load,
    problems,
    report_rows,
    tally,
    unanswered,
    withheld_tokenizers,
)
from assay.runtimes import runtime_named
from assay.sources.documents import Document, as_text, report_prompts

ASSETS = Path(__file__).with_name("assets")
_ENDINGS = {"length": "cut at the token limit", "context": "cut at the model's context"}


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
    Column("instruction_set", "Our kernels"),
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


@dataclass(frozen=True)
class Reply:
    subject: Subject
    text: str = ""
    departure: str = ""  # the rest of the text, from where it differs from the baseline's
    remark: str = ""
    problem: str = ""


def write_page(config: Config, output: Path, failures: Failures) -> None:
    rows = report_rows(config, failures)
    advice = [advise(contest) for contest in contests(config, rows, failures)]
    charted = [_contest(one) for one in advice if one.contest.contenders]
    scripts = [_asset("table.js")]
    if charted:
        scripts += [_plotly(), _asset("labels.js"), _asset("charts.js")]
    hardware = list(dict.fromkeys(row.hardware for row in rows if row.hardware))
    numbers = {name: n for n, name in enumerate(hardware, start=1) if len(hardware) > 1}
    cells = [
        row.cells()
        | {
            "hardware_number": numbers.get(row.hardware or ""),
            "instruction_set": row.instruction_set,
        }
        for row in rows
    ]
    page = _render(
        config=config,
        advice=advice,
        charts={"klFloor": KL_FLOOR, "contests": charted},
        rows=cells,
        columns=[column for column in _COLUMNS if _informs(column, cells)],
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


def _informs(column: Column, rows: list[dict[str, Any]]) -> bool:
    values = {row.get(column.key) for row in rows} - {None}
    if column.key in ("model", "device"):
        return len(values) > 1
    return bool(values) and (column.key != "settings" or values != {DEFAULT})


def _contest(advice: Advice) -> dict[str, Any]:
    contest, picked = advice.contest, {pick.winner for pick in advice.picks}
    return {
        "title": f"{contest.model} on {contest.device}",
        "hardware": contest.hardware,
        "isSplit": contest.is_split,
        "points": contest.points,
        "point": contest.points.index(contest.point),
        "frontiers": [_frontier(contest, point) for point in contest.points],
        "contenders": [
            _contender(contender, contest.points) | {"isPicked": contender in picked}
            for contender in contest.contenders
        ],
    }


def _frontier(contest: Contest, point: GridPoint) -> list[list[str]]:
    return [[c.name for c in (step.winner, *step.tied)] for step in frontier(contest, point)]


def _contender(contender: Contender, points: list[GridPoint]) -> dict[str, Any]:
    facts = contender.facts
    return {
        "name": contender.name,
        "shape": list(runtimes()).index(facts.runtime),
        "isEligible": contender.is_eligible,
        "remark": {"ok": "", "over_limit": " (over limit)"}.get(facts.status, " (unchecked)"),
        "size": facts.size_mb,
        "kl": contender.kl.value if facts.quality else None,
        "klText": divergence(facts.quality.kl_mean) if facts.quality else None,
        "timings": [_timing(contender.speeds.get(point)) for point in points],
    }


def _timing(speed: TimingFigures | None) -> dict[str, Any] | None:
    if speed is None:
        return None
    return {
        "decode": [float(f"{value:.5g}") for value in astuple(ranking.decode(speed))],
        "firstToken": [float(f"{value:.5g}") for value in astuple(ranking.first_token(speed))],
        "memory": speed.peak_memory_mb,
        "gpuMemory": speed.gpu_memory_mb,
    }


def replies(config: Config, failures: Failures) -> dict[str, dict[str, list[Reply]]]:
    """By model, then by prompt."""
    records: dict[str, list[tuple[Subject, AnswersRecord | Missing]]] = defaultdict(list)
    for subject in answering(config):
        records[subject.model].append((subject, load(AnswersRecord, subject.answers, failures)))
    prompts = report_prompts(config.answers)
    return {
        model: {as_text(prompt): _side_by_side(config, own, prompt) for prompt in prompts}
        for model, own in records.items()
    }


def _side_by_side(
    config: Config, records: list[tuple[Subject, AnswersRecord | Missing]], prompt: Document
) -> list[Reply]:
    answers = [(subject, _answer(subject, record, prompt)) for subject, record in records]
    originals = [
        (subject, found.text)
        for subject, found in answers
        if runtime_named(config.variants[subject.variant].runtime).is_baseline
        if isinstance(found, AnsweredPrompt)
    ]
    return [_reply(subject, found, next(iter(originals), None)) for subject, found in answers]


def _answer(
    subject: Subject, record: AnswersRecord | Missing, prompt: Document
) -> AnsweredPrompt | Missing:
    if isinstance(record, Missing):
        return record
    stale = f"{subject.answers} has no answer to this prompt. Run the workflow again."
    found = next((one for one in record.answers if one.prompt == prompt), Missing("error", stale))
    return Missing("skipped", found.skipped) if isinstance(found, SkippedPrompt) else found


def _reply(
    subject: Subject, found: AnsweredPrompt | Missing, original: tuple[Subject, str] | None
) -> Reply:
    if isinstance(found, Missing):
        return Reply(subject, problem=found.reason)
    text, remarks = found.text, [_ENDINGS.get(found.finish, "")]
    remarks += ["the static cache rolled, and lost the oldest text"] * found.rolled
    shared = len(text)
    if original and original[0] is not subject:
        pairs = zip(text, original[1], strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        likeness = "same as" if text == original[1] else "differs from"
        remarks.insert(0, f"{likeness} {original[0].variant}")
    return Reply(subject, text[:shared], text[shared:], ", ".join(filter(None, remarks)))


def _render(**values: object) -> str:
    import jinja2  # here, since planning imports this module

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {"words": report, "margin": ranking.MARGIN, "version": __version__}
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
