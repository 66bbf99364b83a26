"""The methods that another library carries out."""

from collections import Counter
from functools import cache

import onnx
import onnxruntime as ort
import pytest

from assay.runtimes.openvino.run.compiler import rounds_activations

from builds import BUILT, load, shared_builds
from stored import read_manifest
from tiny import MODELS

HAS_VNNI = rounds_activations()


@cache
def one_layer(name):
    """NNCF takes a while for each matrix."""
    return shared_builds(f"{name}-one-layer", **MODELS[name], num_hidden_layers=1)


def measured(builds, runtime, precision, **keys):
    folder = builds.variant(runtime, precision, **keys)
    figures = {"kl_mean": builds.kl(folder), "size": read_manifest(folder)["size_bytes"]}
    return Counter(figures | load(folder).kernels())


def compiled_operators(folder, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "compiled.onnx")
    ort.InferenceSession(folder / "model_last_logits.onnx", options)
    graph = onnx.load(tmp_path / "compiled.onnx", load_external_data=False).graph
    return Counter(node.op_type for node in graph.node)


def test_each_of_nncfs_keys_has_its_effect():
    builds = one_layer("tied")

    def int4(**keys):
        return measured(builds, "openvino", "int4", method="nncf", **keys)

    int8, plain = measured(builds, "openvino", "int8", method="nncf"), int4()
    assert (int8["FullyConnected[u8]"], plain["FullyConnected[u4]"]) == (8, 7)
    assert int8["kl_mean"] < 0.02 < plain["kl_mean"] < 0.3
    assert int4(embedding=True)["FullyConnected[u4]"] == 8
    assert 0 < int4(ratio=0.5, symmetric=True)["FullyConnected[i4]"] < 7
    assert int4(group_size=64)["size"] < plain["size"]
    for key in ("awq", "scale_estimation"):
        assert plain["kl_mean"] != int4(**{key: True})["kl_mean"] < 0.3


def test_each_key_of_dynamic_int8_has_its_effect(builds):
    def dynamic(**keys):
        return measured(builds, "onnxruntime", "int8", method="dynamic", **keys)

    plain, narrow = dynamic(), dynamic(reduce_range=True)
    assert dynamic(per_channel=True, reduce_range=True)["kl_mean"] < narrow["kl_mean"] < 0.05
    assert plain["kl_mean"] < min(0.02, narrow["kl_mean"] / 1.5 if HAS_VNNI else 1)
    table = 272 * 128
    assert dynamic(embedding=True)["size"] == pytest.approx(plain["size"] - 3 * table, abs=2000)


@pytest.mark.parametrize("runtime", BUILT)
@pytest.mark.parametrize("name", ["tied", "biased"])
def test_smoothquant_follows_alpha(name, runtime):
    balanced, lopsided = (
        measured(one_layer(name), runtime, "int8", method="smoothquant", alpha=alpha)
        for alpha in (0.5, 1)
    )
    folder = one_layer(name).variant(runtime, "int8", method="smoothquant", alpha=0.5)
    assert one_layer(name).parity(folder)["figures"]["path_kl"] < 1e-3
    assert balanced["FullyConnected[i8]"] == (8 if runtime == "openvino" else 0)
    if not HAS_VNNI:
        pytest.skip("without VNNI, the kernel's overflow hides the effect of alpha")
    assert balanced["kl_mean"] < min(0.02, lopsided["kl_mean"])


@pytest.mark.parametrize("method", ["dynamic", "smoothquant"])
@pytest.mark.parametrize("name", ["tied", "biased"])
def test_onnx_runtime_is_left_no_float_matmul(name, method, tmp_path):
    folder = one_layer(name).variant("onnxruntime", "int8", method=method)
    operators = compiled_operators(folder, tmp_path)
    assert operators["GroupQueryAttention"] == 1
    assert not {"MatMul", "FusedMatMul", "Gemm"} & operators.keys(), operators
