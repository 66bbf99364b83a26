import math
import random
from types import SimpleNamespace

import pytest
from scipy import stats

from assay.measure import noise
from assay.measure.noise import Neighbours, lead_of


@pytest.fixture
def machine(monkeypatch):
    """Four cores, and clocks that the test moves."""
    state = SimpleNamespace(now=0.0, own=0.0, cpus=[SimpleNamespace(user=0.0) for _ in range(4)])
    monkeypatch.setattr(noise, "logical_cpus", lambda: 2)
    monkeypatch.setattr(noise, "quotas", dict)
    monkeypatch.setattr(noise.os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(noise.psutil, "cpu_count", lambda logical: 4)
    monkeypatch.setattr(noise.psutil, "cpu_times", lambda percpu: state.cpus)
    monkeypatch.setattr(noise, "time", SimpleNamespace(monotonic=lambda: state.now))
    noise.time.process_time = lambda: state.own
    return state


@pytest.mark.parametrize(
    ("threads", "own", "times", "is_disturbed"),
    [
        (2, 20, [{"user": 10}] * 2, False),
        (2, 10, [{"user": 10}] * 2, True),  # two threads that got one core between them
        (1, 10, [{"user": 10}] * 2, False),  # there is a core to spare
        (2, 14, [{"user": 7, "steal": 3}] * 2, True),
        (2, 20, [{"user": 10}] * 4, False),  # on CPUs that it may not use
        (2, 8, [{"user": 4}] * 2, False),  # a runtime that leaves its threads idle
    ],
)
def test_what_counts_as_a_disturbance(machine, threads, own, times, is_disturbed):
    neighbours = Neighbours(threads)
    machine.now, machine.own = 10.0, own
    machine.cpus[: len(times)] = [SimpleNamespace(**one) for one in times]
    assert (neighbours.excess() > 0) == is_disturbed


@pytest.mark.parametrize(
    ("name", "form"),
    [("cpu.stat", "usage_usec {}000000\nuser_usec 1\n"), ("cpuacct.usage", "{}000000000\n")],
)
@pytest.mark.parametrize(("own", "is_disturbed"), [(10, False), (5, True)])
def test_a_containers_quota_is_shared(
    machine, monkeypatch, tmp_path, name, form, own, is_disturbed
):
    monkeypatch.setattr(noise, "quotas", lambda: {tmp_path: 1.0})
    (tmp_path / name).write_text(form.format(1))
    neighbours = Neighbours(1)
    (tmp_path / name).write_text(form.format(11))
    machine.now, machine.own, machine.cpus[0].user = 10.0, own, 10
    assert (neighbours.excess() > 0) == is_disturbed


def test_one_tick_disturbs_no_short_timing(machine):
    neighbours = Neighbours(2)
    machine.now, machine.cpus[0].user = 0.002, 0.01
    assert neighbours.excess() < 0


def test_with_many_rounds_the_interval_is_students():
    seeded = random.Random(0)
    logs = [seeded.gauss(0.1, 0.2) for _ in range(400)]
    expected = stats.ttest_1samp(logs, 0).confidence_interval(0.99)
    found = lead_of(list(map(math.exp, logs)), is_disturbed=False)
    assert (math.log(found.low), math.log(found.high)) == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize(
    ("ratios", "is_disturbed", "is_clear"),
    [
        ([2.0], False, True),
        ([1.3], False, False),
        ([1.3] * 3, False, True),
        ([3.5], True, False),
        ([1.04] * 100, False, False),
        ([2.0, 0.9, 1.4], False, False),
    ],
)
def test_when_a_lead_is_clear(ratios, is_disturbed, is_clear):
    assert lead_of(ratios, is_disturbed).is_clear == is_clear
