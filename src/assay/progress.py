"""Progress lines for the logs of long jobs, which `assay run` reads back."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")

WARNING = "warning: "

_SECONDS_BETWEEN_LINES = 2.0
_NOTE = re.compile(r"^\d\d:\d\d:\d\d (.+?)(?:, about (\d+) s left)?\n", re.MULTILINE)
_TAIL_BYTES = 2048


class Note(NamedTuple):
    text: str = ""
    seconds_left: float = 0  # of the loop that it counts, which may not be the job's last


def note(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, flush=True)


def warn(message: str) -> None:
    """The job repeats such a line on the console when it ends."""
    print(f"{WARNING}{message}", flush=True)


def track(items: Sequence[Item], label: str) -> Iterator[Item]:
    """Yield `items`, with a line now and then that says how far the loop is."""
    start = last_line = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if done == len(items):
            note(f"{label}: {done}/{done} in {now - start:.1f} s")
        elif now - last_line >= _SECONDS_BETWEEN_LINES:
            left = (now - start) / done * (len(items) - done)
            note(f"{label}: {done}/{len(items)}, about {left:.0f} s left")
            last_line = now


def latest(log: Path) -> Note:
    """The last whole line that `note` wrote, if it is near the log's end."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            notes = _NOTE.findall(file.read(_TAIL_BYTES).decode("utf-8", "replace"))
    except OSError:
        return Note()
    return Note(notes[-1][0], float(notes[-1][1] or 0)) if notes else Note()
