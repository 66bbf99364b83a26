import os
import tempfile
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import settings

from assay import gpus  # importing assay also turns the runtimes' telemetry off

# Two workers and their jobs share the cores, so no idle thread may spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="rewrite tests/pipeline/versions.json")


def pytest_configure(config):
    """Workers inherit the folder in which `builds` keeps what they share."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="assay-builds-")
        os.environ["ASSAY_TEST_RUN"] = os.path.realpath(folder.name)
        config.add_cleanup(folder.cleanup)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpus.visible():
        pytest.skip("there is no NVIDIA GPU")


@pytest.fixture
def nvml(monkeypatch):
    """Three GPUs, which exist for NVML alone. Returns the bytes in use on each."""
    used = [0, 0, 0]
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(used),
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetUUID": "GPU-{}abc".format,
        "nvmlDeviceGetName": "Card {}".format,
        "nvmlDeviceGetCudaComputeCapability": lambda _: (8, 6),
        "nvmlDeviceGetMemoryInfo": lambda n: SimpleNamespace(total=8 * 10**9, used=used[n]),
    }.items():
        monkeypatch.setattr(gpus.pynvml, name, function)
    monkeypatch.setattr(gpus, "_all", gpus._all.__wrapped__)
    monkeypatch.setenv(gpus.VISIBLE, "")  # so that it is restored
    monkeypatch.delenv(gpus.VISIBLE)
    return used


@pytest.fixture(scope="session")
def builds_of():
    from builds import shared_builds
    from tiny import FAMILY_MODELS, MODELS
    from traced import TRACED_MODELS

    return cache(lambda name: shared_builds(name, **(MODELS | FAMILY_MODELS | TRACED_MODELS)[name]))


@pytest.fixture(scope="session")
def builds(builds_of):
    return builds_of("tied")


@pytest.fixture(params=["tied", "biased"])
def banded(request, builds_of, monkeypatch):
    """Builds, and a budget that gives 8 bits to the common tokens' rows but not the rare ones'.

    In a random model no token is common, so the measured losses are overruled.
    """
    from assay.checkpoint import Checkpoint
    from assay.config import Recipe
    from assay.quantize.gptq import sensitivity
    from assay.quantize.precisions import Precisions

    def favouring_common_tokens(*arguments, measure=sensitivity.study):
        survey, losses = measure(*arguments)
        return survey, {matrix: kl + ("common" in matrix.name) for matrix, kl in losses.items()}

    monkeypatch.setattr(sensitivity, "study", favouring_common_tokens)
    builds = builds_of(request.param)
    least = Precisions(Checkpoint(builds.source).architecture, Recipe(method="gptq", bits=4))
    return builds, {"bits_per_weight": round(least.bits_per_weight + 0.12, 2)}


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """For tests that are marked `network`."""
    from builds import Builds

    return Builds("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("real"))


@pytest.fixture
def as_if_vnni(monkeypatch):
    """For tests of which group size OpenVINO is asked for, on any processor."""
    monkeypatch.setattr("assay.runtimes.openvino.run.compiler.rounds_activations", lambda: True)
