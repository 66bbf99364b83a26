"""A job's record, or why there is none."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from assay.config.text import without_folders
from assay.errors import AssayError
from assay.records import FailedRecord, Record, SkippedRecord

Kind = TypeVar("Kind", bound=Record)
Status = Literal["ok", "skipped", "over_limit", "error"]
# Why each of these files was not made. One that lies on disk is from an earlier config.
Failures = Mapping[Path, str]


@dataclass(frozen=True)
class Missing:
    """Why there is no result."""

    status: Status
    reason: str


def load(kind: type[Kind], path: Path, failures: Failures) -> Kind | Missing:
    """The logs keep the folders that a reason leaves out."""
    try:
        found = FailedRecord(error=failures[path]) if path in failures else kind.outcome(path)
    except AssayError as error:
        found = FailedRecord(error=str(error))
    if isinstance(found, FailedRecord):
        return Missing("error", without_folders(found.error))
    if isinstance(found, SkippedRecord):
        return Missing("skipped", without_folders(found.skipped))
    return found
