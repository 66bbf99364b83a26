"""What the user needs of a variant, and the columns in which that can be said."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from assay.config.base import AnyCase, Count, Number, Section, Several, Whole, each_once, suggest
from assay.config.candidates import candidates

Source = Literal["size", "parity", "task", "timing"]


class Column(NamedTuple):
    """A measured column of the tables."""

    source: Source
    is_higher_better: bool = False
    is_fraction: bool = False
    task: str | None = None

    def is_within(self, value: float, bound: float) -> bool:
        return value >= bound if self.is_higher_better else value <= bound


COLUMNS = {
    **dict.fromkeys(
        ("decode_tokens_per_s", "decode_p90_tokens_per_s", "prompt_tokens_per_s"),
        Column("timing", is_higher_better=True),
    ),
    **dict.fromkeys(
        (
            *("first_token_ms", "first_token_p90_ms", "answer_ms", "decode_spread"),
            *("first_token_spread", "load_ms", "read_ms", "compile_ms", "peak_memory_mb"),
            *("gpu_memory_mb", "cpu_percent", "python_percent"),
        ),
        Column("timing"),
    ),
    **dict.fromkeys(("folder_mb", "size_mb", "bits_per_weight"), Column("size")),
    "top1_agreement": Column("parity", is_higher_better=True, is_fraction=True),
    **dict.fromkeys(
        (
            *("kl_mean", "kl_p99", "perplexity_ratio", "max_logit_diff", "kl_cached"),
            *("kl_ragged", "path_kl"),
        ),
        Column("parity"),
    ),
}
_OF_A_TASK = {
    "score": Column("task", is_higher_better=True, is_fraction=True),
    "drop": Column("task", is_fraction=True),
    "drop_high": Column("task", is_fraction=True),
    "changed": Column("task"),
}


def columns_with(tasks: Iterable[str]) -> dict[str, Column]:
    own = {
        f"{task}_{kind}": column._replace(task=task)
        for task in tasks
        for kind, column in _OF_A_TASK.items()
    }
    return COLUMNS | own


def column_named(name: str, tasks: Iterable[str] = ()) -> Column | None:
    return columns_with(tasks).get(name)


class GoalPoint(Section):
    """The work that is timed. What is left out is the least of the benchmark's."""

    batch: Count | None = None
    sequence: Count | None = None
    new_tokens: Annotated[Whole, Field(ge=2)] | None = None


def _names_candidates(pattern: str) -> str:
    names = list(candidates("cpu"))
    if not any(fnmatchcase(name, pattern) for name in names):
        raise ValueError(
            f"{pattern!r:.80} is no candidate of the search. {suggest(pattern, names)}"
        )
    return pattern


class Goal(Section):
    best: Annotated[str, AnyCase] = "decode_tokens_per_s"
    """The column that decides among the variants that meet every requirement."""
    at: GoalPoint = GoalPoint()
    require: Annotated[dict[Annotated[str, AnyCase], Number], BeforeValidator(each_once)] = Field(
        default_factory=lambda: {"kl_mean": 0.1}
    )
    """Columns, each with a bound on its bad side."""
    exclude: Several[Annotated[str, AnyCase, AfterValidator(_names_candidates)]] | None = None
    """Candidates that a search leaves out, by name or by a pattern such as openvino-*."""

    def excludes(self, candidate: str) -> bool:
        return any(fnmatchcase(candidate, pattern) for pattern in self.exclude or ())
