import os
import subprocess
import sys

import numpy as np
import pytest

from assay.config import Point, Settings
from assay.errors import AssayError
from assay.measure import timing
from assay.measure.memory import session_bytes
from assay.measure.timing import benchmark, summarize, time_runs, time_trial
from assay.measure.trial import Trial, in_fresh_process
from assay.model import read_outline
from assay.records import BenchmarkRecord, SkippedRecord, TimedRun, VariantManifest
from assay.runtimes import variant_of
from assay.session import Session, SessionSettings

import foreign

POINT = Point(device="cpu", batch=3, sequence=7, new_tokens=5, warmup=2, runs=4)


def trial(folder, point=POINT, **chosen):
    return Trial(variant=folder, point=point, cores=1, settings=Settings(**chosen))


class Clocked(Session):
    """Each fed column costs one second of a clock that nothing else moves."""

    def __init__(self):
        super().__init__(SessionSettings("cpu", 1, capacity=11))
        self.now, self.calls = 0.0, []

    def _run(self, rows, past, all_positions):
        self.now += len(rows[0])
        self.native_s += 0.75 * len(rows[0])
        self.calls.append((len(rows), len(rows[0]), past[0], all_positions))
        return np.zeros((len(rows), 1, 9), np.float32)

    def _unpad(self, logits, length):
        return logits

    def describe(self):
        return {}


def test_the_clock_covers_the_prompt_then_the_tokens_after_the_first(monkeypatch):
    session = Clocked()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: session.now)
    monkeypatch.setattr(timing.gc, "collect", int)  # slow in a process that holds torch
    runs = time_runs(session, POINT, [[0] * 7] * 3)
    assert [(run.first_token_s, run.decode_s) for run in runs] == [(7, 4)] * 4
    assert summarize(runs, POINT).python_percent == 25
    assert session.calls == [(3, 7, 0, False), *((3, 1, n, False) for n in range(7, 11))] * 6


def scripted(monkeypatch, seconds):
    """Each run takes the next of `seconds`, half for its first token."""
    times = iter(seconds)

    def once(*_):
        half = next(times) / 2
        return TimedRun(first_token_s=half, decode_s=half, cpu_s=0)

    monkeypatch.setattr(timing, "_time_once", once)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([9, *[0.1] * 99], 4),  # steady at once
        ([9, *[0.1, 0.13] * 99], 27),  # until the budget is spent
        ([9, *[0.001, 0.002] * 99], 50),
        ([9, 5, 5], 2),
        ([5, 5], 2),  # the warm-up was as fast, and counts
    ],
)
def test_without_runs_it_samples_until_steady_or_out_of_time(monkeypatch, seconds, expected):
    scripted(monkeypatch, seconds)
    point = POINT.model_copy(update={"warmup": 1, "runs": None})
    runs = time_runs(Clocked(), point, [[0]], budget_s=3)
    assert (len(runs), max(run.decode_s for run in runs) < 4) == (expected, True)


@pytest.mark.parametrize(
    ("excesses", "kept", "is_disturbed"),
    [([-1], 1, False), ([0.8, -1], 2, False), ([0.8, 0.3, 0.9], 2, True)],
)
def test_a_disturbed_timing_is_repeated_and_then_marked(monkeypatch, excesses, kept, is_disturbed):
    scripted(monkeypatch, [2, 4, 6])
    monkeypatch.setattr(timing.Neighbours, "excess", lambda _: excesses.pop(0))
    monkeypatch.setattr(Trial, "prompts", lambda _: [[0]])
    point = POINT.model_copy(update={"warmup": 0, "runs": 1})
    (run,), marked = timing.time_undisturbed(Clocked(), trial("folder", point))
    assert (run.decode_s, marked, excesses) == (kept, is_disturbed, [])


def test_summary_figures():
    figures = [(0.1, 30), (0.2, 20), (0.3, 10)]
    runs = [TimedRun(first_token_s=s, decode_s=12 / rate, cpu_s=1) for s, rate in figures]
    assert summarize(runs[:1], POINT).decode_p90_tokens_per_s == 30
    assert summarize(runs, POINT).model_dump() == pytest.approx(
        {
            "first_token_ms": 200,
            "first_token_p90_ms": 280,
            "first_token_spread": 0.8,
            "prompt_tokens_per_s": 105,
            "answer_ms": 800,
            "decode_tokens_per_s": 20,
            "decode_p90_tokens_per_s": 12,
            "decode_spread": 0.8,
            "cpu_percent": 300 / 2.8,
        }
    )


def test_a_point_keeps_its_samples_and_none_of_its_callers_memory(builds, tmp_path):
    ballast = np.ones(300_000_000, np.uint8)
    benchmark(trial(builds.variant("onnxruntime", "int4")), tmp_path / "point.json")
    record = BenchmarkRecord.read(tmp_path / "point.json")
    assert len(record.samples) == POINT.runs
    assert 0 < record.figures.peak_memory_mb < ballast.nbytes / 1e6


def test_a_point_past_the_context_is_skipped(builds, tmp_path):
    point = POINT.model_copy(update={"sequence": 125})
    benchmark(trial(builds.variant("onnxruntime", "int4"), point), tmp_path / "point.json")
    assert "context of 128" in SkippedRecord.read(tmp_path / "point.json").skipped


@pytest.mark.parametrize(
    ("model", "runtime", "keys"),
    [
        ("tied", "onnxruntime", {}),
        ("tied", "onnxruntime", {"portable": True}),
        ("tied", "onnxruntime", {"static": {"context": 128, "window": 8}}),
        ("tied", "openvino", {}),
        ("tied", "pytorch", {}),
        ("traced-gpt2", "onnxruntime", {}),  # which has no position past its context
    ],
)
def test_a_point_that_fills_the_context_runs(builds_of, tmp_path, model, runtime, keys):
    point = POINT.model_copy(update={"sequence": 124, "warmup": 0, "runs": 1})
    full = trial(builds_of(model).variant(runtime, "fp32", **keys), point)
    assert full.obstacle() is None
    time_runs(session := full.open(tmp_path), point, full.prompts())
    assert session.lengths == [128] * 3


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "pytorch", *foreign.MAKERS])
def test_a_point_that_cannot_fit_in_memory_is_skipped(builds, tmp_path, runtime):
    point = POINT.model_copy(update={"batch": 10**9})
    is_ours = runtime not in foreign.MAKERS
    folder = builds.variant(runtime, "fp32") if is_ours else foreign.adopted(builds, runtime)
    benchmark(trial(folder, point), tmp_path / "point.json")
    assert "GB, and this machine has" in SkippedRecord.read(tmp_path / "point.json").skipped


def test_the_least_memory_is_that_of_the_weights_and_the_cache(builds):
    folder, point = builds.variant("onnxruntime", "int4"), POINT.model_copy(update={"batch": 3})
    session = trial(folder, point).open(folder)
    session.feed([[0]] * 3)
    keys, outline = variant_of(folder), read_outline(folder)
    length = point.sequence + point.new_tokens - 1
    weights, whole = (session_bytes(keys, outline, rows, length, Settings()) for rows in (0, 3))
    assert whole - weights == sum(one.nbytes for one in session._cache)
    assert 0.5 < weights / VariantManifest.read(folder).size_bytes <= 1


def test_more_threads_than_cpus_are_skipped(builds, tmp_path):
    benchmark(trial(builds.variant("openvino", "int4"), threads=9999), tmp_path / "point.json")
    assert "9999 threads exceed" in SkippedRecord.read(tmp_path / "point.json").skipped


@pytest.mark.parametrize("cached", [False, True])
def test_openvino_loads_from_its_cache_only_when_asked(builds, tmp_path, cached):
    folder = builds.variant("openvino", "int4")
    benchmark(trial(folder, model_cache=cached, paged_attention=False), tmp_path / "p.json")
    record = BenchmarkRecord.read(tmp_path / "p.json")
    figures = record.figures
    assert record.runtime_settings["model_cache"] == str(cached).lower()
    assert 0 < figures.read_ms < figures.read_ms + figures.compile_ms < figures.load_ms


def test_the_workers_error_reaches_its_caller(tmp_path):
    with pytest.raises(AssayError, match=r"manifest\.json is missing"):
        in_fresh_process(time_trial, trial(tmp_path), tmp_path)


def test_a_killed_worker_is_named(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nkill -KILL $$\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    with pytest.raises(AssayError, match="killed by SIGKILL"):
        in_fresh_process(time_trial, trial(tmp_path), tmp_path)


def imported_by(code, *arguments):
    """The modules of that Python, and those of the ones that it starts."""
    code += "\nprint(*sys.modules)"
    command = [sys.executable, "-c", code, *arguments]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    every = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    return set(done.stdout.splitlines()[-1].split()), every


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_only_the_timed_process_imports_a_runtime_and_no_torch(builds, tmp_path, runtime):
    code = """
import pathlib, sys
from assay.measure import timing, trial
timing.benchmark(trial.Trial.model_validate_json(sys.argv[1]), pathlib.Path(sys.argv[2]))"""
    encoded = trial(builds.variant(runtime, "int4")).model_dump_json()
    own, every = imported_by(code, encoded, tmp_path / "point.json")
    assert runtime in every
    assert not every & {"torch", "transformers"}
    assert not own & {"numpy", runtime}
