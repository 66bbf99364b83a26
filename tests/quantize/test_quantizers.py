import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from assay.artifact import read_manifest
from assay.config import Recipe
from assay.errors import AssayError
from assay.model.checkpoint import Checkpoint
from assay.quantize.gptq import gptq
from assay.quantize.grid import Scheme, fit_grid
from assay.quantize.rtn import rtn
from assay.weights import unpack

schemes = st.builds(
    Scheme, st.sampled_from([4, 8]), st.sampled_from([16, 32]), st.booleans(), st.booleans()
)
INT4 = Scheme(4, 32, symmetric=False, clip_search=True)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def correlated_inputs(width):
    return normal(1, 1000, width) @ (
        normal(2, width, width) * np.geomspace(1, 0.02, width)[:, None]
    )


@given(schemes, st.integers(0, 99), st.sampled_from([1e-9, 1e-5, 1.0, 300.0]), st.floats(-3, 3))
def test_plain_rounding_is_within_a_step(scheme, seed, size, offset):
    scheme = Scheme(scheme.bits, scheme.group_size, scheme.symmetric, clip_search=False)
    weight = (normal(seed, 5, 96) + np.float32(offset)) * np.float32(size)
    quantized = rtn(weight, scheme)
    steps = np.abs(quantized.scales.astype(np.float32)).repeat(scheme.group_size, axis=1)
    assert (np.abs(quantized.dequantize() - weight) <= 1.1 * steps).all()
    assert (quantized.shape, quantized.group_size) == (weight.shape, scheme.group_size)
    assert (quantized.zero_points is None) == scheme.symmetric


@given(schemes, st.integers(0, 99))
def test_the_clipping_search_lowers_the_error_and_raises_no_groups(scheme, seed):
    weight = normal(seed, 16, 96)

    def errors(search):
        quantized = rtn(weight, Scheme(scheme.bits, scheme.group_size, scheme.symmetric, search))
        return np.square(quantized.dequantize() - weight).reshape(-1, scheme.group_size).sum(axis=1)

    assert (errors(True) <= errors(False) * 1.0001).all()
    assert errors(True).sum() < errors(False).sum()


@given(schemes)
def test_zeros_and_inputs_that_never_fire_stay_finite(scheme):
    zeros = np.zeros((3, 32), np.float32)
    assert not rtn(zeros, scheme).dequantize().any()
    assert not gptq(zeros, np.zeros((32, 32), np.float32), scheme).dequantize().any()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_absurd_weights_are_refused(value):
    with pytest.raises(AssayError, match="not finite or absurdly large"):
        rtn(np.full((1, 32), value, np.float32), INT4)


@pytest.mark.parametrize("symmetric", [False, True])
def test_gptq_equals_the_unblocked_algorithm(symmetric):
    """Optimal brain surgeon, one column at a time, with the inverse Hessian updated explicitly."""
    scheme = Scheme(4, 32, symmetric, clip_search=True)
    weight, x = normal(0, 8, 160), correlated_inputs(160).astype(np.float32)
    hessian = x.T @ x
    damped = hessian + np.float32(0.01 * hessian.diagonal().mean()) * np.eye(160, dtype=np.float32)
    grid = fit_grid(weight, scheme, damped.diagonal())
    pending, inverse = weight.astype(np.float64), np.linalg.inv(damped.astype(np.float64))
    expected = np.empty(weight.shape)
    for column in np.argsort(-hessian.diagonal()):
        scale, zero = grid.scales[:, column // 32], grid.zero_points[:, column // 32]
        expected[:, column] = np.clip(np.rint(pending[:, column] / scale) + zero, 0, 15)
        error = pending[:, column] - (expected[:, column] - zero) * scale
        pending -= np.outer(error, inverse[column] / inverse[column, column])
        inverse -= np.outer(inverse[column], inverse[column] / inverse[column, column])
    assert (unpack(gptq(weight, hessian, scheme).packed, 4) == expected).mean() > 0.99


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_halves_the_output_error_of_rounding(bits):
    scheme = Scheme(bits, 32, symmetric=False, clip_search=True)
    weight, x = normal(0, 32, 256), correlated_inputs(256).astype(np.float32)

    def error(quantized):
        return np.square(x @ (quantized.dequantize() - weight).T).sum()

    assert error(gptq(weight, x.T @ x, scheme)) < 0.5 * error(rtn(weight, scheme))


@pytest.mark.parametrize("name", ["tied", "biased"])
def test_gptq_covers_the_head_and_loses_less_than_rounding(builds_of, name):
    builds = builds_of(name)
    folders = [builds.weights(Recipe(method=method, bits=4)) for method in ("gptq", "rtn")]
    calibrated, rounded = map(Checkpoint, folders)
    assert all(calibrated.is_quantized(m.weight) for m in calibrated.architecture.matrices)
    head = calibrated.architecture.head.weight
    assert (calibrated.floats(head) != rounded.floats(head)).mean() > 0.05
    assert read_manifest(folders[0])["settings"]["group_size"] == 32
    variants = [builds.variant("onnxruntime", "int4", method=m) for m in ("gptq", "rtn")]
    # A few samples would leave the order to chance.
    gptq_kl, rtn_kl = (builds.parity(v, samples=64)["figures"]["kl_mean"] for v in variants)
    assert gptq_kl < rtn_kl


def test_gptq_refuses_activations_that_are_not_finite():
    with pytest.raises(AssayError, match="activations are not finite"):
        gptq(normal(0, 2, 32), torch.full((32, 32), torch.nan).numpy(), INT4)
