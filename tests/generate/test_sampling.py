"""Choosing a token is checked against transformers' logits processors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from assay import AssayError, Options
from assay.generate.sampling import choose, processed, sample, write_samples
from assay.sources.built_in_texts import CALIBRATION, PARITY, UserMessage

from builds import load


def theirs(logits, seen, options):
    scores = torch.from_numpy(logits)[None].double()
    for processor in (
        RepetitionPenaltyLogitsProcessor(options.repetition_penalty),
        TemperatureLogitsWarper(options.temperature or 1.0),
        TopKLogitsWarper(options.top_k or len(logits)),
        TopPLogitsWarper(options.top_p or 1.0),
    ):
        scores = processor(torch.tensor([seen]), scores)
    return scores[0].softmax(0).numpy()


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 1.7]),
    top_k=st.sampled_from([None, 1, 5, 300, 900]),
    top_p=st.sampled_from([None, 1e-6, 0.5, 0.95, 1.0]),
    repetition_penalty=st.sampled_from([0.8, 1.0, 1.5]),
)
def test_the_same_distribution(seed, **keys):
    random, options = np.random.default_rng(seed), Options(**keys)
    logits = random.normal(0, 3, 300).astype(np.float32)
    seen, before = random.integers(300, size=150).tolist(), logits.copy()
    scores, expected = processed(logits, seen, options), theirs(logits, seen, options)
    assert (np.isfinite(scores) == (expected > 0)).all()
    np.testing.assert_allclose(torch.tensor(scores).softmax(0), expected, atol=1e-6)
    assert (logits == before).all()


def test_draws_follow_it():
    logits = np.array([2, 1.5, 1, 0, -1, -4], np.float32)
    options = Options(temperature=1.4, top_k=5, top_p=0.9, repetition_penalty=2.0)
    random = np.random.default_rng(0)
    draws = [choose(logits, [0], options, random) for _ in range(4000)]
    shares = np.bincount(draws, minlength=6) / 4000
    np.testing.assert_allclose(shares, theirs(logits, [0], options), atol=0.025)
    assert np.abs(shares - theirs(logits, [1], options)).max() > 0.1


@pytest.mark.parametrize(
    ("keys", "token"),
    [({}, 0), ({"repetition_penalty": 2.0}, 1), ({"temperature": 1e-60}, 0), ({"top_k": 1}, 0)],
)
def test_greedy_choices(keys, token):
    logits = np.array([2, 1.5, 0], np.float32)
    assert choose(logits, [0], Options(**keys), np.random.default_rng(0)) == token


def test_logits_that_are_not_finite_are_refused():
    with pytest.raises(AssayError, match="not finite"):
        choose(np.array([0, np.nan], np.float32), [0], Options(), np.random.default_rng(0))


def test_tokens_are_drawn_in_proportion():
    random, logits = np.random.default_rng(0), np.array([0, -np.inf, np.log(3)], np.float32) + 500
    counts = np.bincount([sample(logits, random) for _ in range(4000)])
    assert counts / 4000 == pytest.approx([0.25, 0, 0.75], abs=0.02)


def test_a_row_depends_on_its_number_and_not_on_its_batch(builds):
    session, prompts = load(builds.variant("onnxruntime", "fp32")), [[1, 2, 3], [4]]
    rows = write_samples(session, prompts, [], range(3), 20)
    assert [len(row) for row in rows] == [20] * 3
    assert (rows[0][:3], rows[1][:1], rows[2][:3]) == (*prompts, prompts[0])
    assert rows[0] != rows[2]
    assert write_samples(session, prompts, [], [2], 20) == rows[2:]


def test_a_row_that_ends_goes_on_with_a_prompt(builds):
    session = load(builds.variant("onnxruntime", "fp32"))
    (row,) = write_samples(session, [[1, 2]], range(272), [0], 9)
    assert (row[0::3], row[1::3]) == ([1] * 3, [2] * 3)


def test_the_prompts_are_disjoint_and_diverse_from_the_start():
    assert len({*CALIBRATION, *PARITY}) == len(CALIBRATION) + len(PARITY)
    for prompts in (CALIBRATION[:5], PARITY[:5]):
        plain = [prompt for prompt in prompts if not isinstance(prompt, UserMessage)]
        assert len(plain) < len(prompts)
        assert any(not prompt.isascii() for prompt in plain)
        assert any("def " in prompt for prompt in plain)
