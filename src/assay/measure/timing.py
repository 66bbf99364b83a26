"""The one timing loop, for every runtime."""

import gc
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from assay import artifact
from assay.config import Point
from assay.errors import AssayError
from assay.generate.loop import generate
from assay.measure.machine import peak_memory_mb
from assay.measure.trial import Trial, conditions, gpus_for
from assay.measure.worker import in_fresh_process, scratch_for
from assay.progress import track
from assay.session import Rows, Session


@dataclass(frozen=True)
class Run:
    first_token_s: float  # from token ids in to the first token chosen
    decode_s: float  # all the tokens after the first
    cpu_s: float  # of every thread, over both
    native_s: float = 0.0  # the part of `decode_s` that was spent in the runtime, if that is known


def time_trial(trial: Trial, scratch: Path) -> dict[str, Any]:
    """For a fresh process, since the peak memory is the process's."""
    gpus = [gpu for gpu in gpus_for(trial.variant, trial.point.device) if gpu.own_bytes]
    idle = sum(gpu.used_bytes() for gpu in gpus)
    start = time.perf_counter()
    session = trial.open(scratch)
    load_times = {"load_ms": (time.perf_counter() - start) * 1000, **session.load_times}
    if trial.settings.model_cache and session.describe()["model_cache"] != "true":
        raise AssayError("OpenVINO did not load this model from its cache. Leave model_cache out.")
    runs = time_runs(session, trial.point, trial.prompts())
    memory = {"peak_memory_mb": peak_memory_mb() + sum(map(peak_memory_mb, session.processes))}
    if gpus:  # neither runtime's allocator gives memory back, so what it holds now is its peak
        memory["gpu_memory_mb"] = (sum(gpu.used_bytes() for gpu in gpus) - idle) / 1e6
    return {
        "figures": summarize(runs, trial.point) | load_times | memory,
        "samples": [asdict(run) for run in runs],
        "runtime_settings": session.describe(),
    }


def time_runs(session: Session, point: Point, prompts: Rows) -> list[Run]:
    """Greedy generation of exactly `new_tokens`."""
    runs = [
        _time_once(session, prompts, point.new_tokens)
        for _ in track(range(point.warmup + point.runs), "warm-up and timed runs")
    ]
    return runs[point.warmup :]


def summarize(runs: list[Run], point: Point) -> dict[str, float]:
    first_ms = np.array([run.first_token_s for run in runs]) * 1000
    rates = point.batch * (point.new_tokens - 1) / np.array([run.decode_s for run in runs])
    first_p10, first, first_p90 = np.percentile(first_ms, [10, 50, 90]).tolist()
    slow, rate, fast = np.percentile(rates, [10, 50, 90]).tolist()
    elapsed = sum(run.first_token_s + run.decode_s for run in runs)
    native = sum(run.native_s for run in runs) / sum(run.decode_s for run in runs)
    return ({"python_percent": (1 - native) * 100} if native else {}) | {
        "first_token_ms": first,
        "first_token_p90_ms": first_p90,
        "first_token_spread": (first_p90 - first_p10) / first,
        "prompt_tokens_per_s": point.batch * point.sequence / first * 1000,
        "decode_tokens_per_s": rate,
        "decode_p90_tokens_per_s": slow,  # nine runs in ten are at least this fast
        "decode_spread": (fast - slow) / rate,
        "cpu_percent": sum(run.cpu_s for run in runs) / elapsed * 100,
    }


def _time_once(session: Session, prompts: Rows, new_tokens: int) -> Run:
    session.reset()
    gc.collect()  # so that loading's garbage is not collected on the clock
    steps = generate(session, prompts)
    cpu, start = time.process_time(), time.perf_counter()
    next(steps)
    first, native = time.perf_counter(), session.native_s
    for _ in range(new_tokens - 1):
        next(steps)
    decode = time.perf_counter() - first
    return Run(first - start, decode, time.process_time() - cpu, session.native_s - native)


def benchmark(trial: Trial, output: Path) -> None:
    origin = artifact.origin(trial.variant)
    record = {"kind": "benchmark", **origin, "point": trial.point.model_dump()}
    if obstacle := trial.obstacle():
        record["skipped"] = obstacle
    else:
        artifact.verify(trial.variant)  # which also has every variant load from the page cache
        with scratch_for(trial) as scratch:
            record |= in_fresh_process(time_trial, trial, scratch)
        where = trial.variant, trial.point.device, trial.threads
        record |= conditions(*where, record["runtime_settings"])
    artifact.write_record(output, record)
