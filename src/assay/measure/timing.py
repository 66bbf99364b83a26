"""Timing one grid point, in the same way for every runtime."""

from __future__ import annotations

import gc
import time
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import TYPE_CHECKING

from assay import artifact
from assay.config import Point
from assay.errors import AssayError
from assay.generate.lookup import Drafter
from assay.generate.loop import drafter_for, generate
from assay.measure.machine import peak_memory_mb
from assay.measure.noise import MARGIN, Neighbours, is_steady
from assay.measure.trial import Trial, conditions, gpus_for, in_fresh_process, scratch_for
from assay.progress import note
from assay.records import BenchmarkRecord, SkippedRecord, TimedRun, TimingFigures

if TYPE_CHECKING:
    from assay.session import Rows, Session

_LEAST_RUNS, _STEADY_RUNS, _MOST_RUNS = 2, 4, 50
_OF_THE_PROCESS = ("load_ms", "read_ms", "compile_ms", "peak_memory_mb", "gpu_memory_mb")


def benchmark(trial: Trial, output: Path) -> None:
    if obstacle := trial.obstacle():
        origin = artifact.origin(trial.variant)
        about = {"kind": "benchmark", **origin, "point": trial.point.model_dump()}
        SkippedRecord.model_validate(about | {"skipped": obstacle}).write(output)
        return
    time_point(trial).write(output)


def time_point(trial: Trial, verifies: bool = True) -> BenchmarkRecord:
    if verifies:
        artifact.verify(trial.variant)  # which also has every variant load from the page cache
    with scratch_for(trial) as scratch:
        return in_fresh_process(time_trial, trial, scratch)


def time_trial(trial: Trial, scratch: Path) -> BenchmarkRecord:
    """For a fresh process, since the peak memory is the process's."""
    gpus = [gpu for gpu in gpus_for(trial.variant, trial.point.device) if gpu.own_bytes]
    idle = sum(gpu.used_bytes() for gpu in gpus)
    start = time.perf_counter()
    session = trial.open(scratch)
    load_times = {"load_ms": (time.perf_counter() - start) * 1000, **session.load_times}
    if trial.settings.model_cache and session.describe()["model_cache"] != "true":
        raise AssayError(
            "the runtime did not load this model from its cache. Leave model_cache out."
        )
    runs, is_disturbed = time_undisturbed(session, trial)
    memory = {"peak_memory_mb": peak_memory_mb() + sum(map(peak_memory_mb, session.processes))}
    if gpus:  # no runtime's allocator gives memory back, so what it holds now is its peak
        memory["gpu_memory_mb"] = (sum(gpu.used_bytes() for gpu in gpus) - idle) / 1e6
    figures = summarize(runs, trial.point).model_copy(update=load_times | memory)
    origin = artifact.origin(trial.variant)
    under = dict(conditions(trial.variant, trial.point.device, trial.threads, session.describe()))
    return BenchmarkRecord(
        **origin,
        point=trial.point,
        figures=figures,
        samples=runs,
        is_disturbed=is_disturbed,
        **under,
    )


def time_undisturbed(session: Session, trial: Trial) -> tuple[list[TimedRun], bool]:
    """The least disturbed of the attempts, and whether even that one was."""
    point, prompts, attempts = trial.point, trial.prompts(), []
    for _ in range(trial.attempts):
        neighbours = Neighbours(trial.threads)
        runs = time_runs(session, point, prompts, trial.budget_s)
        # Jobs on other GPUs run meanwhile, and a split model has processes of its own.
        excess = neighbours.excess() if point.device == "cpu" and not session.processes else 0
        attempts.append((excess, runs))
        if excess <= 0:
            break
        note(f"other programs took {excess:.1f} cores too many")
        point = point.model_copy(update={"warmup": 0})
    excess, runs = min(attempts, key=lambda attempt: attempt[0])
    return runs, excess > 0


def time_runs(session: Session, point: Point, prompts: Rows, budget_s: float = 0) -> list[TimedRun]:
    """Greedy generation of exactly `new_tokens`."""
    once = partial(_time_once, session, prompts, point.new_tokens, drafter_for(session))
    warmups = [once() for _ in range(point.warmup)]
    runs = [once() for _ in range(point.runs or 1)]
    if point.runs is None:
        # A warm-up that was as fast as the run after it warmed nothing, and a long one is a sample.
        is_long = runs[0].first_token_s + runs[0].decode_s > budget_s / _LEAST_RUNS
        runs = [one for one in warmups[-1:] if is_long and _agree(one, runs[0])] + runs
        while not _are_enough(runs, budget_s):
            runs.append(once())
    note(f"timed {len(runs)} runs")
    return runs


def _agree(warmup: TimedRun, run: TimedRun) -> bool:
    pairs = (warmup.first_token_s, run.first_token_s), (warmup.decode_s, run.decode_s)
    return all(early < (1 + MARGIN) * late for early, late in pairs)


def _are_enough(runs: list[TimedRun], budget_s: float) -> bool:
    firsts, rests = [run.first_token_s for run in runs], [run.decode_s for run in runs]
    if len(runs) >= _STEADY_RUNS and is_steady(firsts) and is_steady(rests):
        return True
    return len(runs) >= _MOST_RUNS or (len(runs) >= _LEAST_RUNS and sum(firsts + rests) >= budget_s)


def _time_once(
    session: Session, prompts: Rows, new_tokens: int, drafter: Drafter | None
) -> TimedRun:
    session.reset()
    gc.collect()  # so that loading's garbage is not collected on the clock
    steps = generate(session, prompts, drafter=drafter)
    cpu, start = time.process_time(), time.perf_counter()
    next(steps)
    first, native = time.perf_counter(), session.native_s
    for _ in range(new_tokens - 1):
        next(steps)
    return TimedRun(
        first_token_s=first - start,
        decode_s=time.perf_counter() - first,
        cpu_s=time.process_time() - cpu,
        native_s=session.native_s - native,
    )


def summarize(runs: list[TimedRun], point: Point) -> TimingFigures:
    tokens = point.batch * (point.new_tokens - 1)
    first_p10, first, first_p90 = _percentiles([run.first_token_s * 1000 for run in runs])
    slow, rate, fast = _percentiles([tokens / run.decode_s for run in runs])
    elapsed = sum(run.first_token_s + run.decode_s for run in runs)
    native = sum(run.native_s for run in runs) / sum(run.decode_s for run in runs)
    return TimingFigures(
        decode_tokens_per_s=rate,
        decode_p90_tokens_per_s=slow,
        decode_spread=(fast - slow) / rate,
        first_token_ms=first,
        first_token_p90_ms=first_p90,
        first_token_spread=(first_p90 - first_p10) / first,
        prompt_tokens_per_s=point.batch * point.sequence / first * 1000,
        answer_ms=median(run.first_token_s + run.decode_s for run in runs) * 1000,
        cpu_percent=sum(run.cpu_s for run in runs) / elapsed * 100,
        python_percent=(1 - native) * 100 if native else None,
    )


def pooled(turns: list[BenchmarkRecord]) -> BenchmarkRecord:
    """Several processes' timings of one point, as one."""
    first, samples = turns[0], [run for turn in turns for run in turn.samples]
    if len(turns) == 1:
        return first
    each = {name: [getattr(turn.figures, name) for turn in turns] for name in _OF_THE_PROCESS}
    own = {name: median(values) for name, values in each.items() if None not in values}
    return first.model_copy(
        update={
            "figures": summarize(samples, first.point).model_copy(update=own),
            "samples": samples,
            "is_disturbed": 2 * sum(turn.is_disturbed for turn in turns) >= len(turns),
        }
    )


def _percentiles(values: list[float]) -> list[float]:
    """The 10th, the 50th and the 90th."""
    return quantiles(values, n=10, method="inclusive")[::4] if len(values) > 1 else values * 3
