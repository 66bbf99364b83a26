"""A job's process: what it is told, what it imports, and what it says when it fails."""

import subprocess
import sys
from pathlib import Path

import pytest

from assay import layout
from assay.config import Config
from assay.config.loading import load_config
from assay.pipeline import STAGES, Slot, fork_server
from assay.pipeline.plan import stamp_now
from assay.pipeline.run import RunSettings
from assay.pipeline.slurm import Node
from assay.pipeline.worker import Order, failure_in

from plans import jobs_for
from tiny import ROOT, TEXT

CONFIGS = [
    *(ROOT / name for name in ("config.yaml", "config/config.yaml")),
    *sorted(ROOT.glob("examples/*.yaml")),
]
HEAVY = {"numpy", "onnx", "onnx_ir", "onnxruntime", "openvino", "pandas", "torch", "transformers"}


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def order_for(job):
    job.log.parent.mkdir(parents=True, exist_ok=True)
    job.output.parent.mkdir(parents=True, exist_ok=True)
    own = {"config": job.config, "pattern": job.pattern, "wildcards": job.wildcards, "log": job.log}
    order = Order(**own, stamp=stamp_now(job), slot=Slot(), is_submitted=False)
    Path("order.json").write_text(order.model_dump_json())
    return Path("order.json")


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: str(path.relative_to(ROOT)))
@pytest.mark.parametrize("largest", [None, Node(), Node(cpus=8)])
def test_a_job_gets_the_config_that_the_run_began_with(path, largest, monkeypatch):
    monkeypatch.setenv("ASSAY_PLAN", "")
    assert RunSettings.read() is None
    (pinned := RunSettings(config=load_config([path]), largest=largest, forced={Path("a")})).pin()
    assert RunSettings.read() == pinned
    assert RunSettings.read().config.model_dump_json() == pinned.config.model_dump_json()


def test_planning_imports_no_framework():
    script = f"""
import sys
from pathlib import Path
from assay import layout
from assay.config.loading import load_config
from assay.pipeline import STAGES, run
from assay.pipeline.plan import Plan
Plan().verdict(STAGES[layout.REPORT](load_config([Path({str(CONFIGS[0])!r})]), {{}}))
print(*sys.modules)
"""
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert HEAVY.isdisjoint(imported)


def test_no_job_imports_what_it_does_not_use(builds, monkeypatch):
    Path("sitecustomize.py").write_text(
        "import os, sys\n"
        "def report(code, leave=os._exit):\n"
        "    print(' '.join(['imported:', *(n for n, m in sys.modules.items() if m)]))\n"
        "    leave(code)\n"
        "os._exit = report\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=":")
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    config = Config(
        models={"m": str(builds.source)},
        variants={"v": {"runtime": "onnxruntime", "precision": "int4"}},
        parity={"text": "text.txt", "tokens": 32, "length": 32},
    )
    way = {"model": "m", "variant": "v", "device": "cpu", "settings": "default"}
    jobs, used = {}, {}
    jobs_for(STAGES[layout.ANSWERS](config, way), jobs)
    try:
        for job in jobs.values():
            assert fork_server.run(job, order_for(job), 1, "."), job.log.read_text()
        for job in jobs.values():
            while "imported:" not in (log := job.log.read_text()):  # the last is about to say
                pass
            used[job.name] = HEAVY.intersection(log.rpartition("imported:")[2].split()) - {"numpy"}
    finally:
        fork_server.stop()
    assert used["download"] == set()
    assert used["export"] | used["quantize"] | used["variant"] <= {"onnx", "onnx_ir"}
    assert used["tokenizer"] == {"transformers"}
    assert used["answers"] == {"transformers", "onnxruntime"}


def test_a_crash_is_logged_without_its_token():
    variants = {"v": {"runtime": "pytorch", "precision": "fp32"}}
    job = STAGES[layout.SOURCE](Config(models={"m": "a/b"}, variants=variants), {"model": "m"})
    script = """
import sys
from assay.pipeline import worker
def fail(*_):
    print("warning:", sys.argv[2], file=sys.stderr)
    raise OSError(f"refused {sys.argv[2]}")
worker.carry_out = fail
worker.main(sys.argv[1])
"""
    command = [sys.executable, "-c", script, order_for(job), "hf_" + "x" * 34]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr, "hf_x" in job.log.read_text()) == (1, "", False)
    assert failure_in(job.log) == "OSError: refused ***"


def test_a_job_that_left_no_reason_was_killed():
    Path("job.log").write_text("12:00:00 gptq layers: 3/30\n")
    assert "killed" in failure_in(Path("job.log"))
