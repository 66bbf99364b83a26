"""OpenVINO's counters. They hold each node's mean over all calls so far, and no start times."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from assay.runtimes import profiling
from assay.runtimes.profiling import Span, Step, timed


class Profiler(profiling.Profiler):
    def __init__(self, session: Any) -> None:
        self._session = session
        # By compiled model, of which a session with a static step has two.
        self._calls: Counter[int] = Counter()
        self._totals_us: defaultdict[int, dict[str, float]] = defaultdict(dict)

    def record(self, step: Callable[[], object], times: int) -> list[Step]:
        """Each step gets the phase's mean for each node, with the nodes laid end to end."""
        steps = [timed(step) for _ in range(times)]
        request = self._session.request
        model = id(request) if self._session.describe()["static_step"] == "true" else 0
        self._calls[model] += times
        totals, spans, start = self._totals_us[model], [], 0.0
        for node in request.profiling_info:
            total = node.real_time.total_seconds() * 1e6 * self._calls[model]
            mean = (total - totals.get(node.node_name, 0)) / times
            totals[node.node_name] = total
            if mean > 0:
                spans.append(Span(node.node_name, node.node_type, start, mean, mean))
                start += mean
        for recorded in steps:
            recorded.spans = spans
        return steps
