import pytest

from assay import AssayError, Options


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
