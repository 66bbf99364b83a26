"""Where a trial's time and memory go. Each is taken in a run of its own, and neither is timed.

A profile is a table of operators, a table of memory, and a trace that Perfetto opens.
"""

import json
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from assay import artifact
from assay.errors import AssayError
from assay.generate.loop import generate
from assay.measure.trial import Trial, conditions, in_fresh_process, scratch_for
from assay.progress import note
from assay.records import ProfileManifest
from assay.runtimes import runtime_of
from assay.session import Step

Phases = dict[str, list[Step]]

OUTSIDE = "(outside operators)"
_SAMPLE_EVERY_S = 0.005


def profile(trial: Trial, output: Path) -> None:
    if trial.settings.speculate:
        raise AssayError("a profile shows steps of one token. Ask for one without speculate.")
    if obstacle := trial.obstacle():
        raise AssayError(f"{obstacle} Ask for a point that fits.")
    artifact.verify(trial.variant)
    with scratch_for(trial) as scratch:
        note("memory")
        memory = sample_memory(trial, scratch)
        note("operators")
        phases, settings = in_fresh_process(profile_operators, trial, scratch)
    manifest = ProfileManifest(
        **artifact.origin(trial.variant),
        settings=trial.point.model_dump() | trial.settings.chosen,
        **dict(conditions(trial.variant, trial.point.device, trial.threads, settings)),
    )
    operators = [row for phase, steps in phases.items() for row in _operators(phase, steps)]
    trace = {"displayTimeUnit": "ms", "traceEvents": _events(phases)}
    with artifact.create(output, manifest, runtime_of(trial.variant).libraries) as folder:
        artifact.write_csv(operators, list(operators[0]), folder / "operators.csv")
        artifact.write_csv(memory, list(memory[0]), folder / "memory.csv")
        (folder / "trace.json").write_text(json.dumps(trace), encoding="utf-8")


def profile_operators(trial: Trial, scratch: Path) -> tuple[Phases, dict[str, str]]:
    """The steps of one generation, after a short one to warm up, and the session's settings."""
    session, prompts = trial.open(scratch, profile=True), trial.prompts()
    profiler = runtime_of(trial.variant).profiler(session)
    for tokens in (1, trial.point.new_tokens - 1):
        session.reset()
        step = generate(session, prompts).__next__
        phases = {"prompt": profiler.record(step, 1), "token": profiler.record(step, tokens)}
    profiler.finish()
    return phases, session.describe()


def sample_memory(trial: Trial, scratch: Path) -> list[dict[str, Any]]:
    """Resident memory from a process's start to its last token, with no profiler in it."""
    samples: list[tuple[float, int]] = []

    def watch(pid: int) -> None:
        with suppress(psutil.Error):
            samples.append((time.time(), psutil.Process(pid).memory_info().rss))
        time.sleep(_SAMPLE_EVERY_S)

    start = time.time()
    ends = in_fresh_process(mark_phases, trial, scratch, watch)
    # A phase may be shorter than the gap between two samples, so each has one from its own end.
    samples += ends.values()
    return [
        {
            "time_ms": (at - start) * 1000,
            "phase": next(phase for phase, (end, _) in ends.items() if at <= end),
            "memory_mb": resident / 1e6,
        }
        for at, resident in sorted(samples)
        if at <= ends["token"][0]
    ]


def mark_phases(trial: Trial, scratch: Path) -> dict[str, tuple[float, int]]:
    """When each phase ended, and the resident bytes then."""

    def now() -> tuple[float, int]:
        return time.time(), psutil.Process().memory_info().rss

    ends = {"import": now()}
    steps = generate(trial.open(scratch), trial.prompts())
    ends["load"] = now()
    next(steps)
    ends["prompt"] = now()
    for _ in range(trial.point.new_tokens - 1):
        next(steps)
    return ends | {"token": now()}


def _operators(phase: str, steps: list[Step]) -> list[dict[str, Any]]:
    whole_us = sum(step.duration_us for step in steps)
    spans = [span for step in steps for span in step.spans]
    calls, own_us = Counter(span.operator for span in spans), defaultdict[str, float](float)
    for span in spans:
        own_us[span.operator] += span.own_us
    own_us[OUTSIDE] = max(whole_us - sum(own_us.values()), 0)
    return [
        {
            "phase": phase,
            "operator": operator,
            "calls_per_step": calls[operator] / len(steps) or None,
            "ms_per_step": us / len(steps) / 1000,
            "percent": us / sum(own_us.values()) * 100,
        }
        for operator, us in sorted(own_us.items(), key=lambda item: -item[1])
    ]


def _events(phases: Phases) -> list[dict[str, Any]]:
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
            add(1, phase, phase, clock, step.duration_us)
            for span in step.spans:
                start = clock + span.start_us
                add(2, span.operator, phase, start, span.duration_us, node=span.name)
            ends = [span.start_us + span.duration_us for span in step.spans]
            clock += max([step.duration_us, *ends])
    return events
