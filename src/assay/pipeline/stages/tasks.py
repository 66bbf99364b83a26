"""The tasks' answers: each variant's, and the original model's."""

from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from assay import artifact, layout
from assay.config import Settings
from assay.config.base import KeyProblem
from assay.config.tasks import TaskSection
from assay.config.text import user_path
from assay.measure.task_records import TaskRecord
from assay.model.outline import Outline
from assay.pipeline import STEP, Form, Imports, Slot, Stage, Work
from assay.pipeline.stages.measurements import Measurement
from assay.pipeline.stages.variants import installed
from assay.sources.files import runs_own_code
from assay.sources.harness_files import task_files
from assay.sources.task_rows import read_questions

_CHARACTERS_PER_TOKEN, _TEMPLATE_TOKENS = 3, 40
_HARNESS_ROWS, _HARNESS_TOKENS, _HARNESS_LENGTH = 5000, 200, 2048  # unknown until it is loaded


class OfTask(Stage):
    form: ClassVar[Form] = "record"
    record = TaskRecord

    @property
    def task(self) -> TaskSection:
        return self.config.tasks[self.wildcards["task"]]

    def asked(self) -> Any:
        """The task's part of the key. Its files count by their content, not by their place."""
        keys = self.task.model_dump(exclude={"data", "include_path"}, exclude_none=True)
        return [keys, self.task.lm_eval and installed("lm-eval")]

    def files(self) -> list[Path]:
        return task_files(self.task) if self.task.data is None else [user_path(self.task.data)]

    def size(self, outline: Outline) -> tuple[int, float]:
        """About the longest text, and the tokens of all, as `Work` counts them."""
        task = self.task
        if task.lm_eval is None:
            with suppress(KeyProblem):  # which preflight reports
                shots, rows = read_questions(task)
                shared = len(task.system or "") + sum(len(shot.prompt) for shot in shots)
                own = [len(row.prompt) + sum(map(len, row.choices)) for row in rows]
                length = (shared + max(own)) // _CHARACTERS_PER_TOKEN + _TEMPLATE_TOKENS
                steps = task.most_new_tokens if task.choices is None else 1
                tokens = sum(own) / _CHARACTERS_PER_TOKEN + len(rows) * steps * STEP
                return min(length, outline.context), length + tokens
        tokens = (task.limit or _HARNESS_ROWS) * _HARNESS_TOKENS
        return min(_HARNESS_LENGTH, outline.context), tokens


class TaskOriginal(OfTask):
    """Have the original model answer a task, in transformers and fp32."""

    name, pattern = "task_original", layout.TASK_ORIGINAL
    log_pattern = "{model}/tasks/{task}/_original.log"
    imports, modules, threads = "torch", ("assay.runtimes.pytorch.run",), None

    def settings(self) -> Any:
        return self.asked()

    @property
    def device(self) -> str:
        return self.config.parity.reference_device

    def work(self, outline: Outline) -> Work:
        length, tokens = self.size(outline)
        return Work(4 * (outline.parameters + outline.cached(length)), 0, tokens)

    def run(self, output: Path, slot: Slot) -> None:
        from assay.measure.tasks import write_original

        write_original(self.source, self.task, slot.device, slot.threads, output)


class Task(OfTask, Measurement):
    """Have a variant answer a task."""

    name, pattern = "task", layout.TASK
    log_pattern = "{model}/tasks/{task}/{variant}/{device}/{settings}.log"

    @property
    def original(self) -> Stage:
        return self.of(layout.TASK_ORIGINAL, model=self.config.reference_of(self.model))

    @property
    def is_original(self) -> bool:
        """Whether it is the same model in the same code, so that the answers need no repeat."""
        is_same = self.runtime.is_baseline and self.variant.precision == "fp32"
        return is_same and self.original.model == self.model and self.chosen == Settings()

    def inputs(self) -> dict[str, Stage]:
        """A result is held against the original's, so asking for one makes both."""
        return super().inputs() | {"source": self.of(layout.SOURCE), "original": self.original}

    @property
    def unkeyed(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.is_original else ("original",)

    def settings(self) -> Any:
        return [super().settings(), self.asked()]

    @property
    def imports(self) -> Imports:
        needs_torch = super().imports == "torch" or runs_own_code(self.source)
        return "torch" if needs_torch or self.task.lm_eval else "tokenizer"

    def work(self, outline: Outline) -> Work:
        length, tokens = self.size(outline)
        return Work(self.host_bytes(outline, 1, length), 0, tokens)

    def run(self, output: Path, slot: Slot) -> None:
        from assay.measure.tasks import score_variant

        original = TaskRecord.read(self.original.output) if self.is_original else None
        if original and original.device == self.device:
            scores = original.scores
        else:
            how = self.device, slot.threads, self.chosen
            scores = score_variant(self.folder, self.source, self.task, *how)
        origin = artifact.origin(self.folder)
        TaskRecord(**origin, device=self.device, scores=scores.without_questions()).write(output)
