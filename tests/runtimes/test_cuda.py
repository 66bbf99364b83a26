"""What is asked of CUDA and read from NVML, against stand-ins for both."""

import struct

import onnxruntime as ort
import psutil
import pynvml
import pytest
import torch

from assay.config import Config, Point
from assay.errors import AssayError
from assay.measure import timing
from assay.measure.trial import Trial, conditions
from assay.model.torch_device import torch_device
from assay.pipeline.preflight import check_devices
from assay.runtimes.onnx.run import loading, shared_cache
from assay.runtimes.onnx.run import loading as providers
from assay.runtimes.onnx.run.shared_cache import SharedCacheSession

from builds import load

PTX, CUBIN, ONLY, FAMILY = 1, 2, 1 << 20, 1 << 21
WHEEL = [(CUBIN, 75, 0), (CUBIN, 80, 0), (CUBIN, 90, ONLY), (CUBIN, 120, ONLY)]


@pytest.fixture
def cuda_build(monkeypatch):
    """Graphs load on the CPU. Returns the CUDA provider's options for each load."""
    asked, session = [], ort.InferenceSession

    def on_the_cpu(graph, options, given, **keys):
        asked.append(given[0][1] | {"enable_mem_pattern": options.enable_mem_pattern})
        loaded = session(graph, options, ["CPUExecutionProvider"], **keys)
        is_mixed = any(word in graph.read_bytes() for word in (b"Greater", b"position_ids"))
        if asked[-1]["enable_cuda_graph"] == "1" and is_mixed:  # as the real provider has it
            raise loading.native.Fail("This session cannot use the graph capture feature")
        return loaded

    monkeypatch.setattr(ort, "get_available_providers", lambda: list(providers.PROVIDERS.values()))
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(ort, "InferenceSession", on_the_cpu)
    monkeypatch.setattr(loading, "refuse_fallback", lambda *_: None)
    return asked


@pytest.fixture
def fp16(builds_of, name):
    return builds_of(name).variant("onnxruntime", "fp16")


@pytest.mark.parametrize(("name", "captures"), [("tied", "1"), ("phi3", "0"), ("traced-gpt2", "0")])
def test_a_graph_is_loaded_once(fp16, cuda_build, captures):
    load(fp16, device="cuda")
    assert [options["enable_cuda_graph"] for options in cuda_build] == [captures]


@pytest.mark.parametrize("name", ["phi3"])
def test_a_cuda_graph_that_is_asked_for_in_vain_is_an_error(fp16, cuda_build):
    with pytest.raises(AssayError, match="cannot be captured"):
        load(fp16, device="cuda", cuda_graph=True)


@pytest.mark.parametrize("name", ["tied"])
def test_an_operator_that_cuda_lacks_is_named_before_the_capture(fp16, cuda_build, monkeypatch):
    def lacking(graph, settings, captures=False):
        raise loading.native.Fail("graph capture") if captures else AssayError("cannot run MatMul")

    monkeypatch.setattr(shared_cache, "load", lacking)
    with pytest.raises(AssayError, match="cannot run MatMul"):
        load(fp16, device="cuda")


@pytest.mark.parametrize(("name", "is_exact"), [("tied", True), ("traced-jamba", False)])
def test_the_arena_is_exact_where_shapes_repeat(fp16, cuda_build, is_exact, monkeypatch, tmp_path):
    monkeypatch.setattr(SharedCacheSession, "prepare", lambda *_: None)
    point = Point(device="cuda", batch=1, sequence=8, new_tokens=4, warmup=0, runs=1)
    Trial(variant=fp16, point=point, cores=1).open(tmp_path)
    load(fp16, device="cuda")
    exact = [own.get("arena_extend_strategy") == "kSameAsRequested" for own in cuda_build]
    assert exact == [not own["enable_mem_pattern"] for own in cuda_build] == [is_exact, False]


def test_a_gpu_that_shares_the_hosts_memory(builds, nvml, monkeypatch, tmp_path):
    def unknown(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    folder = builds.variant("onnxruntime", "fp32")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", unknown)
    monkeypatch.setattr(Trial, "open", lambda *_: load(folder))
    point = Point(device="cuda", batch=1, sequence=8, new_tokens=4, warmup=0, runs=1)
    trial = Trial(variant=folder, point=point, cores=1)
    assert trial.obstacle() is None
    assert timing.time_trial(trial, tmp_path).figures.gpu_memory_mb is None
    shared = f"Card 0, {psutil.virtual_memory().total / 1e9:.0f} GB; "
    assert conditions(folder, "cuda", 1, {}).hardware.startswith(shared)


def library(path, pieces):
    """An ELF file with a fat binary for each piece of code, as nvcc lays them out."""
    code = b""
    for kind, capability, flags in pieces:
        entry = struct.pack("<HHIQ12xI8xQ16x", kind, 0x101, 64, 8, capability, flags) + bytes(8)
        code += struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entry)) + entry + bytes(8)
    names = b"\0.shstrtab\0.nv_fatbin\0"
    sections = [(0, 0, 0), (1, 64, len(names)), (11, 64 + len(names), len(code))]
    table = b"".join(struct.pack("<I20xQQ24x", *section) for section in sections)
    header = struct.pack("<4s36xQ10xHHH", b"\x7fELF", 64 + len(names) + len(code), 64, 3, 1)
    path.write_bytes(header + names + code + table)
    return path


def capabilities(monkeypatch, *each):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda n: divmod(each[n], 10))


def preflight(runtime, device):
    variants = {"v": {"runtime": runtime, "precision": "fp16"}}
    check_devices(Config(models={"m": "a/b"}, variants=variants), [("v", device)], False, "c.yaml")


@pytest.mark.parametrize(
    ("pieces", "runs", "refused"),
    [
        (WHEEL, [75, 80, 89, 90, 120], [70, 100, 103, 110, 121]),
        ([(CUBIN, 86, 0), (CUBIN, 100, FAMILY)], [86, 89, 103], [80, 90, 120]),
        ([(PTX, 90, 0)], [90, 100, 121], [89]),
    ],
)
def test_a_gpu_that_onnx_runtime_has_no_code_for(
    pieces, runs, refused, nvml, cuda_build, monkeypatch, tmp_path
):
    built = library(tmp_path / "provider.so", pieces)
    monkeypatch.setattr(providers, "_CUDA_LIBRARY", built, raising=False)
    for capability in runs:
        capabilities(monkeypatch, *[capability] * 3)
        preflight("onnxruntime", "cuda")
    for capability in refused:
        capabilities(monkeypatch, runs[0], capability, runs[0])
        preflight("onnxruntime", "cuda:2")
        with pytest.raises(AssayError, match=rf"no code for the Card 1 \(sm_{capability}\)"):
            preflight("onnxruntime", "cuda")


def test_a_gpu_that_torch_has_no_code_for(nvml, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90a", "compute_120"])
    capabilities(monkeypatch, 70, 86, 121)
    assert [str(torch_device(name)) for name in ("auto", "cuda:1", "cuda:2")] == [
        *("cpu", "cuda:1", "cuda:2")
    ]
    with pytest.raises(AssayError, match="torch has no code for the Card 0"):
        preflight("pytorch", "cuda")
