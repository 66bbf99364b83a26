"""How many threads a job should use, and what share of the machine that is."""

import os
from functools import cache
from pathlib import Path

import psutil

WHOLE_MACHINE = 100  # of the `machine` resource


@cache
def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Physical cores that this process may use. `--cores` may promise more than there are."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota_file.exists():
        quota, period = quota_file.read_text().split()
        limits += [] if quota == "max" else [int(quota) // int(period)]
    return max(1, min(limits))


def share(threads: int) -> int:
    """Never zero, so that no job can run beside one that takes the whole machine."""
    return max(1, WHOLE_MACHINE * threads // usable_cores())
