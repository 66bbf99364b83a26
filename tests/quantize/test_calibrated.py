"""GPTQ and distillation on a whole model, judged on text that they have not seen."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from assay.checkpoint import Checkpoint, CheckpointWriter
from assay.config import Recipe
from assay.errors import AssayError
from assay.quantize import distill as training
from assay.quantize import gptq as calibrated
from assay.quantize.distill import distill
from assay.quantize.grid import Scheme
from assay.quantize.rtn import quantize_rtn, rtn
from assay.records import WeightsManifest
from assay.weights import pack, unpack

from losses import INT4, UNSEEN, gptq_tensors, kl_of, merged
from tiny import MODELS, write_model

TOKENS = np.random.default_rng(0).integers(256, size=(64, 64))


@pytest.fixture(autouse=True)
def _short_steps(monkeypatch):
    monkeypatch.setattr(training, "_TOKENS_PER_STEP", 256)


def rounded(checkpoint, scheme=INT4):
    return merged(quantize_rtn(checkpoint, dict.fromkeys(checkpoint.architecture.matrices, scheme)))


def uneven(model):
    """As in real models, a few inputs of each projection are far larger than the rest."""
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for maker, users in (
            (layer.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj)),
            (layer.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj)),
            (mlp.up_proj, (mlp.down_proj,)),
        ):
            maker.weight[::8] *= 8
            for user in users:
                user.weight[:, ::8] /= 8
        attention.v_proj.weight[5::40] *= 3


@pytest.mark.usefixtures("_quick_type")
@pytest.mark.parametrize("name", MODELS)
def test_scaling_inputs_leaves_the_model_as_it_was(tmp_path, name):
    checkpoint = Checkpoint(write_model(tmp_path, edit=uneven, **MODELS[name]))
    tensors = gptq_tensors(checkpoint, TOKENS[:16], scheme=None)
    assert kl_of(checkpoint, tensors, UNSEEN[:16]) < 2e-4
    norm = checkpoint.architecture.layers[0].mlp_norm
    factors = checkpoint.floats(norm) / tensors[norm]
    assert factors[::8].mean() > 4 * factors[1::8].mean()
    assert kl_of(checkpoint, tensors | {norm: checkpoint.floats(norm)}, UNSEEN[:16]) > 0.1


@pytest.mark.usefixtures("_quick_type")
def test_gptq_loses_far_less_than_rounding(tmp_path):
    checkpoint = Checkpoint(write_model(tmp_path, edit=uneven, **MODELS["biased"]))
    assert kl_of(checkpoint, gptq_tensors(checkpoint, TOKENS)) < 0.3 * kl_of(
        checkpoint, rounded(checkpoint)
    )


@pytest.mark.parametrize("shape", [(64, 64), (1, 2048)], ids=["many samples", "one sample"])
def test_aiming_at_the_float_model_lowers_the_kl_by_a_twentieth(builds_of, monkeypatch, shape):
    """It gains an eighth. With the wrong sign, the KL is several times the uncorrected one."""
    source = Checkpoint(builds_of("biased").source)
    text, unseen = np.resize(TOKENS, shape), np.resize(UNSEEN, shape)
    corrected = kl_of(source, gptq_tensors(source, text), unseen)
    monkeypatch.setattr(calibrated, "correction", lambda halves, _: torch.zeros_like(halves[0]))
    assert corrected < 0.95 * kl_of(source, gptq_tensors(source, text), unseen)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (3, 128)])
def test_very_little_text_still_gives_a_sound_model(builds_of, shape):
    checkpoint = Checkpoint(builds_of("biased").source)
    tensors = gptq_tensors(checkpoint, np.resize(TOKENS, shape))
    assert kl_of(checkpoint, tensors) < 2 * kl_of(checkpoint, rounded(checkpoint))


@pytest.mark.parametrize("name", ["tied", "biased"])
def test_gptq_covers_every_matrix_and_loses_less_in_the_runtime(builds_of, name):
    builds = builds_of(name)
    weights = builds.weights(Recipe(method="gptq", bits=4))
    checkpoint = Checkpoint(weights)
    assert all(checkpoint.is_quantized(m.weight) for m in checkpoint.architecture.matrices)
    assert WeightsManifest.read(weights).settings.group_size == 32
    variants = [builds.variant("onnxruntime", "int4", method=m) for m in ("gptq", "rtn")]
    # A few samples would leave the order to chance.
    gptq_kl, rtn_kl = (builds.parity(v, samples=64)["figures"]["kl_mean"] for v in variants)
    assert gptq_kl < rtn_kl


def distilled(source, start, folder, tokens, steps):
    start = {name: source.floats(name) for name in source.architecture.vectors} | start
    writer = CheckpointWriter(folder, source.folder)
    writer.add_shard(start)
    writer.close()
    trained = merged(distill(source, Checkpoint(folder), tokens, steps, folder))
    assert trained.keys() == start.keys()
    return trained


@pytest.mark.usefixtures("_quick_type")
@pytest.mark.parametrize(
    ("name", "scheme"), [("tied", INT4), ("biased", Scheme(4, 128, True, True))]
)
def test_distillation_lowers_the_kl(builds_of, tmp_path, name, scheme):
    source = Checkpoint(builds_of(name).source)
    start = rounded(source, scheme)
    assert kl_of(source, distilled(source, start, tmp_path, TOKENS, 30)) < 0.98 * kl_of(
        source, start
    )


@pytest.mark.parametrize("steps", [60, pytest.param(180, marks=pytest.mark.slow)])
def test_distillation_improves_on_gptq_however_long_it_runs(builds_of, tmp_path, capsys, steps):
    """The longer run has more steps than votes are counted."""
    source = Checkpoint(builds_of("tied").source)
    start = gptq_tensors(source, TOKENS)
    assert kl_of(source, distilled(source, start, tmp_path, TOKENS, steps)) < 0.99 * kl_of(
        source, start
    )
    assert "did not lower" not in capsys.readouterr().out


def test_distillation_moves_back_integers_that_are_off(builds_of, tmp_path):
    source = Checkpoint(builds_of("tied").source)
    start, name = rounded(source), "model.layers.0.self_attn.v_proj.weight"
    right = unpack(start[name].packed, 4)
    wrong = np.where(np.arange(right.shape[1]) % 16 == 0, right ^ 8, right).astype(np.uint8)
    start[name] = replace(start[name], packed=pack(wrong, 4))
    after = unpack(distilled(source, start, tmp_path, TOKENS, 30)[name].packed, 4)
    assert np.abs(after.astype(int) - right).sum() < np.abs(wrong.astype(int) - right).sum()


def test_distillation_that_does_not_help_says_so(builds_of, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("assay.quantize.distill._RATE", 0.5)
    source = Checkpoint(builds_of("tied").source)
    distilled(source, rounded(source), tmp_path, TOKENS.reshape(1, -1)[:, :625], 3)
    assert "distill did not lower the KL" in capsys.readouterr().out


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_damaged_row_that_the_text_never_looks_up_is_named(tmp_path, value):
    def damage(model):
        model.model.embed_tokens.weight[270, 3] = value

    source = Checkpoint(write_model(tmp_path, edit=damage, **MODELS["biased"]))
    with pytest.raises(AssayError, match="not finite"):
        gptq_tensors(source, TOKENS[:2, :16])


@pytest.mark.parametrize("symmetric", [False, True])  # which has negative scales
def test_integers_follow_a_steady_gradient_and_ignore_noise(symmetric):
    random = np.random.default_rng(0)
    before = rtn(random.normal(size=(8, 80)).astype(np.float32), Scheme(4, 32, symmetric, True))
    state = training.trainable(before)
    for number in range(1, 51):
        gradient = torch.from_numpy(random.normal(size=(8, 80))).float()
        gradient[:4] = 1
        training.update(state, gradient, training.Update(number, rate=0, votes=True))
    moves = (
        training.finish("weight", training.rerounded(state, 36), before).dequantize()
        - before.dequantize()
    )
    steps = np.abs(before.scales.astype(np.float32)).repeat(32, axis=1)[:, :80]
    assert not moves[4:].any()
    assert set(np.rint(moves / steps)[:4].ravel()) == {-1, 0}  # the lowest level cannot fall
    assert (moves[:4] < 0).mean() > 0.85


def test_a_norm_moves_in_proportion_to_its_gain():
    state = training.trainable(np.array([0, -1, 1], np.float32), offset=1)
    training.update(state, torch.ones(3), training.Update(1, rate=0.1, votes=False))
    np.testing.assert_allclose(state["values"], [-0.1, -1, 0.8], rtol=1e-5)


def test_distillation_keeps_its_starts_precisions(builds):
    keys = {"overrides": {"v_proj": "int8", "0.mlp.up_proj": "fp16"}}
    recipe = Recipe(method="distill", bits=4, steps=2, **keys)
    weights, start = builds.weights(recipe), builds.weights(Recipe(method="gptq", bits=4, **keys))
    assert WeightsManifest.read(weights).settings.steps == 2
    assert not [path for path in weights.iterdir() if path.is_dir()]
    assert (weights / "precisions.csv").read_text() == (start / "precisions.csv").read_text()
    ours, theirs = Checkpoint(weights), Checkpoint(start)
    for matrix in ours.architecture.matrices:
        trained, first = ours.tensor(matrix.weight), theirs.tensor(matrix.weight)
        if isinstance(first, np.ndarray):
            np.testing.assert_array_equal(trained, first, strict=True)
        else:
            assert trained.kind == first.kind
            assert (trained.scales != first.scales).any()
