import numpy as np
import pytest

from assay.generate.sampling import sample, write_samples
from assay.sources.built_in_texts import CALIBRATION, PARITY, Chat

from builds import load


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
        plain = [prompt for prompt in prompts if not isinstance(prompt, Chat)]
        assert len(plain) < len(prompts)
        assert any(not prompt.isascii() for prompt in plain)
        assert any("def " in prompt for prompt in plain)
