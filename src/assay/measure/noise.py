"""How far a timing can be trusted: whether it is steady, undisturbed, and ahead of another."""

import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median, stdev
from typing import NamedTuple

import psutil

from assay.measure.machine import cpu_seconds, logical_cpus, quotas

MARGIN = 0.05  # a smaller lead is a tie, however sure
DRIFT = 0.2  # between timings that did not take turns

_NOISY_SPREAD = 0.25
_STEADY_ERROR = 0.02  # of the mean, relative
_TICKS_S = 0.04  # the system counts CPU time in ticks
_LEAST_CORES, _SHARE = 0.2, 0.1  # that others may take, in all and of each of our threads
# What is assumed of the log ratio of two turns before any is seen, and how many turns that counts
# as. Without it, two turns that happen to agree would give a narrow interval.
_USUAL_DEVIATION, _DISTURBED_DEVIATION, _ASSUMED_TURNS = 0.08, 0.3, 3
_CONFIDENCE = 0.99  # since it is looked at after every round


def is_noisy(spread: float) -> bool:
    return spread > _NOISY_SPREAD


def is_steady(seconds: Sequence[float]) -> bool:
    return stdev(seconds) / math.sqrt(len(seconds)) <= _STEADY_ERROR * median(seconds)


class Neighbours:
    """Watches what other processes, and a virtual machine's host, take of this process's CPUs."""

    def __init__(self, threads: int) -> None:
        cores = min(psutil.cpu_count(logical=False) or logical_cpus(), logical_cpus())
        # A container's quota is shared with its other processes, however idle the machine is.
        pools: dict[Path | None, float] = {None: cores} | quotas()
        tolerated = max(_LEAST_CORES, _SHARE * threads)
        self._allowed = {pool: max(size - threads, 0) + tolerated for pool, size in pools.items()}
        self._start, self._used = time.monotonic(), {pool: _used_by_others(pool) for pool in pools}

    def excess(self) -> float:
        """In cores, since it was made. Above zero, the timed threads had to compete."""
        elapsed = max(time.monotonic() - self._start, _TICKS_S)
        return max(
            (_used_by_others(pool) - used - _TICKS_S) / elapsed - self._allowed[pool]
            for pool, used in self._used.items()
        )


def _used_by_others(group: Path | None) -> float:
    if group:
        return cpu_seconds(group) - time.process_time()
    cpus = psutil.cpu_times(percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cpus))
    kinds = ("user", "nice", "system", "irq", "softirq", "steal")
    busy = (getattr(cpus[n], kind, 0.0) for n in ours if n < len(cpus) for kind in kinds)
    return sum(busy) - time.process_time()


class Lead(NamedTuple):
    """How many times better one contender is than another, with a 99% interval."""

    ratio: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return self.low > 1 and self.ratio > 1 + MARGIN

    @property
    def is_level(self) -> bool:
        """Whether more rounds could show a small lead at most."""
        return self.ratio <= 1 + MARGIN and self.high < 1 + DRIFT


def lead_of(ratios: Sequence[float], is_disturbed: bool) -> Lead:
    """From the ratio of their figures in each round that both ran in."""
    from scipy.special import stdtrit  # here, since planning imports this module

    logs = list(map(math.log, ratios))
    mean, freedom = fmean(logs), _ASSUMED_TURNS + len(logs) - 1
    assumed = _ASSUMED_TURNS * (_DISTURBED_DEVIATION if is_disturbed else _USUAL_DEVIATION) ** 2
    variance = (assumed + sum((one - mean) ** 2 for one in logs)) / freedom
    reach = float(stdtrit(freedom, (1 + _CONFIDENCE) / 2)) * math.sqrt(variance / len(logs))
    return Lead(math.exp(mean), math.exp(mean - reach), math.exp(mean + reach))
