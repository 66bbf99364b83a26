"""Progress lines for the logs of long jobs."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

WARNING = "warning: "

_SECONDS_BETWEEN_LINES = 2.0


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
