"""A device is used or refused. The tests marked `gpu` need an NVIDIA GPU and envs/cuda.yaml."""

from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import openvino as ov
import pytest

import assay
from assay.config import Point, Settings
from assay.errors import AssayError
from assay.gpus import visible
from assay.measure import timing
from assay.measure.trial import Trial, conditions
from assay.reference import write_reference
from assay.runtimes.onnx.run import loading, shared_cache

from builds import load
from paths import ROWS, check_every_path
from tiny import oracle

STATIC = {"static": {"context": 64, "window": 16}}


@pytest.mark.skipif(bool(visible()) or ov.Core().available_devices != ["CPU"], reason="it has one")
@pytest.mark.parametrize(
    ("runtime", "device", "message"),
    [
        ("pytorch", "cuda", "not built for CUDA|torch finds no cuda"),
        ("onnxruntime", "cuda:1", "has no CUDAExecutionProvider|did not start"),
        ("onnxruntime", "migraphx", "has no MIGraphXExecutionProvider"),
        ("onnxruntime", "directml", "has no DmlExecutionProvider"),
        ("onnxruntime", "npu", "does not run on npu"),
        ("openvino", "gpu", "OpenVINO finds no gpu, only CPU"),
        ("openvino", "npu", "OpenVINO finds no npu"),
        ("openvino", "tpu", "'tpu' is not supported"),
    ],
)
def test_a_missing_device_is_an_error(builds, runtime, device, message):
    with pytest.raises(AssayError, match=message):
        assay.load(builds.variant(runtime, "fp32"), device=device)


@pytest.mark.skipif(bool(visible()), reason="it has one")
def test_a_reference_does_not_go_to_the_cpu_unless_it_may(builds, tmp_path):
    with pytest.raises(AssayError, match="use the device cpu"):
        write_reference(builds.source, builds.texts("parity"), tmp_path / "reference", "cuda")
    write_reference(builds.source, builds.texts("parity"), tmp_path / "reference", "auto")
    assert '"device": "cpu"' in (tmp_path / "reference" / "manifest.json").read_text()


@pytest.mark.skipif(bool(visible()), reason="it has one")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtimes_own_fall_back_is_refused(builds, monkeypatch):
    """Given a provider that it lacks, it warns and goes on."""
    monkeypatch.setattr(ort, "get_available_providers", lambda: list(loading.PROVIDERS.values()))
    with pytest.raises(AssayError, match="CUDAExecutionProvider did not start on cuda"):
        load(builds.variant("onnxruntime", "fp32"), device="cuda")


def test_work_that_a_provider_leaves_to_the_cpu_is_refused(builds):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    real = ort.InferenceSession(builds.variant("onnxruntime", "int4") / "model.onnx", options)
    parts = real.get_provider_graph_assignment_info()
    shapes = [part for part in parts if part.get_nodes()[0].op_type in ("Shape", "Gather", "Cast")]

    def started(on_cpu):
        names = ["CUDAExecutionProvider", "CPUExecutionProvider"]
        keys = {
            "get_providers": lambda: names,
            "get_provider_graph_assignment_info": lambda: on_cpu,
        }
        return SimpleNamespace(**keys)

    assert shapes
    loading.refuse_fallback(started(shapes), "cuda")
    with pytest.raises(AssayError, match="GatherBlockQuantized, GroupQueryAttention, MatMulNBits"):
        loading.refuse_fallback(started(parts), "cuda")


def test_the_static_int4_graph_in_openvino(builds):
    assert not builds.breaches(load(builds.variant("openvino", "int4", **STATIC)), "int4")


def trial(folder, device, batch=2):
    point = Point(device=device, batch=batch, sequence=8, new_tokens=4, warmup=1, runs=2)
    return Trial(variant=folder, point=point, cores=1, settings=Settings())


def test_a_point_records_its_gpu_and_what_it_added_there(builds, nvml, monkeypatch, tmp_path):
    folder, nvml[1] = builds.variant("onnxruntime", "fp32"), 300e6

    def opened(*_):
        nvml[0] += 7e6
        nvml[1] += 50e6
        return load(folder)

    monkeypatch.setattr(Trial, "open", opened)
    assert timing.time_trial(trial(folder, "cuda:1"), tmp_path).figures.gpu_memory_mb == 50
    assert timing.time_trial(trial(folder, "cpu"), tmp_path).figures.gpu_memory_mb is None
    assert conditions(folder, "cuda:1", 1, {}).hardware.startswith("Card 1, 8 GB; ")
    assert "and cuda has 8.0 GB" in trial(folder, "cuda", batch=10**6).obstacle()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("runtime", "keys"),
    [("pytorch", {}), ("onnxruntime", STATIC), ("onnxruntime", {"portable": True})],
)
def test_fp32_on_cuda(builds, runtime, keys):
    session = load(builds.variant(runtime, "fp32", **keys), device="cuda")
    check_every_path(session, oracle(builds.source, ROWS))


def test_only_a_step_that_is_replayed_counts_as_a_cuda_graph(builds):
    fused = load(builds.variant("onnxruntime", "fp16")).native
    assert shared_cache._can_replay(fused)
    for name, kind in [("logits", "tensor(float16)"), ("position_ids", "tensor(int64)")]:
        ports = [*fused.get_outputs(), SimpleNamespace(name=name, type=kind)]
        other = SimpleNamespace(get_inputs=fused.get_inputs, get_outputs=ports.copy)
        assert not shared_cache._can_replay(other)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_fused_graphs_on_cuda(builds, precision, cuda_graph):
    folder = builds.variant("onnxruntime", precision, activations="fp16")
    session = load(folder, device="cuda", cuda_graph=cuda_graph)
    assert not builds.breaches(session, precision)
    assert session.describe()["cuda_graph"] == str(cuda_graph).lower()


@pytest.mark.gpu
def test_compiled_pytorch_on_cuda(builds):
    session = load(builds.variant("pytorch", "fp32"), device="cuda", compile=True)
    check_every_path(session, oracle(builds.source, ROWS))


@pytest.mark.gpu
def test_the_reference_and_a_timed_point_on_cuda(builds, tmp_path):
    write_reference(builds.source, builds.texts("parity"), tmp_path / "reference", "cuda")
    logits = [
        np.load(folder / "logits.npy") for folder in (tmp_path / "reference", builds.reference())
    ]
    np.testing.assert_allclose(*logits, atol=1e-3)
    point = trial(builds.variant("onnxruntime", "fp16"), "cuda")
    assert timing.time_trial(point, tmp_path).figures.gpu_memory_mb > 0
