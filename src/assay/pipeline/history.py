"""Each run's tables, kept for `assay compare`."""

from pathlib import Path


def keep(tables: list[Path]) -> None:
    """At the end of a run."""
