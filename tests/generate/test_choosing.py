"""Against transformers' logits processors."""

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
from assay.generate.sampling import choose, processed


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


@pytest.mark.parametrize(
    "keys",
    [
        {"max_new_tokens": 0},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 0},
        {"top_p": 0},
        {"top_p": 1.5},
        {"repetition_penalty": 0},
        {"seed": -1},
        {"stop": [""]},
        {"end_tokens": [-1]},
        {"end_tokens": "5"},
        {"temperature": "0.7"},
        {"top_p": "0.7"},
        {"repetition_penalty": None},
    ],
    ids=str,
)
def test_options_out_of_range(keys):
    with pytest.raises(AssayError, match=rf"^{next(iter(keys))} is .* Use "):
        Options(**keys)


def test_one_stop_word_or_end_token_needs_no_list():
    assert Options(stop="ab", end_tokens=5) == Options(stop=["ab"], end_tokens=[5])
    assert Options(stop=None, end_tokens=None) == Options()
