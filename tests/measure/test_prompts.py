import pytest

from assay.config import Point
from assay.measure.texts import write_prompts
from assay.measure.trial import prompts_for
from assay.sources.built_in_texts import PASSAGES
from assay.sources.tokenizer import load_tokenizer

from builds import Builds
from tiny import add_start_token, write_model


def point(batch, sequence):
    return Point(device="cpu", batch=batch, sequence=sequence, new_tokens=2, warmup=0, runs=1)


def test_synthetic_prompts_are_exact_distinct_and_repeatable():
    rows = prompts_for(point(3, 50), 7, None)
    assert [len(row) for row in rows] == [50] * 3
    assert {token for row in rows for token in row} == set(range(7))
    assert rows[0] != rows[1]
    assert rows == prompts_for(point(3, 50), 7, None)


@pytest.mark.parametrize("name", PASSAGES)
def test_built_in_prompts_start_at_paragraphs(builds, tmp_path, name):
    write_prompts(builds.source, name, tmp_path / "prompts")
    texts = load_tokenizer(builds.source).batch_decode(
        prompts_for(point(4, 30), 0, tmp_path / "prompts")
    )
    assert [text.encode() for text in texts] == [
        line.encode()[:30] for line in PASSAGES[name].splitlines()
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_cut_or_repeated_after_the_start_token(tmp_path, encoding):
    add_start_token(model := write_model(tmp_path / "model"))
    source = Builds(model, tmp_path).source
    (tmp_path / "mine.txt").write_bytes("\r\nab\r\n \r\ncde".encode(encoding))
    write_prompts(source, str(tmp_path / "mine.txt"), tmp_path / "prompts")
    texts = load_tokenizer(source).batch_decode(prompts_for(point(3, 10), 0, tmp_path / "prompts"))
    assert texts == ["<s>ab\ncde\nab", "<s>cde\nab\ncd", "<s>ab\ncde\nab"]
