"""Each runtime setting takes effect, or is refused."""

import numpy as np
import onnxruntime as ort
import openvino as ov
import pytest

from assay.config import Settings, Variant
from assay.errors import AssayError
from assay.runtimes.onnx.run import loading
from assay.runtimes.openvino.run import compiler

import foreign
from builds import Builds, load
from tiny import oracle, write_model

ROW = list(range(40, 80))


def last_logits(session):
    session.feed([ROW[:-1]])
    return session.feed([ROW[-1:]])[0].copy()


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize(
    ("precision", "key", "value"),
    [
        ("fp32", "cache_precision", "int8"),
        ("fp32", "cache_precision", "int4"),
        ("fp32", "cache_precision", "fp16"),
        ("int4", "cache_precision", "fp32"),
        ("int4", "activation_group_size", 0),
        ("int4", "activation_group_size", 16),
        ("fp32", "inference_precision", "bf16"),
    ],
)
def test_an_openvino_precision_changes_the_logits(builds, paged, precision, key, value):
    folder = builds.variant("openvino", precision)
    if key == "inference_precision" and "BF16" not in ov.Core().get_property(
        "CPU", "OPTIMIZATION_CAPABILITIES"
    ):
        pytest.skip("this processor has no bf16")
    if key == "activation_group_size" and not compiler.rounds_activations():
        pytest.skip("this processor has no VNNI")
    session = load(folder, paged_attention=paged, **{key: value})
    plain = last_logits(load(folder, paged_attention=paged))
    assert 0 < np.linalg.norm(last_logits(session) - plain) / np.linalg.norm(plain) < 0.5
    assert session.describe()[key] == str(value)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"activation_group_size": 64}, "activation_group_size 64 .* Use 32"),
        ({"activation_group_size": 5}, "activation_group_size 5 .* Use 32"),
        ({"threads": 9999}, "would run with threads"),
    ],
)
@pytest.mark.usefixtures("as_if_vnni")
def test_what_openvino_would_ignore_is_refused(builds, chosen, message):
    with pytest.raises(AssayError, match=message):
        load(builds.variant("openvino", "int4"), **chosen)


def test_without_vnni_no_rounding_is_claimed(builds, monkeypatch):
    monkeypatch.setattr(compiler, "rounds_activations", lambda: False)
    folder = builds.variant("openvino", "int4")
    assert load(folder).describe()["compute"] == "fp32"
    with pytest.raises(AssayError, match="has no VNNI"):
        load(folder, activation_group_size=16)


def test_openvino_switches_and_options_reach_the_compiled_model(builds):
    options = {"performance_hint_num_requests": "3", "CPU_DENORMALS_OPTIMIZATION": "false"}
    session = load(builds.variant("openvino", "fp32"), pinning=False, options=options)
    assert session.describe()["pinning"] == "false"
    assert session._compiled.get_property("PERFORMANCE_HINT_NUM_REQUESTS") == "3"


def test_an_option_for_half_of_the_cache_shows_in_its_precision(builds):
    folder, options = builds.variant("openvino", "fp32"), {"value_cache_precision": "u4"}
    session = load(folder, cache_precision="int8", options=options)
    assert session.describe()["cache_precision"] == "int8/int4"
    assert (last_logits(session) != last_logits(load(folder, cache_precision="int8"))).any()
    variant = Variant(runtime="openvino", precision="fp32")
    assert variant.precisions(Settings(options=options)) == ["fp32", "int4"]
    with pytest.raises(AssayError, match=r"cannot compile the model \(expect value_cache_type"):
        load(folder, cache_precision="fp16", options=options)


def test_a_head_size_that_cannot_be_paged_runs_stateful(tmp_path):
    builds = Builds(write_model(tmp_path / "model", head_dim=24), tmp_path)
    session = load(builds.variant("openvino", "fp32"))
    assert session.describe()["paged_attention"] == "false"
    np.testing.assert_allclose(last_logits(session), oracle(builds.source, [ROW])[0][-1], atol=2e-4)
    with pytest.raises(AssayError, match="multiple of 16, not 24"):
        load(builds.variant("openvino", "fp32"), paged_attention=True)


def test_onnx_options_reach_the_session(builds):
    options = {
        "Graph_Optimization_Level": "ort_enable_basic",
        "enable_mem_pattern": "false",
        "inter_op_num_threads": "3",
        "session.intra_op.allow_spinning": "Off",
    }
    given = load(
        builds.variant("onnxruntime", "fp32"), options=options
    ).native.get_session_options()
    assert given.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert (given.enable_mem_pattern, given.inter_op_num_threads) == (False, 3)
    assert given.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    for option in options.items():
        loading.check_option(*option)


@pytest.mark.parametrize(("chunk", "calls"), [(0, 1), (16, 3), (40, 1)])
def test_prompt_chunks(builds, chunk, calls):
    session = load(builds.variant("onnxruntime", "fp32"), prompt_chunk=chunk)
    session.feed([ROW])
    assert session.native_calls == calls


def test_chunks_are_refused_for_a_graph_that_copies_its_cache(builds):
    with pytest.raises(AssayError, match="prompt_chunk needs"):
        load(foreign.adopted(builds, "foreign-growing"), prompt_chunk=8)


@pytest.mark.parametrize(
    ("runtime", "name", "value", "message"),
    [
        (loading, "enable_mem_patern", "true", "Did you mean enable_mem_pattern"),
        (loading, "enable_mem_pattern", "maybe", "refuses the value 'maybe'"),
        (loading, "execution_mode", "paralel", "Did you mean ort_parallel"),
        (loading, "inter_op_num_threads", "two", "Write a whole number"),
        (loading, "session.intra_op.allow_spining", "1", "no such key"),
        (loading, "com.microsoft", "1", "no such key"),
        (compiler, "num_stream", "1", "Did you mean num_streams"),
        (compiler, "PERFORMANCE_HINT", "quick", "refuses the value 'quick'"),
    ],
)
def test_a_wrong_option_is_refused(runtime, name, value, message):
    with pytest.raises(AssayError, match=message):
        runtime.check_option(name, value)
