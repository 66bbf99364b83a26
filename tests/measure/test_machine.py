import os

import psutil
import pytest

from assay.measure import machine
from assay.measure.machine import core_limits, usable_memory_bytes

SECOND = {"job/memory.max": "1000", "job/step/memory.max": "max", "job/cpu.max": "300000 100000"}
FIRST = {
    "memory/job/memory.limit_in_bytes": "1000",
    "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
    "cpu,cpuacct/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/job/cpu.cfs_quota_us": "300000",
    "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/job/step", SECOND),
        ("4:memory:/job/step\n3:cpu,cpuacct:/job/step\n1:name=systemd:/", FIRST),
        ("0::/unseen", {"memory.max": "1000", "cpu.max": "300000 100000"}),  # as in a container
    ],
)
def test_a_limit_on_any_enclosing_group_binds(tmp_path, listing, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_memory_bytes(tmp_path) == 1000
    assert core_limits(tmp_path) == [3]


def test_without_groups_the_machine_is_the_limit(tmp_path):
    assert usable_memory_bytes(tmp_path) == psutil.virtual_memory().total
    assert core_limits(tmp_path) == []


@pytest.mark.parametrize(("quota", "expected"), [("max", 6), ("350000", 3), ("50000", 1)])
def test_threads_stay_within_affinity_and_quota(tmp_path, monkeypatch, quota, expected):
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    for name, text in {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/cpu.max": f"{quota} 100000",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.usable_cores(tmp_path) == expected
