"""The one timing loop, for every runtime."""

import gc
import time
from dataclasses import dataclass

import numpy as np

from assay.config import Point
from assay.generate.loop import generate
from assay.progress import track
from assay.session import Rows, Session


@dataclass(frozen=True)
class Run:
    first_token_s: float  # from token ids in to the first token chosen
    decode_s: float  # all the tokens after the first
    cpu_s: float  # of every thread, over both


def time_runs(session: Session, point: Point, vocabulary: int) -> list[Run]:
    """Greedy generation of exactly `new_tokens`, after seeded random prompts of exact length."""
    prompts = np.random.default_rng(0).integers(vocabulary, size=(point.batch, point.sequence))
    runs = [
        _time_once(session, prompts.tolist(), point.new_tokens)
        for _ in track(range(point.warmup + point.runs), "warm-up and timed runs")
    ]
    return runs[point.warmup :]


def summarize(runs: list[Run], point: Point) -> dict[str, float]:
    first_ms = np.array([run.first_token_s for run in runs]) * 1000
    rates = point.batch * (point.new_tokens - 1) / np.array([run.decode_s for run in runs])
    first_p10, first, first_p90 = np.percentile(first_ms, [10, 50, 90]).tolist()
    slow, rate, fast = np.percentile(rates, [10, 50, 90]).tolist()
    elapsed = sum(run.first_token_s + run.decode_s for run in runs)
    return {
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
    first = time.perf_counter()
    for _ in range(new_tokens - 1):
        next(steps)
    return Run(first - start, time.perf_counter() - first, time.process_time() - cpu)
