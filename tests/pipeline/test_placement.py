"""What jobs declare on a cluster and on several GPUs, and how they share the GPUs."""

import errno
import fcntl
import os
import threading
import tomllib
from types import SimpleNamespace

import pynvml
import pytest
import yaml
from packaging.requirements import Requirement
from snakemake.iocontainers import Wildcards

from assay.config import Config
from assay.errors import AssayError
from assay.gpus import VISIBLE, visible
from assay.measure.machine import graphics_cards
from assay.workflow.claims import claim
from assay.workflow.needs import Needs
from assay.workflow.placement import Placement
from assay.workflow.specs import Specs

from project import Project
from tiny import ROOT

VARIANTS = {
    "q": {"runtime": "onnxruntime", "precision": "int4", "method": "gptq", "devices": "cuda"},
    "split": {
        "runtime": "onnxruntime",
        "precision": "fp16",
        "tensor_parallel": 2,
        "devices": "cuda",
    },
    "ov": {"runtime": "openvino", "precision": "int4", "settings": {"threads": 3}},
}
POINT = {"batch": "1", "sequence": "8", "settings": "default"}


@pytest.fixture
def declared(builds):
    def ask(kind, on_cluster, variants=VARIANTS, attempt=1, **wildcards):
        config = Config(models={"m": str(builds.source)}, variants=variants, parity={"length": 64})
        recipes, engine = (
            Specs(config, ROOT / "envs").recipes,
            SimpleNamespace(is_on_cluster=on_cluster),
        )
        placement = Placement(config, recipes, Needs(config, recipes), engine)
        job = Wildcards(fromdict={"model": "m", **wildcards})
        found = {
            name: value(job, attempt) if name in ("mem_mb", "runtime") else value(job)
            for name, value in placement(kind).items()
        }
        environment = placement.environment(kind)(job).rpartition("/")[2]
        return SimpleNamespace(**found, threads=placement.threads(job), environment=environment)

    return ask


def test_on_a_cluster(declared):
    point = declared("trial", True, variant="q", device="cuda", **POINT)
    assert (point.gpu, point.threads, point.machine, point.slurm_extra) == (
        1,
        4,
        100,
        "--exclusive",
    )
    again = declared("trial", True, attempt=3, variant="q", device="cuda", **POINT)
    assert (again.mem_mb, again.runtime) == (4 * point.mem_mb, 4 * point.runtime)
    skipped = declared("trial", True, variant="q", device="cuda", **POINT | {"sequence": "9" * 12})
    assert skipped.runtime <= point.runtime
    assert declared("parity", True, variant="split", device="cuda").gpu == 2
    assert declared("parity", True, variant="q", device="cuda:2").gpu == 3
    on_cpu = declared(
        "trial", True, variant="ov", device="cpu", **POINT | {"settings": "threads-3"}
    )
    assert (on_cpu.gpu, on_cpu.threads, on_cpu.environment) == (0, 3, "cpu.yaml")


def test_calibration_and_the_reference_take_a_gpu_when_there_is_one(declared, request):
    def jobs(on_cluster, **keys):
        kinds = [("quantize", {"recipe": "rtn-int8"}), ("reference", {})]
        kinds += [] if keys else [("quantize", {"recipe": "gptq-int4"})]
        return [declared(kind, on_cluster, **keys, **own).gpu for kind, own in kinds]

    assert jobs(True) == [0, 1, 1]
    assert jobs(True, variants={"ov": VARIANTS["ov"]}) == [0, 0]
    assert jobs(False) == [0, *[bool(visible())] * 2]
    request.getfixturevalue("nvml")
    assert jobs(False) == [0, 1, 1]
    assert declared("reference", False).environment == "cuda.yaml"


def test_a_local_grid_spreads_over_the_gpus(declared, nvml):
    one, two = (declared("trial", False, variant=v, device="cuda", **POINT) for v in ("q", "split"))
    assert [(job.gpu, job.machine) for job in (one, two)] == [(1, 33), (2, 66)]


@pytest.mark.parametrize(
    ("listed", "names"),
    [("2,0", "20"), ("GPU-1a", "1"), ("", ""), ("-1", ""), ("0,7,1", "0"), ("GPU-", "")],
)
def test_visible_gpus(nvml, monkeypatch, listed, names):
    monkeypatch.setenv(VISIBLE, listed)
    assert "".join(gpu.name[-1] for gpu in visible()) == names


def test_an_unreadable_gpu_hides_no_other(nvml, monkeypatch):
    def handle_of(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return index

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle_of)
    assert [gpu.name for gpu in visible()] == ["Card 0", "Card 2"]
    monkeypatch.setenv(VISIBLE, "2,1")
    assert [gpu.name for gpu in visible()] == ["Card 2"]
    with pytest.raises(AssayError, match="NVML cannot read GPU 1: Insufficient Permissions"):
        claim("cuda", 2)


def test_one_job_to_a_gpu(nvml, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with claim("cuda:1", 1):
        assert VISIBLE not in os.environ
        pair = claim("cuda", 2)
        assert os.environ.pop(VISIBLE) == "GPU-0abc,GPU-2abc"
        waiting = threading.Thread(target=lambda: claim("cuda", 1).close())
        waiting.start()
        waiting.join(0.5)
        assert waiting.is_alive()
        pair.close()
        waiting.join()
        assert os.environ.pop(VISIBLE) in ("GPU-0abc", "GPU-2abc")
    with pytest.raises(AssayError, match="needs 4 NVIDIA GPUs, and this machine shows 3"):
        claim("cuda:3", 1)


def test_gpus_are_not_shared_out_without_locks(nvml, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(AssayError, match="this file system has no locks"):
        claim("cuda", 1)
    monkeypatch.setenv(VISIBLE, "1")
    with claim("cuda", 1):
        assert os.environ[VISIBLE] == "GPU-1abc"


def test_other_makers_cards_are_told_apart(tmp_path):
    for number, card in enumerate(["1002:740F", "1002:740F", "8086:56A0"]):
        (folder := tmp_path / f"renderD{128 + number}" / "device").mkdir(parents=True)
        (folder / "uevent").write_text(f"DRIVER=x\nPCI_ID={card}\n")
    assert graphics_cards(tmp_path) == ["PCI 1002:740F", "PCI 8086:56A0"]


@pytest.mark.skipif(bool(visible()), reason="it has a GPU")
def test_a_missing_gpu_starts_no_job(builds, tmp_path):
    config = {"models": {"m": str(builds.source)}, "variants": {"q": VARIANTS["q"]}}
    lengths = dict.fromkeys(("parity", "calibration"), {"length": 64})  # noqa: RUF024
    outcome = Project(tmp_path, config | lengths).run()
    assert (outcome.code, outcome.started) == (1, {})
    assert "variants.q: cuda needs 1 NVIDIA GPU, and this machine shows 0" in outcome.text


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_an_environment_has_each_library_at_its_tested_version(name):
    *conda, pip = yaml.safe_load((ROOT / "envs" / f"{name}.yaml").read_text())["dependencies"]
    renamed = {"pytorch-cpu=": "torch==", "onnxruntime-gpu=": "onnxruntime=", "===": "=="}
    text = "\n".join([*conda[1:], *pip["pip"]])
    for old, new in renamed.items():
        text = text.replace(old, new)
    pins = set(text.split()) - {"pip"}
    assert pins <= set((ROOT / "envs" / "constraints.txt").read_text().split())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    missing = {Requirement(r).name for r in project["dependencies"]} - {
        Requirement(p).name for p in pins
    }
    assert missing == {"snakemake"}
