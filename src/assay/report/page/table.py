"""The page's tables: which columns they have, and how each cell reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from assay.config import Config
from assay.config.settings import DEFAULT
from assay.measure.noise import is_noisy
from assay.records import TimingFigures
from assay.report import divergence, number, percent
from assay.report.decision import Decision
from assay.report.rows import ResultRow
from assay.runtimes import runtime_named

_BITS = {"fp32": 32, "fp16": 16, "bf16": 16}
# The spreads that tell how steady each timed column is.
_SPREADS = {
    **dict.fromkeys(
        ("decode_tokens_per_s", "decode_p90_tokens_per_s", "decode_spread"), ("decode_spread",)
    ),
    **dict.fromkeys(
        ("first_token_ms", "first_token_p90_ms", "first_token_spread", "prompt_tokens_per_s"),
        ("first_token_spread",),
    ),
    "answer_ms": ("decode_spread", "first_token_spread"),
}


def share(fraction: float) -> str:
    """A spread may pass 100%, and a drop or an lm_eval task's score may be negative."""
    return f"{fraction:.1%}".replace("-0.0%", "0.0%")


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    show: Callable[[float], str] | None = None  # None for text

    @property
    def is_percent(self) -> bool:
        return self.show in (share, percent)


# The first three stay in view while the table scrolls sideways.
_COLUMNS = (
    Column("variant", "Variant"),
    Column("batch", "Batch", str),
    Column("sequence", "Sequence", str),
    Column("model", "Model"),
    Column("device", "Device"),
    Column("hardware_number", "Hardware", str),
    Column("settings", "Settings"),
    Column("status", "Status"),
    Column("decode_tokens_per_s", "Decode, tokens/s", number),
    Column("decode_spread", "Decode spread", share),
    Column("first_token_ms", "First token, ms", number),
    Column("first_token_spread", "First token spread", share),
    Column("answer_ms", "Answer, ms", number),
    Column("size_mb", "Size, MB", number),
    Column("folder_mb", "Folder, MB", number),
    Column("peak_memory_mb", "Memory, MB", number),
    Column("gpu_memory_mb", "GPU memory, MB", number),
    Column("kl_mean", "KL", divergence),
    Column("top1_agreement", "Top\u20111", percent),
)
_KERNELS = Column("instruction_set", "Our kernels")
_FOR_THE_FILTER = tuple(
    Column(key, key.capitalize()) for key in ("runtime", "precision", "method", "source")
)


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    hidden: set[str]  # the keys of columns that are there for the filter alone
    rows: list[dict[str, Any]]
    hardware: list[str]


def table(config: Config, rows: list[ResultRow]) -> Table:
    hardware = list(dict.fromkeys(row.hardware for row in rows if row.hardware))
    numbers = {name: n for n, name in enumerate(hardware, start=1) if len(hardware) > 1}
    cells = [
        row.cells()
        | {
            "hardware_number": numbers.get(row.hardware or ""),
            "instruction_set": row.instruction_set,
            "flaws": flaws(row.speed, row.timing),
            "is_as_stored": is_as_stored(row),
        }
        for row in rows
    ]
    every = (*_COLUMNS, *task_columns(config), _KERNELS, *_FOR_THE_FILTER)
    values = {column.key: {row.get(column.key) for row in cells} - {None} for column in every}
    hidden = {column.key for column in _FOR_THE_FILTER}
    hidden |= {key for key in ("model", "device") if len(values[key]) == 1}
    hidden |= {"settings"} if values["settings"] == {DEFAULT} else set()
    return Table([column for column in every if values[column.key]], hidden, cells, hardware)


def task_columns(config: Config) -> list[Column]:
    kinds = {"score": share, "drop": share, "changed": "{:,.0f}".format}
    return [
        Column(f"{task}_{kind}", f"{task} {kind}", show)
        for task in config.tasks
        for kind, show in kinds.items()
    ]


def standing_columns(config: Config, decision: Decision) -> list[str]:
    """Those that the goal names, and then those that most readers want."""
    required = [margin.name for margin in decision.standings[0].margins]
    scores = [f"{task}_score" for task in config.tasks]
    usual = ("decode_tokens_per_s", "first_token_ms", "folder_mb", "kl_mean")
    return list(dict.fromkeys([decision.best, *required, *scores, *usual]))


def flaws(speed: TimingFigures | None, timing: str | None) -> dict[str, str]:
    """The timed columns that are "noisy" or "disturbed". A disturbance spoils them all."""
    if speed is None:
        return {}
    if timing == "disturbed":
        return dict.fromkeys(_SPREADS, timing)
    return {
        key: "noisy"
        for key, spreads in _SPREADS.items()
        if any(is_noisy(getattr(speed, spread)) for spread in spreads)
    }


def is_as_stored(row: ResultRow) -> bool:
    """Whether the row's size is that of a checkpoint in another precision than the row's."""
    if not (runtime_named(row.runtime).is_baseline and row.bits_per_weight):
        return False
    return not 0.75 < row.bits_per_weight / _BITS.get(row.precision, row.bits_per_weight) < 1.5


def size_notes(rows: list[ResultRow]) -> list[str]:
    notes = (
        f"The size of {row.variant} is that of the checkpoint as stored, "
        f"at {row.bits_per_weight:.0f} bits a weight. {row.runtime} converts it to {row.precision} "
        f"on loading, whereas an exported {row.precision} variant stores "
        f"{_BITS[row.precision]} bits a weight."
        for row in rows
        if is_as_stored(row)
    )
    return list(dict.fromkeys(notes))
