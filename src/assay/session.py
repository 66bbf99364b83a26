"""The one way to run a variant. Parity, timing and generation are written against it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from assay.config import Settings
from assay.errors import AssayError

Rows = Sequence[Sequence[int]]
Logits = NDArray[np.float32]

_LEAST_ROOM = 32


@dataclass(frozen=True)
class SessionSettings:
    device: str
    threads: int
    capacity: int  # the most tokens that a row may hold; it also chooses the rotary frequencies
    chosen: Settings = field(default_factory=Settings)  # its `threads` is resolved above
    scratch: Path | None = None  # for a compiled model's cache, or a profile
    profile: bool = False
    fixed_shapes: bool = False  # every text has one batch size and length, as in a benchmark


class Session(ABC):
    """A loaded model and its cache. Callers pass rows without padding; each runtime pads."""

    def __init__(self, settings: SessionSettings) -> None:
        self.capacity = settings.capacity
        self.span = settings.capacity  # how many of them a token sees; fewer if the cache rolls
        self.speculates = bool(settings.chosen.speculate)  # so it wants every position's logits
        self.lengths: list[int] = []  # tokens cached per row; empty after a reset
        self.load_times: dict[str, float] = {}  # `read_ms` and `compile_ms`, if they are apart
        self.processes: list[int] = []  # others that hold a part of the model
        self.native_calls, self.native_s = 0, 0.0  # into a runtime that runs a whole graph

    def feed(self, rows: Rows) -> Logits:
        """Append `rows` to the cache and return each row's last logits, `[batch, vocabulary]`.

        The array is valid until the next call.
        """
        return self._feed(rows, all_positions=False)[:, 0]

    def feed_all(self, rows: Rows) -> list[Logits]:
        """Append `rows` to the cache and return `[len(row), vocabulary]` logits for each."""
        logits = self._feed(rows, all_positions=True)
        return [self._unpad(padded, len(row)) for padded, row in zip(logits, rows, strict=True)]

    def prepare(self, batch: int, length: int = 0) -> None:  # noqa: B027  (most have nothing to do)
        """Do now what the first steps at this batch size would otherwise have to do once.

        The cache gets room for `length` tokens in each row. Past that, it grows as it is fed.
        """

    def reset(self) -> None:
        """Empty the cache. The next call may have another batch size."""
        self.lengths = []

    @property
    def can_truncate(self) -> bool:
        """Whether it can now forget some of its last tokens."""
        return True

    def truncate(self, length: int) -> None:
        """Keep at most the first `length` tokens of each row."""
        if length <= 0:
            self.reset()
        else:
            self.lengths = [min(cached, length) for cached in self.lengths]

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The settings in force. `compute` is the precision that matmuls really run in.

        `device_name` is there for an accelerator that NVML does not know.
        """

    def kernels(self) -> dict[str, int]:
        """Counts of the compiled model's kernels, where the runtime chooses them on loading."""
        return {}

    @abstractmethod
    def _run(self, rows: Rows, past: list[int], all_positions: bool) -> Logits:
        """Logits as `[batch, longest row or 1, vocabulary]`, after `past` tokens per row."""

    @abstractmethod
    def _unpad(self, logits: Logits, length: int) -> Logits:
        """The positions of one padded row that belong to its `length` tokens."""

    def _room_for(self, length: int) -> int:
        """The slots of a cache that grows to hold `length` tokens. Doubling keeps copies rare."""
        return min(self.capacity, max(_LEAST_ROOM, 1 << (length - 1).bit_length()))

    def _count_call(self, start: float) -> None:
        """After a call into the runtime that began at `start`, by `time.perf_counter`."""
        self.native_s += time.perf_counter() - start
        self.native_calls += 1

    def _feed(self, rows: Rows, all_positions: bool) -> Logits:
        past = self.lengths or [0] * len(rows)
        if len(rows) != len(past):
            raise ValueError(f"got {len(rows)} rows for a cache of {len(past)}; reset first")
        if not rows or not all(map(len, rows)):
            raise ValueError("every row needs at least one token")
        lengths = [cached + len(row) for cached, row in zip(past, rows, strict=True)]
        if max(lengths) > self.capacity:
            raise AssayError(
                f"{max(lengths)} tokens do not fit the session's capacity of {self.capacity}. "
                "Truncate it, or open it with more."
            )
        logits = self._run(rows, past, all_positions)
        self.lengths = lengths
        return logits


@dataclass(frozen=True)
class Span:
    """An operator within a profiled step."""

    name: str
    operator: str
    start_us: float  # after its step's start
    duration_us: float
    own_us: float  # without the spans within it


@dataclass
class Step:
    start_us: float
    duration_us: float
    spans: list[Span] = field(default_factory=list)


class BaseProfiler(ABC):
    """It must see every step of its session, which was opened with `profile`."""

    @abstractmethod
    def record(self, step: Callable[[], object], times: int) -> list[Step]:
        """Run one phase. The steps have their spans after `finish`."""

    def finish(self) -> None:  # noqa: B027  (most profilers have their spans at once)
        pass


def timed(step: Callable[[], object]) -> Step:
    start = time.perf_counter()
    step()
    return Step(start * 1e6, (time.perf_counter() - start) * 1e6)
