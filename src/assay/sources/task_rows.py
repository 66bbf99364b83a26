"""A task's table as questions: each row's prompt, choices and right answer."""

import json
import math
import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from assay.config.base import KeyProblem, either, of_key, suggest
from assay.config.tasks import TaskSection, columns_in, fill, template_parts
from assay.config.text import user_path
from assay.errors import AssayError
from assay.sources.tables import READERS, suffix_of

MOST_ROWS = 100_000

_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # NFKC would also make 2 of ²
_NUMBER = re.compile(r"(-?\d{1,30})\.0+")


@dataclass(frozen=True)
class Question:
    row: int  # from 1, without a table's line of names
    where: str
    prompt: str
    cells: tuple[tuple[int, int], ...]  # the spans of the prompt that came from the table
    choices: tuple[str, ...]  # none if the answer is written
    answers: tuple[str, ...]  # each is right


class Questions(NamedTuple):
    shots: list[Question]
    scored: list[Question]


def read_questions(task: TaskSection) -> Questions:
    """A fault is a `KeyProblem` of the task's key that it concerns."""
    assert task.data is not None
    path = user_path(task.data)
    if not path.is_file():
        raise KeyProblem("data", f"there is no file {path}. Check the path.")
    stat = path.stat()
    return _questions(task, path.absolute(), stat.st_ino, stat.st_size, stat.st_mtime_ns)


def folded(text: str) -> str:
    """Without what people do not mean by an answer: its case, its spacing and a full stop."""
    text = " ".join(unicodedata.normalize("NFC", text.translate(_FULL_WIDTH)).casefold().split())
    text = text.removesuffix(".").removesuffix("\N{IDEOGRAPHIC FULL STOP}") or text
    return whole[1] if (whole := _NUMBER.fullmatch(text)) else text


@lru_cache(8)
def _questions(task: TaskSection, *_stamp: object) -> Questions:
    """Planning asks for them once for each job."""
    path = user_path(task.data or "")
    with of_key("data"):
        rows = list(_read(task, path))
    if not rows:
        raise KeyProblem("data", f"{path} has no rows. Add some below the columns' names.")
    if task.choices is not None:
        rows = _with_chosen_answers(rows, path)
    shots = _shots(rows, task.shots or 0)
    shown = {(shot.prompt, shot.choices) for shot in shots}
    scored = [row for row in rows if (row.prompt, row.choices) not in shown]
    if not scored:
        raise KeyProblem("shots", f"they take all of {path}, and leave no row to score. Use fewer.")
    if task.limit and task.limit < len(scored):
        # Not the first, since a table is often sorted by its label.
        draw = random.Random(0)
        scored = sorted(scored, key=lambda _: draw.random())[: task.limit]
    return Questions(shots, sorted(scored, key=lambda one: one.row))


def _shots(rows: list[Question], count: int) -> list[Question]:
    """The first rows. Where all have the same choices, the labels take turns."""
    if len({row.choices for row in rows}) > 1 or not rows[0].choices:
        return rows[:count]
    by_label = defaultdict(list)
    for row in rows:
        by_label[row.answers].append(row)
    return [row for row in chain(*zip_longest(*by_label.values())) if row][:count]


def _read(task: TaskSection, path: Path) -> Iterator[Question]:
    if (reader := READERS.get(suffix_of(path))) is None:
        raise AssayError(f"{path} is no table that can be read. Save it as {either(READERS)}.")
    asked, answer = columns_in(task.prompt or ""), _column(task.answer or "")
    if answer.lower() in map(str.lower, asked):
        raise KeyProblem("prompt", f"{{{answer}}} gives the answer away. Remove it.")
    for number, (where, row) in enumerate(reader(path, [n.lower() for n in (*asked, answer)]), 1):
        if number > MOST_ROWS:
            raise AssayError(f"{path} has over {MOST_ROWS:,} rows. Name a file with a sample.")
        if not isinstance(row, dict):
            raise AssayError(f"{path}: {where} has no columns. Write each row as a JSON object.")
        if any(map(_text, row.values())):
            yield _question(task, _Row(row, f"{path}: {where}"), number, where)


def _column(typed: str) -> str:
    """A key that names one column may have it in braces too."""
    return typed.strip().removeprefix("{").removesuffix("}").strip()


class _Row(NamedTuple):
    values: dict[str, Any]
    place: str

    def value(self, key: str, column: str) -> Any:
        for name in (column, *self.values):
            if name in self.values and name.strip().lower() == column.lower():
                return self.values[name]
        braces = " For a brace as text, write it twice." if key == "prompt" else ""
        raise KeyProblem(
            key,
            f"{self.place} has no column {column!r:.80}. {suggest(column, self.values):.300}"
            + braces,
        )

    def fault(self, key: str, why: str) -> KeyProblem:
        return KeyProblem(key, f"{self.place} {why}, or remove the row.")


def _question(task: TaskSection, row: _Row, number: int, where: str) -> Question:
    prompt, cells = "", list[tuple[int, int]]()
    for text, column in template_parts(task.prompt or ""):
        prompt += text
        if column is not None and (cell := _text(row.value("prompt", column))):
            cells.append((len(prompt), len(prompt) + len(cell)))
            prompt += cell
    label = row.value("answer", column := _column(task.answer or ""))
    answers = tuple(filter(None, map(_text, label if isinstance(label, list) else [label])))
    if not answers:
        raise row.fault("answer", f"has a blank {column}. Fill it in")
    if not cells:
        raise row.fault("prompt", "has nothing to put in the prompt. Fill it in")
    return Question(number, where, prompt, tuple(cells), _choices(task, row), answers)


def _choices(task: TaskSection, row: _Row) -> tuple[str, ...]:
    if task.choices is None:
        return ()
    if isinstance(task.choices, str):
        listed = row.value("choices", column := _column(task.choices))
        with suppress(ValueError, RecursionError, TypeError):
            listed = json.loads(listed)
        if not isinstance(listed, list):
            raise row.fault("choices", f'has no list in {column}. Write one, as ["a", "b"]')
        choices = list(map(_text, listed))
    else:
        choices = [
            fill(choice, lambda column: _text(row.value("choices", column))).strip()
            for choice in task.choices
        ]
    while choices and not choices[-1]:  # a row may have fewer than the others
        choices.pop()
    if len(choices) < 2 or not all(choices):
        raise row.fault("choices", "has a blank choice, or fewer than two. Fill them in")
    return tuple(choices)


def _text(value: Any) -> str:
    """pandas writes a missing text as NaN, and JSON can hold half of a surrogate pair."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return str(value).replace("\r\n", "\n").encode(errors="replace").decode().strip()


def _by_text(label: str, choices: Sequence[str]) -> str | None:
    same = (choice for choice in choices if folded(choice) == folded(label))
    return label if label in choices else next(same, None)


def _by_place(first: str) -> Callable[[str, Sequence[str]], str | None]:
    def chosen(label: str, choices: Sequence[str]) -> str | None:
        places = range(len(choices))
        names = [str(int(first) + n) if first.isdigit() else chr(ord(first) + n) for n in places]
        return dict(zip(names, choices, strict=True)).get(folded(label))

    return chosen


def _with_chosen_answers(rows: list[Question], path: Path) -> list[Question]:
    """A label is a choice's text, its number or its letter. All rows write it in one way."""
    fitting, misfits = [], []
    for reading in (_by_text, *map(_by_place, "01a")):
        read = list[Question]()
        for row in rows:
            answers = [reading(label, row.choices) for label in row.answers]
            if None in answers:
                misfits.append(row)
                break
            read.append(replace(row, answers=tuple(filter(None, answers))))
        else:
            if reading is _by_text:
                return read
            fitting.append(read)
    if len(fitting) > 1:
        raise KeyProblem(
            "answer",
            f"the labels of {path} could count the choices from 0 or from 1. "
            "Write each as the choice's text or letter.",
        )
    if not fitting:
        row = max(misfits, key=lambda one: one.row)  # of the way that holds longest
        raise KeyProblem(
            "answer",
            f"{path}: {row.where} has the label {', '.join(row.answers)!r:.80}, which is not "
            f"{either(map(repr, row.choices)):.300}. Correct the label, or add it to choices.",
        )
    return fitting[0]
