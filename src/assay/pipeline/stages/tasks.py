"""The tasks' answers: each variant's, and the original model's."""

from assay.config import Config


def check_tasks(config: Config, where: str) -> None:
    """Before any job starts."""
