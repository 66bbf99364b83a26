"""What a model answered to a task."""

from assay.records import Fields, ModelRecord


class ScoredRow(Fields):
    row: int
    answer: str
    score: float | None = None  # from 0 to 1, if the task's score is the mean of its rows'
    # Only the original model's record has these, which are the same for all of its variants.
    prompt: str | None = None
    expected: str | None = None


class TaskScores(Fields):
    metric: str
    score: float  # higher is better
    rows: list[ScoredRow]
    # If the score is no mean: what it is without each group of rows, for a jackknife.
    left_out: list[float] | None = None
    has_answers: bool = True  # a perplexity has none

    def without_questions(self) -> "TaskScores":
        rows = [ScoredRow(row=one.row, answer=one.answer, score=one.score) for one in self.rows]
        return self.model_copy(update={"rows": rows})


class TaskRecord(ModelRecord):
    kind: str = "task"
    device: str
    scores: TaskScores
