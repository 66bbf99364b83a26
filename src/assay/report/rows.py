"""From the records on disk to the rows of the two tables, and to what went wrong in them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from assay.config import Config, Limits
from assay.config.text import with_names
from assay.measure.noise import is_noisy
from assay.records import (
    AnswersRecord,
    BenchmarkRecord,
    Conditions,
    Fields,
    ParityFigures,
    ParityRecord,
    TimingFigures,
    TokenizerCheck,
    VariantManifest,
)
from assay.report import GridPoint, at, count, name_of, series
from assay.report.grid import Subject, answering, points, subjects
from assay.report.stored import Failures, Missing, Status, load
from assay.report.tasks import TaskResult, task_result

Cell = TypeVar("Cell")
PerPoint = Annotated[Cell, "not in the summary"]

# How each column of a task ends, with the field of its result.
TASK_COLUMNS = {
    "score": "score",
    "drop": "drop",
    "drop_low": "low",
    "drop_high": "high",
    "changed": "changed",
    "rows": "rows",
}

_WITHHELD = "withheld"
_GRAVEST_FIRST: dict[Status, str] = {
    "error": "failed",
    "over_limit": "over a limit",
    "skipped": "skipped",
    "ok": "ok",
}
_rank = list(_GRAVEST_FIRST).index


@dataclass(kw_only=True)
class ResultRow:
    """Its fields are the tables' columns, in order. A record's figures give one column each."""

    model: str
    variant: str
    runtime: str
    precision: str
    exporter: str | None
    method: str | None
    group_size: int | None = None
    device: str
    settings: str
    batch: PerPoint[int] = 0
    sequence: PerPoint[int] = 0
    new_tokens: PerPoint[int] = 0
    prompt: PerPoint[str] = ""
    status: Status = "ok"
    reason: str = ""
    speed: PerPoint[TimingFigures | None] = None
    runs: PerPoint[int | None] = None
    timing: PerPoint[Literal["steady", "noisy", "disturbed"] | None] = None
    size_mb: float | None = None
    folder_mb: float | None = None
    bits_per_weight: float | None = None
    quality: ParityFigures | None = None
    parity_model: str
    parity_text: str | None = None
    parity_tokens: int | None = None
    compute: str | None = None
    runtime_settings: str
    threads: int | None
    hardware: str | None = None
    versions: str | None = None
    source: str
    revision: str | None = None
    tokenizer: str | None = None
    tasks: dict[str, TaskResult] = field(default_factory=dict)  # each gives several columns

    @property
    def point(self) -> GridPoint:
        return self.batch, self.sequence

    @property
    def speculates(self) -> bool:
        """Then its speed depends on the text, so it is compared with no other row's."""
        return "speculate-true" in self.settings.split("+")

    @property
    def instruction_set(self) -> str | None:
        """With our kernels, the one that ran."""
        pairs = (pair.partition("=") for pair in self.runtime_settings.split())
        return next((value for name, _, value in pairs if name == "instruction_set"), None)

    def cells(self) -> dict[str, Any]:
        """By column, without the empty ones."""
        cells: dict[str, Any] = {}
        for name, value in vars(self).items():
            cells |= dict(value) if isinstance(value, Fields) else {name: value}
        for task, result in cells.pop("tasks").items():
            cells |= {f"{task}_{end}": getattr(result, name) for end, name in TASK_COLUMNS.items()}
        return {name: value for name, value in cells.items() if value is not None}

    def add_timing(self, record: BenchmarkRecord, subject: Subject) -> None:
        self.speed, self.runs = record.figures, len(record.samples)
        spread = max(self.speed.decode_spread, self.speed.first_token_spread)
        self.timing = (
            "disturbed" if record.is_disturbed else "noisy" if is_noisy(spread) else "steady"
        )
        _add_conditions(self, record, subject)

    def mark(self, status: Status, reason: str) -> None:
        """The graver status stands, with both reasons."""
        self.status = min(self.status, status, key=_rank)
        self.reason = "; ".join(dict.fromkeys(filter(None, (self.reason, reason))))


def summary_rows(config: Config, failures: Failures) -> list[ResultRow]:
    return [_summary_row(config, subject, failures) for subject in subjects(config)]


def report_rows(config: Config, failures: Failures) -> list[ResultRow]:
    rows, grid = [], config.benchmark
    for subject in subjects(config):
        summary = _summary_row(config, subject, failures)
        summary.new_tokens, summary.prompt = grid.new_tokens, Path(grid.prompt).name
        for batch, sequence in points(config):
            rows.append(row := replace(summary, batch=batch, sequence=sequence))
            timing = load(BenchmarkRecord, subject.benchmark(batch, sequence), failures)
            if isinstance(timing, Missing):
                row.mark(timing.status, timing.reason)
            else:
                row.add_timing(timing, subject)
    return rows


def breaches(figures: ParityFigures, limits: Limits) -> list[str]:
    found = []
    for name, limit in limits.model_dump(exclude_none=True).items():
        value, is_floor = getattr(figures, name), name == "top1_agreement"
        if not (value >= limit if is_floor else value <= limit):
            side = "under" if is_floor else "over"
            found.append(f"{name} {value:.4g} is {side} its limit of {limit:g}")
    return found


def _summary_row(config: Config, subject: Subject, failures: Failures) -> ResultRow:
    variant = config.variants[subject.variant]
    row = ResultRow(
        model=subject.model,
        variant=subject.variant,
        runtime=variant.runtime,
        precision=variant.precision,
        exporter=None if variant.route == "assay" else variant.route,
        method=variant.quantizer.method if variant.quantizer else None,
        device=subject.device,
        settings=subject.settings.id,
        parity_model=config.reference_of(subject.model),
        runtime_settings=_pairs(_asked(subject)),
        threads=subject.settings.threads,
        source=config.models[subject.model].name,
    )
    if isinstance(built := load(VariantManifest, subject.manifest, failures), Missing):
        row.mark(built.status, built.reason)
        return row
    row.revision, row.exporter = built.revision, built.exporter
    row.method, row.group_size = built.settings.method, built.settings.group_size
    row.size_mb, row.folder_mb = built.size_bytes / 1e6, _folder_bytes(built, subject) / 1e6
    row.bits_per_weight = built.size_bytes * 8 / built.parameters if built.parameters else None
    row.tokenizer = _tokenizer(built.tokenizer) if built.tokenizer else None
    if isinstance(parity := load(ParityRecord, subject.parity, failures), Missing):
        row.mark(parity.status, parity.reason)
        return row
    row.quality = parity.figures
    row.parity_text, row.parity_tokens = with_names(parity.text.text), parity.text.tokens
    _add_conditions(row, parity, subject)
    limits = config.limits_of(variant, subject.settings, subject.model, row.method == "imported")
    if over := breaches(parity.figures, limits):
        row.mark("over_limit", "; ".join(over))
    for task in config.tasks:
        if isinstance(result := task_result(config, subject, task, failures), Missing):
            row.mark(result.status, result.reason)
        else:
            row.tasks[task] = result
    return row


def _folder_bytes(built: VariantManifest, subject: Subject) -> int:
    """All that we put there, with what its links lead to, and without the card's few figures."""
    listed = sum(file.bytes for file in built.files.values())
    return max(listed, built.size_bytes) + subject.manifest.stat().st_size + len(built.card or "")


def _tokenizer(check: TokenizerCheck) -> str:
    if check.status != _WITHHELD:
        return check.status
    return (
        f"{_WITHHELD}: the tokenizer of {check.loader} {check.fault}. "
        "Use transformers' tokenizer with it, as the variant's card says."
    )


def _add_conditions(row: ResultRow, measured: Conditions, subject: Subject) -> None:
    # A parity record serves every value of the settings that change speed alone.
    settings = measured.runtime_settings | _asked(subject)
    if "cache_precision" in measured.runtime_settings:  # options may set its halves apart
        settings["cache_precision"] = measured.runtime_settings["cache_precision"]
    threads = settings.pop("threads", measured.threads)  # a runtime may use fewer than it is given
    row.compute, row.threads = settings.pop("compute"), subject.settings.threads or int(threads)
    row.runtime_settings = _pairs(settings)
    row.hardware, row.versions = measured.hardware, _pairs(measured.versions)


def _asked(subject: Subject) -> dict[str, str]:
    """The config's settings, but for `threads`, which has a column."""
    named = subject.settings.model_dump(exclude={"threads", "options"}, exclude_none=True)
    options = subject.settings.options or {}
    return {key: str(value).lower() for key, value in named.items()} | options


def _pairs(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={with_names(value)}" for name, value in values.items())


@dataclass(frozen=True)
class RowProblem:
    """One entry for the points that share a reason."""

    status: Status
    model: str
    name: str
    device: str
    reason: str
    where: str


def problems(rows: list[ResultRow]) -> list[RowProblem]:
    grid = {row.point for row in rows}
    points_of: dict[tuple[Status, str, str, str, str], list[GridPoint]] = defaultdict(list)
    for row in rows:
        if row.status != "ok":
            name = name_of(row.variant, row.settings)
            points_of[row.status, row.model, name, row.device, row.reason].append(row.point)
    found = []
    for key, hit in points_of.items():
        where = "every point" if len(hit) == len(grid) else series(map(at, hit), comma="; ")
        found.append(RowProblem(*key, where))
    return sorted(found, key=lambda problem: _rank(problem.status))


def unanswered(config: Config, failures: Failures, rows: list[ResultRow]) -> list[RowProblem]:
    """The prompts have no row. A failure that a row tells of is not told again."""
    reasons = {row.reason for row in rows if row.status == "error"}
    return [
        RowProblem("error", one.model, one.variant, one.device, why.reason, "the prompts")
        for one in answering(config)
        if isinstance(why := load(AnswersRecord, one.answers, failures), Missing)
        if not any(why.reason in reason for reason in reasons)
    ]


def withheld_tokenizers(rows: list[ResultRow]) -> dict[tuple[str, str], list[str]]:
    """The variants, by their model and the reason. Their rows are sound all the same."""
    variants: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for row in rows:
        status, _, reason = (row.tokenizer or "").partition(": ")
        if status == _WITHHELD:
            variants[row.model, reason][row.variant] = None
    return {key: list(names) for key, names in variants.items()}


def tally(rows: list[ResultRow]) -> str:
    """`36 rows: 32 ok, 4 failed`"""
    counts = Counter(row.status for row in rows)
    order = sorted(counts, key=lambda status: (status != "ok", _rank(status)))
    parts = [f"{counts[status]:,} {_GRAVEST_FIRST[status]}" for status in order]
    return f"{count(len(rows), 'row')}: {', '.join(parts)}"
