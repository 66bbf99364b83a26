"""torch's profiler. Its operators nest, so each has a time of its own as well."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from assay.runtimes import profiling
from assay.runtimes.profiling import Span, Step, timed

_STEP = "llm-assay step"


class Profiler(profiling.Profiler):
    def __init__(self, session: Any) -> None:
        pass

    def record(self, step: Callable[[], object], times: int) -> list[Step]:
        with profile(activities=[ProfilerActivity.CPU]) as recording:
            steps = [timed(record_function(_STEP)(step)) for _ in range(times)]
        roots = [event for event in recording.events() if event.name == _STEP]
        for recorded, root in zip(steps, roots, strict=True):
            recorded.spans = list(_within(root, root.time_range.start))
        return steps


def _within(parent: Any, origin_us: float) -> Iterator[Span]:
    for event in parent.cpu_children:
        start_us = event.time_range.start - origin_us
        yield Span(
            event.name, event.name, start_us, event.cpu_time_total, event.self_cpu_time_total
        )
        yield from _within(event, origin_us)
