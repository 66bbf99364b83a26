"""Tensor-parallel shards, on the CPU. The test does the reductions between them."""

import os
import shutil
import signal

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from assay.config import Variant
from assay.errors import AssayError
from assay.gpus import visible
from assay.runtimes.onnx.run import tensor_parallel

from builds import Builds, dequantized, load
from paths import ROWS, check_every_path, close
from tiny import oracle, shared, write_model


def joined(folder, file, count, reducing=True):
    """All ranks in one graph, in which each AllReduce is the sum of every rank's input to it."""
    models = [onnx.load(folder / f"rank{rank}.{file}") for rank in range(count)]
    models = [onnx.compose.add_prefix(model, f"{rank}/") for rank, model in enumerate(models)]
    whole = onnx.ModelProto()
    whole.CopyFrom(models[0])
    whole.graph.Clear()
    reductions = [[n for n in model.graph.node if n.op_type == "AllReduce"] for model in models]
    assert len(reductions[0]) == 4
    for same in zip(*reductions, strict=True):
        parts = [node.input[0] for node in same]
        for node in same:
            node.op_type, node.domain = "Sum", ""
            node.input[:] = parts if reducing else node.input[:]
    for model in models:
        for attribute in (a for node in model.graph.node for a in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 1
        whole.graph.MergeFrom(model.graph)
    return ort.InferenceSession(whole.SerializeToString())


def run(session, tokens, past=None):
    """Each rank's logits, and the caches to go on with."""
    feed = dict(past or {})
    cached = next(iter(feed.values())).shape[2] if feed else 0
    for port in session.get_inputs():
        if port.name.endswith("input_ids"):
            feed[port.name] = np.array([tokens])
        elif port.name.endswith("attention_mask"):
            feed[port.name] = np.ones((1, cached + len(tokens)), np.int64)
        elif not past:
            dtype = np.float16 if "16" in port.type else np.float32
            feed[port.name] = np.zeros((1, port.shape[1], 0, port.shape[3]), dtype)
    named = dict(
        zip((port.name for port in session.get_outputs()), session.run(None, feed), strict=True)
    )
    caches = {
        k.replace("present", "past_key_values"): v for k, v in named.items() if "present" in k
    }
    return [value[0] for name, value in named.items() if name.endswith("logits")], caches


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("biased", {"precision": "fp32"}),
        ("gemma3", {"precision": "fp32"}),
        ("qwen3", {"precision": "fp32"}),
        ("glm4", {"precision": "fp32"}),
        ("tied", {"precision": "int4", "group_size": 128}),  # groups that straddle the ranks
        ("biased", {"precision": "int8", "symmetric": True}),
    ],
)
def test_the_shards_add_up_to_the_model(builds_of, name, keys, tmp_path):
    builds = builds_of(name)
    recipe = Variant(runtime="onnxruntime", **keys).recipe
    floats = dequantized(builds.weights(recipe), tmp_path / "floats") if recipe else builds.source
    (expected,) = oracle(floats, [ROWS[0][:31]])
    folder = builds.variant("onnxruntime", **keys, tensor_parallel=2)
    logits, caches = run(joined(folder, "model.onnx", 2), ROWS[0][:30])
    close(logits, [expected[:30]] * 2)
    step, _ = run(joined(folder, "model_last_logits.onnx", 2), ROWS[0][30:31], caches)
    close(step, [expected[30:]] * 2)
    apart, _ = run(joined(folder, "model.onnx", 2, reducing=False), ROWS[0][:30])
    assert np.abs(apart[0] - expected[:30]).max() > 1


def test_four_ranks_in_fp16_each_hold_a_quarter_of_the_layers(tmp_path):
    builds = Builds(write_model(tmp_path / "model", num_key_value_heads=4), tmp_path)
    whole, folder = (builds.variant("onnxruntime", "fp16", tensor_parallel=n) for n in (1, 4))
    logits, _ = run(joined(folder, "model.onnx", 4), ROWS[0])
    np.testing.assert_allclose(logits, oracle(builds.source, ROWS[:1]) * 4, atol=0.1)
    table = 272 * 128 * 2
    layers = (whole / "model.onnx.data").stat().st_size - table
    assert (folder / "rank3.model.onnx.data").stat().st_size - table < 0.26 * layers


def test_what_cannot_be_split(builds, tmp_path):
    with pytest.raises(AssayError, match=r"3 ranks cannot share 2 key heads.* Use 2 or 1"):
        builds.variant("onnxruntime", "fp32", tensor_parallel=3)
    ordered = Builds(shared("checkpoints/llama-tiny-autogptq-4bit-g32-asym-descact"), tmp_path)
    with pytest.raises(AssayError, match="desc_act"):
        ordered.variant("onnxruntime", "int4", tensor_parallel=2)


@pytest.mark.skipif(ort.has_collective_ops(), reason="this ONNX Runtime has NCCL")
def test_without_nccl_it_says_so(builds):
    with pytest.raises(AssayError, match="built with NCCL"):
        load(builds.variant("onnxruntime", "fp32", tensor_parallel=2))


def test_the_ranks_processes_run_in_step_and_end_together(tmp_path, monkeypatch):
    """In this model rank 1 adds nothing, so rank 0 is right with no reduction."""

    def first_half_only(model):
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[:, 64:] = layer.mlp.down_proj.weight[:, 96:] = 0

    builds = Builds(write_model(tmp_path / "model", edit=first_half_only), tmp_path)
    built = builds.variant("onnxruntime", "fp32", tensor_parallel=2)
    monkeypatch.setattr(tensor_parallel, "require_nccl", lambda: None)
    with pytest.raises(AssayError, match=r"rank \d: .*AllReduce"):
        load(built)
    folder = shutil.copytree(built, tmp_path / "copy")
    for path in folder.glob("*.onnx"):
        model = onnx.load(path, load_external_data=False)
        for node in (node for node in model.graph.node if node.op_type == "AllReduce"):
            node.op_type, node.domain = "Identity", ""
        path.write_bytes(model.SerializeToString())
    session = load(folder)
    check_every_path(session, oracle(builds.source, ROWS))
    os.kill(session.processes[1], signal.SIGKILL)
    with pytest.raises(AssayError, match="The other ranks were stopped"):
        session.feed([[1]] * 3)
    with pytest.raises(ProcessLookupError):
        os.kill(session.processes[0], 0)


@pytest.mark.gpu
@pytest.mark.skipif(len(visible()) < 2 or not ort.has_collective_ops(), reason="it needs NCCL")
def test_two_gpus(builds):
    session = load(builds.variant("onnxruntime", "fp16", tensor_parallel=2), device="cuda")
    assert not builds.breaches(session, "fp16")
