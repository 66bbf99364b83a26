"""How many threads a job should use, and what share of the machine that is."""

import os
from functools import cache
from pathlib import Path

import psutil

from assay.measure.cgroups import ROOT, core_limits

WHOLE_MACHINE = 100  # of the `machine` resource


@cache
def usable_cores(root: Path = ROOT) -> int:
    """Physical cores that this process may use. `--cores` may promise more than there are."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, min(limits + core_limits(root)))


def share(threads: int) -> int:
    """Never zero, so that no job can run beside one that takes the whole machine."""
    return max(1, WHOLE_MACHINE * threads // usable_cores())
