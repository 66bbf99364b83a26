"""What a card says, and that its snippet and its command write what transformers does."""

import json
import re
import shutil

import pytest

import assay
from assay.artifact import verify
from assay.stages.card import write_card

from builds import Builds


@pytest.fixture(scope="module")
def sampling(builds, tmp_path_factory):
    """A model whose generation_config.json asks for what most chat models do."""
    root = tmp_path_factory.mktemp("sampling")
    path = shutil.copytree(builds.root / "model", root / "model") / "generation_config.json"
    asked = {"do_sample": True, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.5}
    path.write_text(json.dumps(json.loads(path.read_text()) | asked))
    return Builds(root / "model", root)


@pytest.mark.parametrize(
    ("runtime", "keys", "library"),
    [
        ("pytorch", {}, "transformers"),
        ("onnxruntime", {}, "onnxruntime_genai"),
        ("onnxruntime", {"portable": True}, "onnxruntime_genai"),
        ("onnxruntime", {"static": {"context": 64, "window": 16}}, "assay"),
        ("openvino", {}, "openvino_genai"),
    ],
)
def test_the_snippet(sampling, runtime, keys, library, monkeypatch):
    monkeypatch.chdir(folder := sampling.variant(runtime, "fp32", **keys))
    card = (folder / "README.md").read_text(encoding="utf-8")
    snippet, printed = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], []
    assert library in snippet.splitlines()[0]
    exec(snippet, {"print": printed.append})
    options = assay.Options(max_new_tokens=16)
    expected = assay.load(".").generate("The capital of France is", options, raw=True).text
    assert [str(text).rstrip("\ufffd") for text in printed] == [expected]
    assert expected


def test_quality_replaces_the_last_section_and_spoils_no_hash(builds, tmp_path):
    built = builds.variant("onnxruntime", "int4")
    figures, folder = builds.parity(built)["figures"], shutil.copytree(built, tmp_path / "copy")
    (tmp_path / "cpu").mkdir()
    record = shutil.copy(builds.root / f"{built.name}-4.json", tmp_path / "cpu" / "default.json")
    for limit, verdict in [(1e-9, "| **Not met:** kl_mean "), (9, "| Met |")]:
        write_card(folder, [record], {"default": {"kl_mean": limit}}, tmp_path / "card.md")
        card = (folder / "README.md").read_text(encoding="utf-8")
        assert verdict in card
    assert card.count(f"| cpu | default | {figures['kl_mean']:.3g} |") == 1
    assert ("```python" in card, "Not measured" in card) == (True, False)
    verify(folder)
