import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import assay
from assay.config import Config
from assay.errors import AssayError
from assay.measure import machine
from assay.pipeline.preflight import check_hub, check_local
from assay.sources import hub
from assay.workflow.fingerprint import fingerprint
from assay.workflow.job import failure_in
from assay.workflow.specs import Specs

from as_brought import write_adapter
from tiny import ROOT, write_model


def specs(config):
    return Specs(config, ROOT / "envs")


@pytest.fixture
def config(builds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(builds.source, "model")
    for name, text in {"a.txt": "Text.\n", "same.txt": "Text.\r\n", "blank.txt": "\n"}.items():
        Path(name).write_bytes(text.encode())
    variants = {
        "rtn": {"runtime": "onnxruntime", "precision": "int4"},
        "gptq": {"runtime": "openvino", "precision": "int4", "method": "gptq"},
    }
    short = {"length": 64}
    sound = {"models": {"m": "model"}, "variants": variants, "parity": short, "calibration": short}
    return lambda **changes: Config(**sound | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": {"m": "./absent"}}, "models.m: ./absent is neither a folder nor a hub id"),
        ({"models": {"m": "~no-such-user/m"}}, "is neither a folder nor a hub id"),
        ({"models": {"m": "a/b--c"}}, "is neither a folder nor a hub id"),
        ({"parity": {"text": "~no-such-user/a.txt"}}, "cannot be read"),
        ({"models": {"m": "./"}}, "models.m: config.json is missing"),
        ({"models": {"m": {"source": "model", "revision": "v1"}}}, "a folder has no revisions"),
        ({"parity": {}}, "parity.length: 256 tokens exceed the context of m. Use 128 or less."),
        ({"calibration": {}}, "calibration.length: 256 tokens exceed"),
        ({"parity": {"text": "absent.txt"}}, "parity.text: absent.txt cannot be read"),
        ({"parity": {"text": "blank.txt"}}, "parity.text: blank.txt is empty"),
        ({"benchmark": {"prompt": "englsh"}}, "goes in a file. Did you mean english?"),
        ({"benchmark": {"prompt": "长" * 200}}, "your own text goes in a file"),
        (
            {"variants": {"v": {"runtime": "openvino", "precision": "fp32", "path": "x" * 300}}},
            "variants.v.path: ",
        ),
        ({"benchmark": {"prompt": "blank.txt"}}, "benchmark.prompt: blank.txt is empty"),
        (
            {"variants": {"v": {"runtime": "openvino", "precision": "fp32", "path": "model"}}},
            "variants.v.path: model holds no .xml model",
        ),
        ({"parity": {"text": "a.txt", "column": "x"}}, "parity.text: a.txt is plain text"),
        ({"parity": {"text": "hf://a/b"}}, "parity.text: this is no address of a hub data set"),
        ({"calibration": {"text": "a.JSONL"}}, "calibration.text: a.JSONL cannot be read"),
        (
            {"parity": {"text": "a.txt"}, "calibration": {"text": "same.txt"}},
            "the calibration text",
        ),
    ],
)
def test_preflight(config, changes, message):
    check_local(config(), "c.yaml")
    with pytest.raises(AssayError, match=r"^c\.yaml: ") as caught:
        check_local(config(**changes), "c.yaml")
    assert message in str(caught.value)


def test_a_folder_with_no_tokenizer(config):
    Path("model/tokenizer.json").unlink()
    with pytest.raises(AssayError, match=r"models\.m: the model has no tokenizer"):
        check_local(config(), "c.yaml")


def test_a_ready_made_model_may_not_lie_where_the_workflow_writes(config):
    (folder := Path("results/m/variants/v")).mkdir(parents=True)
    (folder / "model.onnx").touch()
    variant = {"runtime": "onnxruntime", "precision": "fp32", "path": str(folder)}
    with pytest.raises(AssayError, match="the workflow rewrites what is in results/m"):
        check_local(config(variants={"v": variant}), "c.yaml")


def test_a_width_that_no_kernel_takes(config):
    write_model(Path("odd"), intermediate_size=200)
    with pytest.raises(
        AssayError, match=r"variants\.rtn\.precision: the 200 inputs of .*down_proj"
    ):
        check_local(config(models={"m": "odd"}), "c.yaml")


def test_a_head_size_that_onnx_runtime_lacks(config):
    write_model(Path("odd"), head_dim=24)
    odd, openvino = {"m": "odd"}, {"v": {"runtime": "openvino", "precision": "fp32"}}
    with pytest.raises(AssayError, match=r"variants\.rtn\.runtime: m has a head size of 24"):
        check_local(config(models=odd), "c.yaml")
    check_local(config(models=odd, variants=openvino), "c.yaml")


def test_a_rotary_size_that_onnx_runtime_lacks(config):
    write_model(Path("odd"), family="phi3", partial_rotary_factor=0.75, pad_token_id=None)
    with pytest.raises(AssayError, match=r"variants\.rtn\.runtime: m has a rotary size of 24"):
        check_local(config(models={"m": "odd"}), "c.yaml")


def test_a_hub_model_is_checked_from_its_config_unless_the_hub_is_down(config, monkeypatch):
    too_long = config(models={"m": "a/b"}, parity={})
    monkeypatch.setattr(hub, "fetch_config", lambda model: Path("model"))
    with pytest.raises(AssayError, match=r"parity\.length"):
        check_hub(too_long, ["m"], "c.yaml")

    def down(model):
        raise hub.DownloadError("down")

    monkeypatch.setattr(hub, "fetch_config", down)
    check_hub(too_long, ["m"], "c.yaml")


def test_calibration_reaches_the_specs_of_gptq_only(config):
    before, after = specs(config()), specs(config(calibration={"samples": 3}))
    assert before.parity("m", "gptq", "cpu", "default") != after.parity(
        "m", "gptq", "cpu", "default"
    )
    assert before.parity("m", "rtn", "cpu", "default") == after.parity("m", "rtn", "cpu", "default")


@pytest.mark.parametrize("file", ["model/model.safetensors", "model/tokenizer.json", "a.txt"])
def test_a_changed_file_reaches_the_specs_downstream(config, file):
    settings = config(parity={"text": "a.txt"})
    before = specs(settings).parity("m", "rtn", "cpu", "default")
    os.utime(file, (1, 1))
    assert specs(settings).parity("m", "rtn", "cpu", "default") != before


@pytest.mark.parametrize("file", ["adapter/adapter_model.safetensors", "model/model.safetensors"])
def test_a_changed_adapter_or_base_reaches_the_specs_downstream(config, file):
    write_adapter(Path("model"), Path("adapter"))
    settings = config(models={"m": "adapter"})
    before = specs(settings).parity("m", "rtn", "cpu", "default")
    os.utime(file, (1, 1))
    assert specs(settings).parity("m", "rtn", "cpu", "default") != before


def test_an_edited_model_card_reruns_nothing(config):
    before = specs(config()).parity("m", "rtn", "cpu", "default")
    Path("model/README.md").write_text("Notes.")
    assert specs(config()).parity("m", "rtn", "cpu", "default") == before


def test_a_fingerprint_follows_imports_and_nothing_else(tmp_path):
    package = shutil.copytree(Path(assay.__file__).parent, tmp_path / "assay")

    def changed_by(file):
        stages = ["quantize", "onnx_variant", "openvino_variant", "benchmark"]
        before = [fingerprint.__wrapped__(f"assay.stages.{s}", package=package) for s in stages]
        (package / file).write_text((package / file).read_text() + "\n")
        after = [fingerprint.__wrapped__(f"assay.stages.{s}", package=package) for s in stages]
        return [stage for stage, a, b in zip(stages, before, after, strict=True) if a != b]

    assert changed_by("quantize/gptq.py") == ["quantize"]
    assert changed_by("runtimes/onnx/bind.py") == ["onnx_variant"]
    assert changed_by("measure/timing.py") == ["benchmark"]
    assert changed_by("report/rows.py") == changed_by("config/schema.py") == []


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


def test_a_crash_is_logged_without_its_token(tmp_path):
    script = """
import sys
from types import SimpleNamespace as Names
from assay.workflow.job import running
job = Names(rule="r", log=["job.log"], input={}, output=["o"], threads=1, wildcards=None,
            resources={}, params=Names(spec='{"settings": {}}'))
with running(job):
    print("warning:", sys.argv[1], file=sys.stderr)
    raise OSError(f"refused {sys.argv[1]}")
"""
    command = [sys.executable, "-c", script, "hf_" + "x" * 34]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "r failed: OSError: refused ***\n")
    assert "hf_x" not in (tmp_path / "job.log").read_text()
    assert failure_in(tmp_path / "job.log") == "OSError: refused ***"


def test_a_job_that_left_no_reason_was_killed(tmp_path):
    (tmp_path / "job.log").write_text("12:00:00 gptq layers: 3/30\n")
    assert "killed" in failure_in(tmp_path / "job.log")
