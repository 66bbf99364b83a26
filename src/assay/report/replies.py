"""What each variant made of the config's prompts, arranged to be read side by side."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from assay.artifact import Record
from assay.config import Config
from assay.report.grid import Subject, answering
from assay.report.rows import Failures, load
from assay.texts.documents import Document
from assay.texts.prompts import as_text, report_prompts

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
