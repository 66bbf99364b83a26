"""A variant with our kernels, in our own session. tests/kernels holds them against transformers."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from assay import artifact
from assay.config import Config
from assay.errors import AssayError
from assay.pipeline.preflight import check_local
from assay.records import Manifest
from assay.runtimes.onnx.library import INSTRUCTION_SETS, LIBRARY, usable_instruction_sets

from builds import Builds, load
from cards import card_of, expected_text, only_letters, run_snippet
from own_kernels import Operator, error_of
from paths import ROWS
from stored import read_manifest
from tiny import FAMILY_MODELS, oracle, shared, write_model


def built(builds, precision="int4"):
    return builds.variant("onnxruntime", precision, kernels="assay")


@pytest.mark.parametrize("chosen", [{}, {"prompt_chunk": 7}, {"speculate": True}], ids=str)
@pytest.mark.parametrize("name", ["biased", "phi3", "gemma3"])
def test_ragged_rows_on_a_cache_that_grows_and_is_truncated(builds_of, name, chosen):
    folder = built(builds_of(name))
    expected = [Operator(folder).in_pieces(row, [61]) for row in ROWS]
    session, done = load(folder, capacity=61, **chosen), [0, 0, 0]
    for number, counts in enumerate([(20, 1, 7), (1, 1, 1), (2, 39, 1), (1, 1, 1), (37, 5, 5)] * 2):
        if number == 5:
            session.truncate(0 if name == "phi3" else 1)
            done = session.lengths or [0, 0, 0]
            counts = [count - cached or 1 for count, cached in zip(counts, done, strict=True)]
        spans = [slice(at, at + count) for at, count in zip(done, counts, strict=True)]
        rows = [row[span] for row, span in zip(ROWS, spans, strict=True)]
        logits = session.feed_all(rows) if number % 2 else session.feed(rows)
        for actual, whole, span in zip(logits, expected, spans, strict=True):
            np.testing.assert_array_equal(actual, whole[span] if number % 2 else whole[span][-1])
        done = [span.stop for span in spans]


@pytest.mark.parametrize("name", ["tied", *FAMILY_MODELS])
def test_parity(builds_of, name):
    builds = builds_of(name)
    assert builds.breaches(load(built(builds, "fp16")), "fp16") == []
    own, stock = builds.kl(built(builds)), builds.kl(builds.variant("onnxruntime", "int4"))
    assert own == pytest.approx(stock, rel=0.1)


@pytest.mark.parametrize("name", ["g32-asym-descact", "perchannel"])
def test_another_tools_integers(tmp_path, name):
    builds = Builds(shared(f"checkpoints/llama-tiny-autogptq-4bit-{name}"), tmp_path)
    expected = load(builds.variant("pytorch", "fp32")).feed_all(ROWS[:1])[0]
    assert error_of(load(built(builds)).feed_all(ROWS[:1])[0], expected) < 0.04


def test_the_first_qwens_sharpening(tmp_path):
    """It has no forward pass in transformers, so the stock graph is the oracle."""
    extra = {"seq_length": 8, "use_dynamic_ntk": False, "use_logn_attn": True}
    model = write_model(tmp_path / "model", family="qwen2", converted_from="qwen", **extra)
    builds = Builds(model, tmp_path)
    own, stock = (
        load(folder).feed_all(ROWS[:1])[0]
        for folder in (built(builds, "fp16"), builds.variant("onnxruntime", "fp32"))
    )
    assert error_of(own, stock) < 0.003 < error_of(own, oracle(model, ROWS[:1])[0]) / 10


def test_the_session_names_the_instruction_set_that_runs(builds):
    usable = usable_instruction_sets()
    assert load(built(builds)).describe()["instruction_set"] == usable[0]
    assert load(built(builds), instruction_set="plain").describe()["instruction_set"] == "plain"
    absent = next(name for name in INSTRUCTION_SETS if name not in usable)
    with pytest.raises(AssayError, match=f"lacks the instruction set {absent}. Use one of"):
        load(built(builds), instruction_set=absent)


def test_no_other_device_is_taken(builds):
    with pytest.raises(AssayError, match="kernels are for a CPU"):
        load(built(builds), device="cuda")


def test_the_folders_own_library_is_never_loaded(builds, tmp_path):
    """Not even if its manifest vouches for it."""
    with artifact.create(tmp_path / "copy", Manifest.read(built(builds))) as folder:
        ignored = shutil.ignore_patterns("manifest.json")
        shutil.copytree(built(builds), folder, dirs_exist_ok=True, ignore=ignored)
        (folder / LIBRARY).write_bytes(b"no library")
    logits = [load(one).feed_all(ROWS[:1])[0] for one in (built(builds), tmp_path / "copy")]
    np.testing.assert_array_equal(*logits)


def test_another_program_needs_nothing_of_ours_and_exits_cleanly(builds):
    script = f"""
import sys, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.register_custom_ops_library("./{LIBRARY}")
session = ort.InferenceSession("model.onnx", options)
feeds = {{one.name: np.zeros((1, 4, 0, 32), np.float16) for one in session.get_inputs()}}
print(session.run(None, feeds | dict(input_ids=[[9]], attention_mask=[[1]]))[0].argmax())
del session, options
assert "assay" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=built(builds))
    assert int(printed) == load(built(builds)).feed([[9]]).argmax()


def test_the_card(tmp_path):
    model = write_model(tmp_path / "model", edit=only_letters, tie_word_embeddings=False)
    folder = built(Builds(model, tmp_path), "fp16")
    assert run_snippet(folder) == expected_text(model) != ""
    assert LIBRARY in card_of(folder)


def test_a_variant_without_the_key_stays_stock(builds):
    folder = builds.variant("onnxruntime", "int4")
    assert builds.variant("onnxruntime", "int4", kernels="stock") == folder
    assert not (folder / LIBRARY).exists()
    assert b"llm_assay" not in (folder / "model.onnx").read_bytes()
    assert read_manifest(built(builds))["settings"]["kernels"] == "assay"


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"family": "gpt2", "pad_token_id": None}, "kernels: assay"), ({"head_dim": 528}, "512")],
)
def test_a_model_that_they_cannot_run_is_refused_before_any_job(tmp_path, keys, message):
    variants = {"v": {"runtime": "onnxruntime", "precision": "int4", "kernels": "assay"}}
    models = {"m": str(write_model(tmp_path / "m", max_position_embeddings=512, **keys))}
    with pytest.raises(AssayError, match=message):
        check_local(Config(models=models, variants=variants), "config.yaml")
