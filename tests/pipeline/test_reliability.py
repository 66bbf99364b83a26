"""Kills, crashes, a full disk and damaged files. tests/kill_and_resume.py tries many moments."""

import os
import shlex
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from kill_and_resume import WAYS, Moment, faults, hashes, kill, start
from project import Project
from tiny import TEXT


@pytest.fixture(scope="module")
def clean(builds, tmp_path_factory):
    (text := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT, encoding="utf-8")
    config = {
        "models": {"tiny": str(builds.root / "model")},
        "variants": {p: {"runtime": "onnxruntime", "precision": p} for p in ("fp32", "int4")},
        "parity": {"text": str(text), "tokens": 64, "length": 32},
        "benchmark": {"batch": [1], "sequence": [8], "new_tokens": 2, "runs": 1},
    }
    project = Project(tmp_path_factory.mktemp("project"), config)
    assert project.run("results/report.csv", "--cores", "1").code == 0
    return project


@pytest.fixture
def project(clean, tmp_path):
    return clean.copy(tmp_path / "copy")


def without_int4(project):
    for name in ("weights", "variants/int4", "parity/int4"):
        shutil.rmtree(project.folder / "results/tiny" / name)
    (project.folder / "results/summary.csv").unlink()
    (project.folder / "results/report.csv").unlink()
    return project


def with_prelude(tmp_path, code):
    """Variables with which every Python starts by running `code`."""
    (tmp_path / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize("way", WAYS[:2])
def test_the_same_command_resumes(clean, project, way):
    finished = kill(without_int4(project), Moment("variant_int4", 0, 0.4, way))
    assert "results/tiny/weights/rtn-int4" in finished
    assert faults(project, finished, hashes(clean)) == []


def test_the_comparison_notices_a_difference(clean, project):
    (project.folder / "results/tiny/variants/int4/stray").touch()
    (project.folder / "results/tiny/cards/fp32.md").unlink()
    (project.folder / "results/report.csv").unlink()
    found = faults(project, {"results/tiny/cards/fp32.md"}, hashes(clean))
    assert [fault.rpartition(" ")[2] for fault in found] == ["redone", "differs"]


def test_runs_exclude_each_other_and_a_killed_runs_jobs_are_stopped(project, tmp_path):
    project.config["benchmark"]["runs"] = 10**7
    with start(project, tmp_path / "first.log") as first:
        while not any("assay.measure.trial" in " ".join(p.cmdline()) for p in children(first)):
            assert first.poll() is None
            time.sleep(0.1)
        try:
            second = project.run()
            assert (second.code, second.started) == (1, {})
            assert f"another run is working in this folder (process {first.pid} " in second.text
            assert project.run("-n").code == 0
        finally:
            orphans = children(first)
            os.kill(first.pid, signal.SIGKILL)
    project.config["benchmark"]["runs"] = 2
    third = project.run()
    alive = [p for p in orphans if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    for process in alive:
        process.kill()
    assert (third.code, bool(orphans), alive) == (0, True, [])
    assert [row["runs"] for row in project.rows()] == ["2", "2"]


def test_another_workflows_lock_is_left_alone(project):
    (theirs := project.folder / ".snakemake/locks/0.output.lock").parent.mkdir(exist_ok=True)
    theirs.write_text("their-file\n")
    refused = project.run()
    assert (refused.code, "another workflow has this folder" in refused.text) == (1, True)
    theirs.unlink()
    idle = project.run("results/report.csv", "--cores", "1")
    assert (idle.code, idle.started, "was killed" in idle.text) == (0, {}, False)
    assert "Run it with" in idle.text
    assert f"The whole report is {project.folder}/results/report.html" in idle.text


def children(process):
    return [p for p in psutil.Process(process.pid).children(recursive=True) if p.is_running()]


def test_a_crash_in_native_code_is_one_failed_row(project, tmp_path):
    crashing = """
import ctypes, sys, traceback
def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith("variants/int4/config.json"):
        if any("runtimes/onnx/run" in frame.filename for frame in traceback.extract_stack()):
            ctypes.string_at(0)
sys.addaudithook(hook)
"""
    shutil.rmtree(project.folder / "results/tiny/parity/int4")
    (project.folder / "results/report.csv").unlink()
    project.config["benchmark"]["batch"] = [2]
    assert project.run(**with_prelude(tmp_path, crashing)).code == 1
    assert project.statuses() == [("fp32", "ok"), ("int4", "error")]
    reason = project.rows()[1]["reason"]
    assert "native code crashed (Segmentation fault)" in reason
    assert "the measured process was killed by SIGSEGV" in reason
    assert "Segmentation fault" in project.read("report.html")


def test_a_full_disk(clean, project, tmp_path):
    if subprocess.run(["sh", "-c", "unshare -rm true"], check=False).returncode:
        pytest.skip("this system gives a test no file system of its own to fill")
    (small := tmp_path / "small").mkdir()
    command = shlex.join(
        map(str, without_int4(project).command("results/report.csv", "--cores", "1"))
    )
    script = f"""
        mount -t tmpfs -o size=20M none {small} && cp -a {project.folder}/. {small} && cd {small}
        cat /dev/zero >filler 2>/dev/null; truncate -s -150K filler
        {command}; echo "first: $?"
        rm filler
        {command}; echo "second: $?"
        cp -a results/. {project.folder}/results
    """
    keys = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    text = subprocess.run(["unshare", "-rm", "sh", "-c", script], check=True, **keys).stdout
    print(text)
    assert ("the disk is full. Free some space" in text, "first: 1" in text) == (True, True)
    assert ("second: 0" in text, "Traceback" in text) == (True, False)
    assert hashes(project) == hashes(clean)
