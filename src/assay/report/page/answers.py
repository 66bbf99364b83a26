"""What the variants said: their replies to the prompts, and the task answers that changed."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace

from assay import layout
from assay.config import Config
from assay.records import AnsweredPrompt, AnswersRecord, SkippedPrompt
from assay.report.grid import Subject, answering, subjects
from assay.report.stored import Failures, Missing, load
from assay.report.tasks import ChangedAnswer, TaskResult, changed_answers, task_result
from assay.runtimes import runtime_named
from assay.sources.documents import Document, as_text, report_prompts

MOST_CHANGES = 25  # listed for one variant and task
MOST_CHANGES_IN_ALL = 1000
_MOST_CHARACTERS = 320
_ENDINGS = {"length": "cut at the token limit", "context": "cut at the model's context"}


@dataclass(frozen=True)
class Reply:
    subject: Subject
    text: str = ""
    departure: str = ""  # the rest of the text, from where it differs from the baseline's
    remark: str = ""
    problem: str = ""


@dataclass(frozen=True)
class Changes:
    """How one variant did at one task."""

    subject: Subject
    result: TaskResult | Missing
    listed: list[ChangedAnswer]  # the first few
    files: tuple[str, str]  # with all of its answers, and all of the original's


def changes(config: Config, failures: Failures) -> dict[str, list[Changes]]:
    """By task. Settings that change speed alone give the same answers, which are listed once."""
    distinct: dict[object, Subject] = {}
    for subject in subjects(config):
        distinct.setdefault(subject.parity, subject)
    results = [
        (task, subject, task_result(config, subject, task, failures))
        for task in config.tasks
        for subject in distinct.values()
    ]
    changed = sum(isinstance(found, TaskResult) and found.changed > 0 for *_, found in results)
    most = min(MOST_CHANGES, max(1, MOST_CHANGES_IN_ALL // max(changed, 1)))
    by_task: dict[str, list[Changes]] = defaultdict(list)
    for task, subject, found in results:
        has_any = isinstance(found, TaskResult) and found.changed
        listed = changed_answers(config, subject, task, failures)[:most] if has_any else []
        names = subject.names | {"task": task, "settings": subject.settings.for_parity.id}
        original = layout.TASK_ORIGINAL.format(model=config.reference_of(subject.model), task=task)
        files = layout.TASK.format(**names), original
        by_task[task].append(Changes(subject, found, list(map(_shortened, listed)), files))
    return by_task


def _shortened(change: ChangedAnswer) -> ChangedAnswer:
    """Both ends of a long text stay, since a prompt often ends with its question."""
    half = _MOST_CHARACTERS // 2
    long = {
        name: f"{text[:half]} [\u2026] {text[-half:]}"
        for name, text in vars(change).items()
        if isinstance(text, str) and len(text) > _MOST_CHARACTERS
    }
    return replace(change, **long)  # type: ignore[arg-type]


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
