"""Where a trial's time and memory go. Each is taken in a run of its own, and neither is timed."""

import time
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from assay.generate.loop import generate
from assay.measure.trial import Trial
from assay.measure.worker import in_fresh_process
from assay.runtimes import runtime_of

_SAMPLE_EVERY_S = 0.005


def profile_operators(trial: Trial, scratch: Path) -> dict[str, Any]:
    """The steps of one generation with their operators, after a short one to warm up."""
    session, prompts = trial.open(scratch, profile=True), trial.prompts()
    profiler = import_module(runtime_of(trial.variant).module("run")).Profiler(session)
    for tokens in (1, trial.point.new_tokens - 1):
        session.reset()
        step = generate(session, prompts).__next__
        phases = {"prompt": profiler.record(step, 1), "token": profiler.record(step, tokens)}
    profiler.finish()
    steps = {phase: list(map(asdict, steps)) for phase, steps in phases.items()}
    return {"phases": steps, "runtime_settings": session.describe()}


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
    samples += [(at, resident) for at, resident in ends.values()]
    return [
        {
            "time_ms": (at - start) * 1000,
            "phase": next(phase for phase, (end, _) in ends.items() if at <= end),
            "memory_mb": resident / 1e6,
        }
        for at, resident in sorted(samples)
        if at <= ends["token"][0]
    ]


def mark_phases(trial: Trial, scratch: Path) -> dict[str, Any]:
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
