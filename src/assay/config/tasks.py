"""A task: labelled rows that every variant is scored on."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from assay.config.base import AnyCase, Count, KeyProblem, Section, Whole

_MARK = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}")
_FOR_TABLES = ("prompt", "answer", "choices", "match", "new_tokens")
_FOR_LM_EVAL = ("include_path", "metric", "trust_code")
_NEW_TOKENS = 32


def template_parts(template: str) -> Iterator[tuple[str, str | None]]:
    """Each piece of its own text, with the column that follows. A doubled brace is one brace."""
    done = 0
    for mark in _MARK.finditer(template):
        text, done = template[done : mark.start()], mark.end()
        yield (text, mark[1].strip()) if mark[1] else (text + mark[0][0], None)
    yield template[done:], None


def columns_in(template: str) -> list[str]:
    return [column for _, column in template_parts(template) if column is not None]


def fill(template: str, cell: Callable[[str], str]) -> str:
    parts = template_parts(template)
    return "".join(text + ("" if column is None else cell(column)) for text, column in parts)


def _as_template(value: Any) -> Any:
    """YAML reads `{column}` without quotes as a mapping."""
    if isinstance(value, dict) and list(value.values()) == [None]:
        return f"{{{next(iter(value))}}}"
    return str(value) if type(value) in (int, float) else value


Template = Annotated[str, BeforeValidator(_as_template)]


def _as_choices(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_as_template, value))
    return _as_template(value)


class TaskSection(Section):
    data: str | None = None
    """A table of labelled rows: CSV, TSV, JSONL, JSON or Parquet."""
    prompt: Template | None = None
    """A text in which each `{column}` stands for the row's cell."""
    answer: str | None = None
    """The column that holds the right answer."""
    choices: Annotated[tuple[str, ...] | str, BeforeValidator(_as_choices)] | None = None
    """Texts, which may hold a `{column}`, or the one column that lists each row's. The likeliest
    is the answer. Without them, the model writes its answer."""
    match: Annotated[Literal["exact", "contains"], AnyCase] | None = None
    """How a written answer is held against the right one; exact if left out."""
    new_tokens: Count | None = None
    """The most tokens in a written answer; 32 if left out."""
    system: str | None = None
    """A system prompt."""
    shots: Whole | None = None
    """How many solved rows come before each prompt. They are not scored."""
    raw: bool | None = None
    """Leave the chat template out. That is the default for lm_eval alone."""
    limit: Count | None = None
    """The most rows to score."""
    lm_eval: str | None = None
    """In place of data: a task, a group or a tag of lm-evaluation-harness."""
    include_path: str | None = None
    """A folder of your own task files for lm_eval."""
    metric: str | None = None
    """Which of an lm_eval task's metrics is the score; its first if left out."""
    trust_code: bool | None = None
    """Let an lm_eval task run Python: from include_path, from a metric's hub or from the model."""

    @property
    def file_key(self) -> str:
        """The key that names its files."""
        return "data" if self.lm_eval is None else "include_path"

    @property
    def most_new_tokens(self) -> int:
        return self.new_tokens or _NEW_TOKENS

    @model_validator(mode="after")
    def _of_one_kind(self) -> Self:
        if self.lm_eval is not None:
            self._refuse(("data", *_FOR_TABLES), "an lm_eval task has its own")
            return self
        if self.data is None:
            raise KeyProblem("data", "this key is required. Name a table, or set lm_eval.")
        self._refuse(_FOR_LM_EVAL, "this is for lm_eval")
        if self.prompt is None or not columns_in(self.prompt):
            raise KeyProblem(
                "prompt", 'it needs a column of the data in braces, as in "Ticket: {text}".'
            )
        if not (self.answer or "").strip():
            raise KeyProblem("answer", "this key is required. Name the column of right answers.")
        if self.choices is not None:
            self._refuse(("match", "new_tokens"), "with choices, the model writes nothing")
        if isinstance(self.choices, tuple):
            distinct = {choice.strip().casefold() for choice in self.choices} - {""}
            if len(distinct) < max(len(self.choices), 2):
                raise KeyProblem("choices", "list two or more, with none blank and none twice.")
        return self

    def _refuse(self, keys: tuple[str, ...], why: str) -> None:
        for key in keys:
            if getattr(self, key) is not None:
                raise KeyProblem(key, f"{why}. Leave {key} out.")
