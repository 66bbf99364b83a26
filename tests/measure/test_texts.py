import json
import shutil
import tracemalloc

import numpy as np
import pytest

from assay.config import Config
from assay.errors import AssayError
from assay.measure.texts import read_texts, sample_texts, write_prompts
from assay.pipeline.preflight import check_texts
from assay.pipeline.stages.weights import SAMPLER
from assay.sources.samples import LOGITS, read_tokens
from assay.sources.tokenizer import load_tokenizer

from hub import COMMIT, serving
from stored import read_manifest
from tiny import TEXT, add_start_token, oracle

LINES = TEXT.replace(". ", ".\n")


def tokens_of(source, tmp_path, content, samples=3):
    (tmp_path / "text.txt").write_bytes(content)
    read_texts(source, str(tmp_path / "text.txt"), None, samples, 32, tmp_path / "texts")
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
    assert not list(builds.root.glob(".parity-4.*"))


def test_built_in_texts_do_not_depend_on_the_date(builds, tmp_path):
    source = shutil.copytree(builds.source, tmp_path / "source")
    (source / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}")
    build = builds.optimized(), builds.weights(SAMPLER.recipe)
    sample_texts(source, *build, "parity", 2, 16, 1, tmp_path / "texts")
    chat = read_tokens(tmp_path / "texts")[1]
    assert load_tokenizer(source).decode(chat).startswith("01 Jan 2025")


def test_the_reference_is_transformers_own_output(builds):
    expected = oracle(builds.source, read_tokens(builds.reference()).tolist())
    np.testing.assert_allclose(np.load(builds.reference() / LOGITS), expected, atol=1e-4)


def test_documents_are_joined_and_chats_take_the_template(builds, tmp_path):
    source = shutil.copytree(builds.source, tmp_path / "source")
    add_start_token(source)
    chat = [{"role": "user", "content": "Hi"}]
    (tmp_path / "a.json").write_text(json.dumps([chat, "One.", "Two and more."]))
    arguments = source, str(tmp_path / "a.json"), None, 1, 16, tmp_path / "texts"
    read_texts(*arguments)
    (row,) = read_tokens(tmp_path / "texts")
    assert load_tokenizer(source).decode(row) == "<s>Hi</s><s>\n\nOne.\n\nTwo"
    (source / "chat_template.jinja").write_text("{{ raise_exception('No system prompt') }}")
    with pytest.raises(AssayError, match=r"refuses the chat that starts 'Hi' \(No system prompt"):
        read_texts(*arguments)
    (source / "chat_template.jinja").unlink()
    with pytest.raises(AssayError, match="no chat template"):
        read_texts(*arguments)


def test_control_tokens_are_text_in_a_chat_and_tokens_in_plain_text(builds, tmp_path):
    (tmp_path / "a.json").write_text(
        json.dumps([[{"role": "user", "content": "</s>"}], "</s>" * 9])
    )
    read_texts(builds.source, str(tmp_path / "a.json"), None, 1, 16, tmp_path / "texts")
    tokens = load_tokenizer(builds.source).convert_ids_to_tokens(read_tokens(tmp_path / "texts")[0])
    assert tokens == ["<s>", *"</s>", "</s>", "<s>", "Ċ", "Ċ", *["</s>"] * 7]


def test_a_large_text_is_read_only_as_far_as_needed(builds, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).write_text(f"{name} line\n" * 20_000 + "\n" * 30_000_000)
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    texts = {"calibration": {"text": a}, "parity": {"text": b}, "benchmark": {"prompt": a}}
    variants = {"v": {"runtime": "onnxruntime", "precision": "fp32"}}
    tokenizer = load_tokenizer(builds.source)
    (tmp_path / "c").write_text("\n a line\n" + " " * 30_000_000)
    for call in (
        lambda: check_texts(Config(models={"m": "a/b"}, variants=variants, **texts), "c.yaml"),
        lambda: read_texts(builds.source, a, None, 3, 32, tmp_path / "texts"),
        lambda: write_prompts(builds.source, str(tmp_path / "c"), tmp_path / "prompts"),
    ):
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 10_000_000
    assert tokenizer.decode(read_tokens(tmp_path / "texts").ravel()) == ("a line\n" * 14)[:96]


def test_a_hub_data_set_is_pinned_and_fetched_only_as_far_as_needed(builds, tmp_path):
    names = ["en/test-0.jsonl", "en/test-1.jsonl", "en/test-2.jsonl", "en/train.jsonl", "load.py"]
    files = {name: json.dumps({"body": f"{name}. "}).encode() for name in names}
    script = """
from pathlib import Path
from assay.measure.texts import read_texts
for address in sys.argv[2:]:
    try:
        read_texts(Path(sys.argv[1]), f"hf://datasets/{address}", "body", 1, 32, Path("texts"))
    except AssayError as error:
        print(error, file=sys.stderr)
"""
    with serving(files, tmp_path) as run:
        errors, fetched = run(script, builds.source, "a/b", "a/unknown/x", "a/b@v1/en/test-*")
    assert "names no data file of a/b, which has en/test-0.jsonl, " in errors
    assert "a/unknown is neither a folder nor a data set on the hub" in errors
    assert [name for name in fetched if "." in name] == ["test-0.jsonl", "test-1.jsonl"]
    assert read_manifest(tmp_path / "texts")["settings"]["text_revision"] == COMMIT
    (row,) = read_tokens(tmp_path / "texts")
    assert load_tokenizer(builds.source).decode(row) == "en/test-0.jsonl. \n\nen/test-1.jso"
