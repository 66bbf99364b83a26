"""A task: labelled rows that every variant is scored on."""

from assay.config.base import Section


class TaskSection(Section):
    data: str | None = None
    prompt: str | None = None
    answer: str | None = None
    choices: tuple[str, ...] | None = None
    lm_eval: str | None = None
