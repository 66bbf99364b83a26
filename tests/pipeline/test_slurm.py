"""Sweeps on a real Slurm: `sudo envs/slurm start`, then `pytest -m slurm`."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from project import Project
from tiny import ROOT, TEXT

pytestmark = pytest.mark.slurm

ON_SLURM = ("results/report.csv", "--profile", ROOT / "profiles" / "slurm")
QUICKLY = ("--slurm-init-seconds-before-status-checks", "2", "--seconds-between-status-checks", "2")
QUALITY = ("kl_mean", "kl_p99", "top1_agreement", "perplexity_ratio", "max_logit_diff", "path_kl")
TIMED = re.compile(r"_ms|_per_s|_spread|_speedup|_percent|_memory_mb")
JOBS = Path("/var/spool/assay-slurm/jobs.log")


@pytest.fixture(scope="module")
def local(builds, tmp_path_factory):
    if not JOBS.parent.exists():
        pytest.skip("the test Slurm is not running; start it with envs/slurm")
    (text := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT, encoding="utf-8")
    config = {
        "models": {"tiny": str(builds.root / "model")},
        "variants": {
            "onnx": {"runtime": "onnxruntime", "precision": "int4", "method": "gptq"},
            "ov": {"runtime": "openvino", "precision": "int8"},
        },
        "calibration": {"samples": 8, "length": 64},
        "parity": {"text": str(text), "tokens": 128, "length": 64},
        "benchmark": {"batch": [1, 2], "sequence": [8, 16, 500], "new_tokens": 3, "runs": 2},
        "cluster": {"points_per_job": 3},
    }
    project = Project(tmp_path_factory.mktemp("local"), config)
    assert project.run("results/report.csv", "--cores", "2").code == 0
    return project


def queue(columns, *flags):
    listed = subprocess.check_output(
        ["squeue", "--noheader", "--format", columns, *flags], text=True
    )
    return [line.split("|") for line in listed.splitlines()]


def running(name, process):
    """The id of a job with `name` in its comment, once there is one."""
    while process.poll() is None:
        if found := [job for job, comment in queue("%i|%k", "--states", "R") if name in comment]:
            return found[0]
        time.sleep(0.2)
    pytest.fail(f"no job of {name} ran")


def submit(project, *flags, **keys):
    with (project.folder / "run.log").open("a") as log:
        command = project.command(*ON_SLURM, *QUICKLY, *flags)
        return subprocess.Popen(command, cwd=project.folder, stdout=log, stderr=log, **keys)


def ended(project):
    """Slurm's own record of each of its jobs."""
    lines = (line for line in JOBS.read_text().splitlines() if f"WorkDir={project.folder} " in line)
    return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]


def test_the_same_rows_as_a_local_run_after_a_job_is_cancelled(local, tmp_path):
    project = Project(tmp_path, local.config)
    with submit(project) as process:
        subprocess.run(["scancel", cancelled := running("reference", process)], check=True)
        timed = running("benchmark", process)
        assert queue("%i|%h", "--states", "R") == [[timed, "NO"]]  # alone, on a node not shared
    text = (tmp_path / "run.log").read_text()
    print(text)
    assert process.returncode == 0
    for ours, theirs in zip(project.rows(), local.rows(), strict=True):
        for name, value in ours.items():
            if name in QUALITY:
                assert float(value) == pytest.approx(float(theirs[name]), rel=1e-3, abs=1e-9)
            elif TIMED.search(name):
                assert bool(value) == bool(theirs[name])
            else:
                assert value == theirs[name]
    jobs = {job["JobId"]: job for job in ended(project)}
    assert [job for job, own in jobs.items() if own["JobState"] != "COMPLETED"] == [cancelled]
    assert text.count("Group job tiny-") == 4  # for twelve points
    assert re.findall(r"^localrule (download|report):", text, re.M) == ["download", "report"]


def hooked(tmp_path, action):
    """Variables with which the process that times batch 2 of sequence 8 first does `action`."""
    (tmp_path / "sitecustomize.py").write_text(
        f'import ctypes, sys, time\nif \'"batch":2,"sequence":8\' in str(sys.orig_argv): {action}'
    )
    return {"PYTHONPATH": str(tmp_path)}


@pytest.fixture
def retimed(local, tmp_path):
    project = local.copy(tmp_path / "copy")
    del project.config["variants"]["ov"]
    project.config["benchmark"] |= {"sequence": [8], "runs": 3}
    return project


def test_a_job_that_is_killed_for_memory_is_retried_with_more(retimed, tmp_path):
    hungry = hooked(tmp_path, "held = b'x' * 1_300_000_000; time.sleep(4)")
    assert retimed.run(*ON_SLURM, *QUICKLY, **hungry).code == 0
    memory = [int(re.search(r"mem=(\d+)", job["Tres"])[1]) for job in ended(retimed)]
    assert memory == [memory[0], 2 * memory[0]]
    assert retimed.statuses() == [("onnx", "ok")] * 2


def test_a_job_that_runs_out_of_time_is_retried_with_more(retimed, tmp_path):
    slept = repr(str(tmp_path / "slept"))
    once = f"os.path.exists({slept}) or (os.mkdir({slept}), time.sleep(999))"
    with submit(retimed, env=os.environ | hooked(tmp_path, f"import os; {once}")) as process:
        job = running("benchmark", process)
        ((asked,),) = queue("%l", "--jobs", job)
        subprocess.run(["scontrol", "update", f"JobId={job}", "EndTime=now+5"], check=True)
    first, second = ended(retimed)
    assert (process.returncode, first["JobState"], second["JobState"]) == (
        0,
        "TIMEOUT",
        "COMPLETED",
    )
    assert int(second["TimeLimit"]) == 2 * int(asked.partition(":")[0])


def test_a_crash_within_a_group_is_one_failed_row(retimed, tmp_path):
    outcome = retimed.run(*ON_SLURM, *QUICKLY, **hooked(tmp_path, "ctypes.string_at(0)"))
    assert (outcome.code, retimed.statuses()) == (1, [("onnx", "ok"), ("onnx", "error")])
    assert "killed by SIGSEGV" in retimed.rows()[1]["reason"]
    outcome = retimed.run()
    assert (outcome.code, outcome.started["benchmark"]) == (0, 1)


def test_a_killed_submitters_jobs_are_not_run_twice(retimed, tmp_path):
    with submit(retimed, env=os.environ | hooked(tmp_path, "time.sleep(999)")) as process:
        orphan = running("benchmark", process)
        process.kill()
    assert retimed.run(*ON_SLURM, *QUICKLY).code == 0
    states = {job["JobId"]: job["JobState"] for job in ended(retimed)}
    assert (states.pop(orphan), list(states.values())) == ("CANCELLED", ["COMPLETED"])


@pytest.mark.parametrize("caps", ["", "--max-threads 1 --resources mem_mb=5000"])
def test_points_that_fit_no_node_are_skipped_and_spare_their_group(retimed, caps):
    retimed.config["benchmark"]["batch"] = [1, 10**7]
    retimed.config["variants"]["onnx"]["settings"] = {"threads": [1, 999]}
    assert retimed.run(*ON_SLURM, *QUICKLY, *caps.split()).code == 0
    assert any("mem=5000M" in job["Tres"] for job in ended(retimed)) == bool(caps)
    assert [status for _, status in retimed.statuses()] == ["ok", *["skipped"] * 3]


def test_an_edit_of_the_config_does_not_reach_queued_jobs(retimed, tmp_path):
    edit = "sed -i 's/runs: 3/runs: 5/' config.yaml"
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\n{edit}\nexec {shutil.which("sbatch")} "$@"\n')
    (tmp_path / "sbatch").chmod(0o755)
    outcome = retimed.run(*ON_SLURM, *QUICKLY, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert (outcome.code, "runs: 5" in (retimed.folder / "config.yaml").read_text()) == (0, True)
    assert [row["runs"] for row in retimed.rows()] == ["3", "3"]
