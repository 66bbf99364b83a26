import shutil

import numpy as np
import pytest

from assay.errors import AssayError
from assay.model.tokenizer import load_tokenizer
from assay.stages.texts import read_texts, sample_texts
from assay.stages.tokens import LOGITS, read_tokens
from assay.workflow.specs import SAMPLER

from tiny import TEXT, add_start_token, oracle

LINES = TEXT.replace(". ", ".\n")


def tokens_of(source, tmp_path, content, samples=3):
    (tmp_path / "text.txt").write_bytes(content)
    read_texts(source, tmp_path / "text.txt", samples, 32, tmp_path / "texts")
    return read_tokens(tmp_path / "texts")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_from_its_start_however_it_was_saved(builds, tmp_path, encoding, newline):
    tokens = tokens_of(builds.source, tmp_path, LINES.replace("\n", newline).encode(encoding))
    assert tokens.shape == (3, 32)
    assert tokens.ravel().tolist() == load_tokenizer(builds.source)(LINES)["input_ids"][:96]


def test_every_sample_starts_with_the_token_that_the_model_expects(builds, tmp_path):
    source = shutil.copytree(builds.source, tmp_path / "source")
    add_start_token(source)
    tokens = tokens_of(source, tmp_path, TEXT.encode())
    assert tokens.shape == (3, 32)
    assert np.argwhere(tokens == 256).tolist() == [[0, 0], [1, 0], [2, 0]]


def test_too_little_text(builds, tmp_path):
    with pytest.raises(AssayError, match="has 5 tokens, and 3 samples of 32 need 96"):
        tokens_of(builds.source, tmp_path, b"short")


def test_built_in_texts_leave_no_build_behind_and_share_no_sample(builds):
    calibration, parity = (read_tokens(builds.texts(use)) for use in ("calibration", "parity"))
    assert (calibration.shape, parity.shape) == ((32, 64), (4, 64))
    assert len({tuple(row) for row in [*calibration, *parity]}) == 36
    assert not list(builds.root.glob(".*"))


def test_built_in_texts_do_not_depend_on_the_date(builds, tmp_path):
    source = shutil.copytree(builds.source, tmp_path / "source")
    (source / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}")
    build = builds.optimized(), builds.weights(SAMPLER)
    sample_texts(source, *build, "parity", 2, 16, 1, tmp_path / "texts")
    chat = read_tokens(tmp_path / "texts")[1]
    assert load_tokenizer(source).decode(chat).startswith("01 Jan 2025")


def test_the_reference_is_transformers_own_output(builds):
    expected = oracle(builds.source, read_tokens(builds.reference()).tolist())
    np.testing.assert_allclose(np.load(builds.reference() / LOGITS), expected, atol=1e-4)
