"""The default limits pass sound variants and fail each fault."""

import numpy as np
import pytest
import torch

from assay.errors import AssayError
from assay.measure.parity import Divergence

import damage
from builds import BUILT, load

PRECISIONS = ["fp32", "fp16", "int8", "int4"]


@pytest.fixture(params=["builds", pytest.param("real", marks=pytest.mark.network)])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("runtime", BUILT)
class TestDefaultLimits:
    def test_pass_a_sound_variant(self, model, runtime, precision):
        assert model.breaches(load(model.variant(runtime, precision)), precision) == []

    @pytest.mark.parametrize("fault", [damage.transposed_weight, damage.rotary_layout])
    def test_fail_misplaced_weights(self, model, runtime, precision, fault):
        found = model.breaches(load(fault(model, runtime, precision)), precision)
        assert found[0].startswith("kl_mean")

    def test_fail_a_mask_that_shows_padding(self, model, runtime, precision):
        session = load(damage.ignored_padding(model, runtime, precision), paged_attention=False)
        found = model.breaches(session, precision)
        assert found[-1].startswith("path_kl")


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("runtime", BUILT)
def test_limits_fail_a_shifted_zero_point(model, builds, runtime, precision):
    # One int8 step costs the tiny model a KL of 0.02, which is the limit itself.
    by = 2 if (model, precision) == (builds, "int8") else 1
    found = model.breaches(load(damage.zero_point(model, runtime, precision, by)), precision)
    assert found[0].startswith("kl_mean")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_limits_fail_a_mask_that_shows_the_next_token(model, precision):
    session = load(damage.seen_future(model, precision), paged_attention=False)
    found = model.breaches(session, precision)
    assert found[-1].startswith("path_kl")


def test_limits_fail_a_cache_that_loses_a_token(builds):
    session = load(builds.variant("onnxruntime", "int4"))
    feed = session.feed

    def forgetful(rows):
        logits = feed(rows)
        session.truncate(max(max(session.lengths) - 1, 1))
        return logits

    session.feed = forgetful
    assert builds.breaches(session, "int4")[-1].startswith("path_kl")


def test_limits_fail_rows_that_share_their_pages(builds):
    """Paged attention has no mask. Its page table is what keeps rows apart."""
    session = load(builds.variant("openvino", "int4"))
    grow = session._grow

    def overlapping(pages):
        grow(pages)
        session._pages["block_indices"] %= 2

    session._grow = overlapping
    assert builds.breaches(session, "int4")[-1].startswith("path_kl")


def test_figures_match_torch():
    random = np.random.default_rng(0)
    expected = random.normal(0, 3, (200, 50)).astype(np.float32)
    actual = expected + random.normal(0, 1, expected.shape).astype(np.float32)
    tokens = random.integers(50, size=200)
    divergence = Divergence()
    for position in zip(expected, actual, tokens, strict=True):
        divergence.add(*position)

    p, q = (torch.distributions.Categorical(logits=torch.tensor(x)) for x in (expected, actual))
    kl, targets = torch.distributions.kl_divergence(p, q), torch.tensor(tokens)
    assert divergence.figures() == pytest.approx(
        {
            "positions": 200,
            "kl_mean": kl.mean().item(),
            "kl_p99": kl.quantile(0.99).item(),
            "top1_agreement": (p.mode == q.mode).float().mean().item(),
            "perplexity_ratio": (p.log_prob(targets) - q.log_prob(targets)).mean().exp().item(),
            "max_logit_diff": np.abs(expected - actual).max(),
        },
        rel=1e-4,
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_an_error(value):
    with pytest.raises(AssayError, match="not finite"):
        Divergence().add(np.zeros(2, np.float32), np.array([0, value], np.float32))
