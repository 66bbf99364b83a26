"""A profile as files: a table of operators, a table of memory, and a trace that Perfetto opens."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from assay.artifact import write_csv

Steps = list[dict[str, Any]]

OPERATOR_COLUMNS = ("phase", "operator", "calls_per_step", "ms_per_step", "percent")
MEMORY_COLUMNS = ("time_ms", "phase", "memory_mb")
OUTSIDE = "(outside operators)"


def write_profile(phases: dict[str, Steps], memory: list[dict[str, Any]], folder: Path) -> None:
    operators = [row for phase, steps in phases.items() for row in _operators(phase, steps)]
    write_csv(operators, OPERATOR_COLUMNS, folder / "operators.csv")
    write_csv(memory, MEMORY_COLUMNS, folder / "memory.csv")
    trace = {"displayTimeUnit": "ms", "traceEvents": _events(phases)}
    (folder / "trace.json").write_text(json.dumps(trace), encoding="utf-8")


def _operators(phase: str, steps: Steps) -> list[dict[str, Any]]:
    whole_us = sum(step["duration_us"] for step in steps)
    spans = [span for step in steps for span in step["spans"]]
    calls, own_us = Counter(span["operator"] for span in spans), Counter[str]()
    for span in spans:
        own_us[span["operator"]] += span["own_us"]
    own_us[OUTSIDE] = max(whole_us - own_us.total(), 0)
    return [
        {
            "phase": phase,
            "operator": operator,
            "calls_per_step": calls[operator] / len(steps) or None,
            "ms_per_step": us / len(steps) / 1000,
            "percent": us / own_us.total() * 100,
        }
        for operator, us in own_us.most_common()
    ]


def _events(phases: dict[str, Steps]) -> list[dict[str, Any]]:
    """Steps on one track and operators on another, since their clocks need not agree exactly."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}}
        for track, name in ((1, "steps"), (2, "operators"))
    ]

    def add(track: int, name: str, phase: str, start: float, duration: float, **args: str) -> None:
        start, end = round(start), round(start + duration)  # whole, so that no two ends cross
        place = {"ph": "X", "pid": 1, "tid": track, "ts": start, "dur": end - start}
        events.append(place | {"name": name, "cat": phase, "args": args})

    clock = 0.0  # the steps go end to end, without the profiler's own work between them
    for phase, steps in phases.items():
        for step in steps:
            add(1, phase, phase, clock, step["duration_us"])
            for span in step["spans"]:
                start = clock + span["start_us"]
                add(2, span["operator"], phase, start, span["duration_us"], node=span["name"])
            ends = [span["start_us"] + span["duration_us"] for span in step["spans"]]
            clock += max([step["duration_us"], *ends])
    return events
