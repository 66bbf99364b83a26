from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from assay.errors import AssayError

from builds import Builds, exported_logits, load
from stored import read_manifest
from tiny import MODELS, oracle, write_model

ROW = np.random.default_rng(1).integers(256, size=12).tolist()


def graph(folder, name="model.onnx"):
    return onnx.load(folder / name, load_external_data=False).graph


@pytest.mark.parametrize("name", MODELS)
def test_the_exported_graph_is_standard_and_right_when_padded_on_the_left(builds_of, name):
    builds = builds_of(name)
    path = builds.exported() / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in graph(builds.exported()).node} == {""}

    logits = exported_logits(builds, [ROW, ROW[:5]])
    (expected,) = oracle(builds.source, [ROW])
    np.testing.assert_allclose(logits[0], expected, atol=2e-4)
    np.testing.assert_allclose(logits[1, 7:], expected[:5], atol=2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_every_fusion_fires_in_every_layer(builds_of, name):
    variant = builds_of(name).variant("onnxruntime", "int4")
    assert read_manifest(variant)["fusions"] == {
        "grouped_query_attention": 2,
        "packed_qkv": 2,
        "skip_norm": 4,
        "silu": 2,
        "packed_gate_up": 2,
    }
    operators = Counter(node.op_type for node in graph(variant).node)
    assert (operators["MatMulNBits"], operators["MatMul"]) == (9, 0)
    assert (operators["GroupQueryAttention"], operators["GatherBlockQuantized"]) == (2, 1)


def test_intermediate_graphs_hold_no_weights(builds):
    assert not graph(builds.exported()).initializer
    assert not graph(builds.optimized()).initializer


def test_the_released_interface(builds):
    folder = builds.variant("onnxruntime", "int4")
    caches = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    for name, positions in (("model.onnx", 0), ("model_last_logits.onnx", 1)):
        onnx.checker.check_model(folder / name)
        found = graph(folder, name)
        assert [value.name for value in found.input] == [
            "input_ids",
            "attention_mask",
            *(f"past_key_values.{cache}" for cache in caches),
        ]
        assert [value.name for value in found.output] == ["logits"] + [
            f"present.{c}" for c in caches
        ]
        assert found.output[0].type.tensor_type.shape.dim[1].dim_value == positions


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """A model whose gated product and residual stream pass fp16's 65504, as trained ones do."""

    def amplify(model):
        mlp = model.model.layers[0].mlp
        mlp.gate_proj.weight *= 200
        mlp.up_proj.weight *= 200
        mlp.down_proj.weight *= 2

    root = tmp_path_factory.mktemp("loud")
    return Builds(write_model(root / "model", edit=amplify), root)


def test_fp16_survives_activations_beyond_its_range(loud):
    import torch
    from transformers import AutoModelForCausalLM

    naive = AutoModelForCausalLM.from_pretrained(loud.source, dtype=torch.float16)
    assert not naive(torch.tensor([ROW])).logits.isfinite().all()

    # The CPU provider would widen fp16 and hide an overflow, so every fp16 value is made an output.
    model = onnx.load(loud.variant("onnxruntime", "fp16") / "model.onnx")
    halves = [value for value in model.graph.value_info if value.type.tensor_type.elem_type == 10]
    model.graph.output.extend(halves)
    feeds = {"input_ids": np.array([ROW]), "attention_mask": np.ones((1, len(ROW)), np.int64)}
    feeds |= {past.name: np.zeros((1, 2, 0, 32), np.float16) for past in model.graph.input[2:]}
    logits, *others = ort.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert len(halves) > 16
    assert all(np.isfinite(value).all() for value in others)
    np.testing.assert_allclose(logits[0], oracle(loud.source, [ROW])[0], atol=0.05)


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_quantized_weights_with_fp16_activations(builds, precision):
    session = load(builds.variant("onnxruntime", precision, activations="fp16"))
    assert session.describe()["cache_precision"] == "fp16"
    assert builds.breaches(session, precision) == []


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_weight_beyond_fp16_is_refused(tmp_path, runtime):
    source = write_model(tmp_path / "m", edit=lambda m: m.lm_head.weight[0, :1].fill_(1e5))
    with pytest.raises(AssayError, match="beyond the range of fp16"):
        Builds(source, tmp_path).variant(runtime, "fp16")
