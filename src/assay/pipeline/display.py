"""What `assay run` shows while it runs: a live display on a terminal, and plain lines elsewhere.

Timed jobs run meanwhile, so one thread draws, once a second at most, and no event makes it.
"""

import io
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from queue import Queue
from typing import Any, NamedTuple, TextIO

from assay.pipeline.estimate import duration
from assay.pipeline.status import StageStatus

_LIVE_SECONDS = 1.0
_LINE_SECONDS, _LATER_LINE_SECONDS, _LATER = 30.0, 60.0, 300.0
_BAR = 20

_open: list["Display"] = []


class Snapshot(NamedTuple):
    stages: list[StageStatus]  # none while the run is being planned
    may_grow: bool = False  # by the jobs that a checkpoint adds
    is_queued: bool = False  # on a cluster, where the jobs' times do not add up to the run's

    @property
    def time_left(self) -> str:
        seconds = duration(sum(stage.seconds_left for stage in self.stages))
        return f"{'at least' if self.may_grow else 'about'} {seconds}{' of work' * self.is_queued}"

    @property
    def headline(self) -> str:
        if not self.stages:
            return "checking what has to run"
        done = sum(stage.counts["done"] for stage in self.stages)
        total = sum(stage.total for stage in self.stages)
        return f"{done}/{total} jobs{_trouble(*self.stages)}, {self.time_left} left"


class Display:
    """Plain lines. `snapshot` is called from a thread of its own, and holding `lock`."""

    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self.lock, self._snapshot, self._stream = threading.RLock(), snapshot, sys.stderr
        self._began, self._closed = time.monotonic(), threading.Event()
        self.last_words: Callable[[], str] = str
        _open.append(self)

    @property
    def clock(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        hours, minutes = divmod(minutes, 60)
        return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"

    def start(self) -> None:
        threading.Thread(target=self._keep_drawing, daemon=True).start()

    def say(self, text: str) -> None:
        """Lines that stay."""
        self.write("".join(f"{printable(line)}\n" for line in text.splitlines()))

    def write(self, lines: str) -> None:
        with self.lock, suppress(OSError):  # the run goes on when its reader has gone
            self._stream.write(lines)
            self._stream.flush()

    def close(self) -> None:
        with self.lock:
            if not self._closed.is_set():
                self._closed.set()
                _open.remove(self)
                self._take_down()
                self.say(self.last_words())

    def _keep_drawing(self) -> None:
        while not self._closed.wait(self._pause()):
            with self.lock, suppress(OSError):
                if not self._closed.is_set():
                    self._draw(self._snapshot())

    def _pause(self) -> float:
        return _LINE_SECONDS if time.monotonic() - self._began < _LATER else _LATER_LINE_SECONDS

    def _draw(self, now: Snapshot) -> None:
        running = [
            f"{stage.name} {_count(stage)}" + f" ({stage.doing[0]})" * bool(stage.doing[0])
            for stage in now.stages
            if stage.doing
        ]
        self.say("; ".join([f"[{self.clock}] {now.headline}", *running]))

    def _take_down(self) -> None:
        """Plain lines stay."""


class LiveDisplay(Display):
    """What the process prints meanwhile goes above it."""

    def __init__(self, snapshot: Callable[[], Snapshot], no_color: bool = False) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__(snapshot)
        self._console = Console(file=self._stream, no_color=no_color or None)
        # rich's own redirection would wrap the lines, and a table or a command must stay whole.
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._diverted: dict[str, _Above] = {}

    def start(self) -> None:
        with self.lock:
            self._live.start()
            self._console.show_cursor()  # or a run that is killed would leave it hidden
            for name in ("stdout", "stderr"):
                if (stream := getattr(sys, name)).isatty():
                    self._diverted[name] = _Above(self, stream)
                    setattr(sys, name, self._diverted[name])
        super().start()

    def write(self, lines: str) -> None:
        from rich.segment import Segment, Segments

        with self.lock, suppress(OSError):
            self._console.print(Segments([Segment(lines)]), crop=False)

    def _pause(self) -> float:
        return _LIVE_SECONDS

    def _draw(self, now: Snapshot) -> None:
        from rich.text import Text

        ascii_only, active = self._console.options.ascii_only, list[StageStatus]()
        others: dict[str, list[str]] = {"done": [], "waiting": []}
        for stage in now.stages:
            if stage.counts["done"] == stage.total:
                others["done"].append(stage.name)
            elif stage.counts["waiting"] == stage.total:
                others["waiting"].append(stage.name)
            else:
                active.append(stage)
        width = max((len(stage.name) for stage in active), default=0)
        lines = [Text(f"{self.clock}  {now.headline}", "bold")]
        for stage in active:
            full = _BAR * stage.counts["done"] // stage.total
            bar = "#-" if ascii_only else "━─"
            left = "" if stage.is_over else f", {duration(stage.seconds_left)} left"
            lines.append(
                Text.assemble(
                    f"  {stage.name:{width}}  ",
                    (bar[0] * full, "green"),
                    (bar[1] * (_BAR - full), "dim"),
                    f"  {_count(stage)}",
                    (_trouble(stage), "red"),
                    left,
                )
            )
            lines += [Text(f"    {printable(one)}", "cyan") for one in stage.doing if one]
        lines += [Text(f"  {k}: {', '.join(names)}", "dim") for k, names in others.items() if names]
        lines.append(Text())  # for the cursor, where an echoed ^C wraps no line
        overflow: Any = "crop" if ascii_only else "ellipsis"
        self._live.update(Text("\n", no_wrap=True, overflow=overflow).join(lines), refresh=True)

    def _take_down(self) -> None:
        with suppress(OSError):
            self._live.stop()
        for name, above in self._diverted.items():
            setattr(sys, name, above.release())


class _Above(io.TextIOBase):
    """Stands in for a stream, and hands each thread's whole lines to the display."""

    def __init__(self, display: Display, stream: TextIO) -> None:
        self._display, self._stream, self._is_released = display, stream, False
        self._begun: dict[int, str] = {}

    def write(self, text: str) -> int:
        with self._display.lock:
            if self._is_released:  # a library may have kept it
                return self._stream.write(text)
            thread = threading.get_ident()
            self._begun[thread] = self._begun.get(thread, "") + text
            if text.endswith("\n"):
                self._display.write(self._begun.pop(thread))
        return len(text)

    def release(self) -> TextIO:
        self._is_released = True
        self._stream.write("".join(self._begun.values()))
        return self._stream

    def isatty(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream.fileno()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding


def display_for(snapshot: Callable[[], Snapshot], no_color: bool) -> Display:
    if sys.stderr.isatty() and os.environ.get("TERM", "").lower() not in ("dumb", "unknown"):
        return LiveDisplay(snapshot, no_color)
    return Display(snapshot)


def close() -> None:
    """Take the display down, if there is one, once it has shown all that Snakemake has logged."""
    for display in list(_open):
        for handler in logging.getLogger("snakemake.logging").handlers:
            if isinstance(handler, QueueHandler) and isinstance(handler.queue, Queue):
                handler.queue.join()
        display.close()


def printable(line: str) -> str:
    """A log may quote a file's name, which must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in line)


def _count(stage: StageStatus) -> str:
    return f"{stage.counts['done']}/{stage.total}"


def _trouble(*stages: StageStatus) -> str:
    counts = {
        "failed": sum(stage.counts["failed"] for stage in stages),
        "cannot run": sum(stage.counts["blocked"] for stage in stages),
    }
    return "".join(f", {count} {what}" for what, count in counts.items() if count)
