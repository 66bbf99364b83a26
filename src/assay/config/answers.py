"""The section `answers`: the prompts that each variant answers in the report."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from assay.config.base import Count, KeyProblem, Section, listed
from assay.config.text import user_path

MOST_PROMPTS = 1000  # from one file

_FILE_NAME = re.compile(
    r".*\.(jsonl|ndjson|json|csv|tsv|parquet|txt|text|md|xlsx?)(\.gz)?", re.IGNORECASE
)
# One word with a slash or a suffix.
_PATH = re.compile(r"(?=[\w.~/:@+-]+$)(.*/.*|.*\w\.[a-z]\w*)(?<!\.)", re.ASCII)
_FOLDERS = ("/", "./", "../", "~/")


def file_of(entry: str) -> Path | None:
    """None if this entry of `prompts` is itself a prompt. A sentence may end in a file's name."""
    name = entry.strip()
    is_named = _FILE_NAME.fullmatch(name) and (len(name.split()) == 1 or name.startswith(_FOLDERS))
    exists = name and "\0" not in name and os.path.exists(user_path(name))  # noqa: PTH110  (pathlib fails on long text)
    return user_path(name) if is_named or exists or _PATH.fullmatch(name) else None


def _entries(value: Any) -> Any:
    """Outside a list, what ends like a file's name is one, even with spaces."""
    if isinstance(value, str) and _FILE_NAME.fullmatch(value.strip()) and not file_of(value):
        return [f"./{value.strip()}"]
    return listed(value)


def _has_text(prompt: str) -> str:
    if not prompt.strip():
        raise ValueError("a prompt is blank. Give it text, or remove it.")
    return prompt


Prompt = Annotated[str, AfterValidator(_has_text)]


class Answers(Section):
    prompts: Annotated[tuple[Prompt, ...], BeforeValidator(_entries, str | list[str])] = (
        "What is the capital of France?",
        "Explain in two sentences why ice floats on water.",
        "Write a Python function that reverses a string.",
    )
    """What each variant answers in the report: texts, or files of them. With [], none does."""
    column: str | None = None
    """The column to read from a file; prompt, text or messages if left out."""
    new_tokens: Count = 48
    """The most tokens in an answer."""

    @model_validator(mode="after")
    def _has_columns(self) -> Self:
        if self.column is not None and not any(map(file_of, self.prompts)):
            raise KeyProblem("column", "prompts names no file. Name one, or leave column out.")
        return self
