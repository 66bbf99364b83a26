"""No variant is within the default limits once it has become another model."""

import pytest
import torch

from assay.config import Config, Settings
from assay.report.rows import breaches

from builds import BUILT, Builds
from sweeps import quality
from tiny import shared, write_model


def judged(figures, precision="int4", runtime="onnxruntime", model="m"):
    models = {"m": "a/b", "packed": {"source": "a/c", "reference": "m"}}
    config = Config(models=models, variants={"v": {"runtime": runtime, "precision": precision}})
    return breaches(quality(**figures), config.limits_of(config.variants["v"], Settings(), model))


@pytest.mark.parametrize("model", ["m", "packed"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "int8", "int4"])
def test_the_bounds_of_every_precision(precision, model):
    keys = precision, "pytorch" if precision == "bf16" else "onnxruntime", model
    assert judged({"top1_agreement": 0.5}, *keys) == []
    assert judged({"top1_agreement": 0.499}, *keys) == [
        "top1_agreement 0.499 is under its limit of 0.5"
    ]
    assert judged({"kl_mean": 0.601}, *keys)[0].startswith("kl_mean 0.601 is over")


def test_int4_may_lose_up_to_the_bound():
    assert judged({"kl_mean": 0.6}) == []


def with_outlier_columns(model):
    """The same function: a norm's gain shrinks as much as the columns that read it grow."""
    factors = torch.ones(model.config.hidden_size)
    factors[::16] = 256
    model.lm_head.weight *= factors / 4  # so that no token is likely, and the KL stays low
    model.model.norm.weight /= factors


@pytest.mark.parametrize("runtime", BUILT)
@pytest.mark.parametrize("case", ["made", "cases/outlier-columns"])
def test_int4_that_seldom_agrees_is_over_its_limit(case, runtime, tmp_path):
    if case == "made":
        source = write_model(tmp_path / "m", edit=with_outlier_columns, tie_word_embeddings=False)
    builds = Builds(source if case == "made" else shared(case), tmp_path)
    figures = builds.parity(builds.variant(runtime, "int4"))["figures"]
    assert figures["kl_mean"] < 1
    assert judged(figures, runtime=runtime)[-1].startswith("top1_agreement")
    assert judged(builds.parity(builds.variant(runtime, "fp32"))["figures"], "fp32") == []
