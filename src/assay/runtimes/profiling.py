"""What each runtime's profiler gives: the steps of a phase, and the operators within each."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Span:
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


class Profiler(ABC):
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
