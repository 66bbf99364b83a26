import numpy as np
import pytest

from assay.sources.samples import PASSAGE, shared_passage


def text(seed, length):
    return np.random.default_rng(seed).integers(10, 1000, length).tolist()


def rows(tokens, width, start=()):
    return [[*start, *tokens[at : at + width]] for at in range(0, len(tokens) - width + 1, width)]


@pytest.mark.parametrize("start", [(), (1,)])
@pytest.mark.parametrize(("length", "found"), [(PASSAGE, True), (PASSAGE - 1, False)])
def test_one_passage_is_found_across_samples(start, length, found):
    passage = text(0, length)
    first, second = (text(n, 50 * n) + passage + text(n + 2, 300) for n in (1, 2))
    shared = shared_passage(rows(first, 16, start), rows(second, 24, start))
    assert shared == (tuple(passage) if found else None)


def test_a_system_prompt_is_no_shared_text():
    def chats(seeds):  # each chat's first word is one of few, as in "What is"
        return [t for n in seeds for t in (*text(0, 40), n % 9, *text(n, 100))]

    assert shared_passage(rows(chats([1, 2, 3]), 64), rows(chats(range(10, 16)), 64)) is None
    assert shared_passage(rows(chats([1, 2, 13]), 64), rows(chats(range(10, 16)), 64))


def test_a_text_that_repeats_itself_is_found_too():
    assert shared_passage(rows(text(0, 50) * 5, 32), rows(text(0, 50) * 9, 32))


def test_a_duplicate_row_hides_nothing():
    twice = text(0, 90) + text(1, 200) + text(0, 90)
    assert shared_passage(rows(text(0, 90) + text(2, 200), 32), rows(twice, 32))
