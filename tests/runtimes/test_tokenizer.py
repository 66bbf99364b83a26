"""Each kind of tokenizer in the GenAI libraries: right, or withheld and said to be."""

import csv
import json
import os
import shutil
from functools import cache
from pathlib import Path

import onnxruntime_genai as og
import openvino_genai
import pytest
from transformers import AutoTokenizer

from assay.config import Config
from assay.report.page import write_page
from assay.report.tables import write_summary

import vocabularies
from builds import BUILT, Builds
from cards import card_of, expected_text, only_letters, run_snippet, snippet_of
from stored import read_manifest
from tiny import shared, write_model

# None of these is among the texts that the workflow checks.
TEXTS = [
    "the quick brown fox",
    " jumps   over 12345 lazy  dogs ",
    "\n\nline 74\tof\nthe text",
    "<|user|>the end</s> of it<s>\n<|assistant|>  Hello",
    "水和冰 🚀 crème brûlée, man\u0303ana",
]
CHAT = [{"role": "system", "content": "Hello"}, {"role": "user", "content": " the 水\nend "}]
# Whether ONNX Runtime GenAI has a right form. OpenVINO GenAI has one for each.
KINDS = {
    "byte_level": True,
    "split_words": True,
    "digits": True,
    "vocab_and_merges": True,
    "named_templates": True,
    "two_templates": True,
    "indented_template": True,
    "no_prefix": True,
    "composing": False,
    "prepending": False,
    "metaspace": False,
    "sentencepiece_only": False,
    "sentencepiece_resaved": False,
    "unigram": False,
    "unigram_without_bytes": False,
}
CASES = dict.fromkeys(
    ("metaspace", "sentencepiece-resaved", "sentencepiece-only", "unigram"), False
)
CASES["eos-mismatch"] = True


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    sizes = {"vocab_size": vocabularies.VOCABULARY, "num_hidden_layers": 1}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
    plain = write_model(root / "plain", edit=only_letters, **sizes, **ids)

    @cache
    def make(kind):
        return vocabularies.with_tokenizer(plain, getattr(vocabularies, kind), root / kind)

    return make


def loaders_tokenizer(folder, runtime):
    """How it encodes, decodes and applies the template."""
    if runtime == "openvino":
        own = openvino_genai.Tokenizer(folder)
        return (
            lambda text: own.encode(text).input_ids.data[0].tolist(),
            own.decode,
            lambda chat: own.apply_chat_template(chat, add_generation_prompt=True),
        )
    own = og.Tokenizer(og.Model(str(folder)))
    own.update_options(add_special_tokens="true")
    return (
        lambda text: own.encode(text).tolist(),
        own.decode,
        lambda chat: own.apply_chat_template(json.dumps(chat)),
    )


def check_folder(model, folder, runtime, is_offered):
    source, shipped = AutoTokenizer.from_pretrained(model), AutoTokenizer.from_pretrained(folder)
    rows = source(TEXTS)["input_ids"]
    texts = source.decode(rows, skip_special_tokens=True)
    assert shipped(TEXTS)["input_ids"] == rows
    assert shipped.decode(rows, skip_special_tokens=True) == texts
    if is_offered:
        encode, decode, render = loaders_tokenizer(folder, runtime)
        assert list(map(encode, TEXTS)) == rows
        assert list(map(decode, rows)) == texts
        if source.chat_template:
            keys = {"add_generation_prompt": True, "tokenize": False}
            assert render(CHAT) == source.apply_chat_template(CHAT, **keys)
    else:
        with pytest.raises(RuntimeError, match=r"Use transformers' tokenizer|not available"):
            loaders_tokenizer(folder, runtime)[0]("a")
    assert ("AutoTokenizer" in snippet_of(folder)) != is_offered
    assert ("tokenizer is withheld" in card_of(folder)) != is_offered
    assert ("tokenizer was checked" in card_of(folder)) == is_offered


@pytest.mark.parametrize("runtime", BUILT)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(model_with, tmp_path, kind, runtime):
    model = model_with(kind)
    folder = Builds(model, tmp_path).variant(runtime, "fp32")
    check_folder(model, folder, runtime, KINDS[kind] or runtime == "openvino")
    assert run_snippet(folder) == expected_text(model) != ""


@pytest.mark.parametrize("runtime", BUILT)
@pytest.mark.parametrize("case", CASES)
def test_the_shared_cases(tmp_path, case, runtime):
    model = shared(f"cases/{case}")
    folder = Builds(model, tmp_path).variant(runtime, "fp32")
    check_folder(model, folder, runtime, CASES[case] or runtime == "openvino")
    expected = "OK" if case == "eos-mismatch" else expected_text(model)
    # transformers replaces a whole run of bytes if one of them is broken, and OpenVINO that one.
    assert run_snippet(folder).partition("\ufffd")[0].startswith(expected.partition("\ufffd")[0])
    assert "\ufffd" in expected or run_snippet(folder) == expected


@pytest.mark.network
@pytest.mark.parametrize("runtime", BUILT)
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_tokenizers(tmp_path, name, runtime):
    """On tiny weights, since GPT-2's own are traced and so not for ONNX Runtime GenAI."""
    from huggingface_hub import snapshot_download

    files = ["tokenizer*.json", "vocab.json", "merges.txt", "special_tokens_map.json"]
    plain = write_model(tmp_path / "plain", vocab_size=50257, num_hidden_layers=1)

    def write(folder):
        for path in Path(snapshot_download(name, allow_patterns=files)).iterdir():
            if any(map(path.match, files)):
                shutil.copyfile(path, folder / path.name)
        vocabularies.edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")

    model = vocabularies.with_tokenizer(plain, write, tmp_path / "model")
    check_folder(model, Builds(model, tmp_path).variant(runtime, "fp32"), runtime, True)


@pytest.mark.parametrize("runtime", BUILT)
def test_a_tokenizer_that_is_written_in_python(model_with, tmp_path, runtime):
    model = shutil.copytree(model_with("byte_level"), tmp_path / "model")
    vocabularies.edit(model / "tokenizer_config.json", tokenizer_class="ByT5Tokenizer")
    assert not AutoTokenizer.from_pretrained(model).is_fast
    folder = Builds(model, tmp_path).variant(runtime, "fp32")
    assert run_snippet(folder) == expected_text(model)
    check_folder(model, folder, runtime, is_offered=False)


@pytest.mark.parametrize("runtime", BUILT)
@pytest.mark.parametrize("kind", ["unigram_without_unknown", "words_without_unknown"])
def test_a_tokenizer_that_cannot_encode_every_text(model_with, tmp_path, kind, runtime):
    folder = Builds(model_with(kind), tmp_path).variant(runtime, "fp32")
    assert read_manifest(folder)["tokenizer"]["status"] in ("checked", "withheld")


def pretend(monkeypatch, folder, runtime, code):
    """Put a module in the loader's place, for the check's process alone."""
    folder.mkdir()
    (folder / f"{runtime}_genai.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("runtime", "kind", "status"),
    [
        ("onnxruntime", "digits", "unchecked"),
        ("onnxruntime", "metaspace", "withheld"),
        ("openvino", "metaspace", "unchecked"),
    ],
)
def test_without_the_loader(model_with, tmp_path, monkeypatch, runtime, kind, status):
    pretend(monkeypatch, tmp_path / "site", runtime, "raise ImportError")
    folder = Builds(model := model_with(kind), tmp_path, checks_apart=True).variant(runtime, "fp32")
    assert run_snippet(folder) == expected_text(model)
    assert "was checked" not in card_of(folder)
    assert "AutoTokenizer" in snippet_of(folder)
    assert read_manifest(folder)["tokenizer"]["status"] == status
    if status == "unchecked":  # whoever installs it later gets the right form
        expected = AutoTokenizer.from_pretrained(model)(TEXTS)["input_ids"]
        assert list(map(loaders_tokenizer(folder, runtime)[0], TEXTS)) == expected


_BROKEN = "import os, time\n__version__ = '1'\ndef Tokenizer(folder): {}"


@pytest.mark.parametrize(
    ("runtime", "body", "fault"),
    [
        ("onnxruntime", "os.kill(os.getpid(), 9)", "crashes"),
        ("openvino", "os.kill(os.getpid(), 9)", "crashes"),
        ("openvino", "time.sleep(600)", "hangs"),
        ("openvino", "raise OSError(f'no {folder}/x.xml')", "fails (OSError: no x.xml)"),
    ],
)
def test_a_loader_that_breaks_stops_no_build(
    model_with, tmp_path, monkeypatch, runtime, body, fault
):
    pretend(monkeypatch, tmp_path / "site", runtime, _BROKEN.format(body))
    if fault == "hangs":
        monkeypatch.setattr("assay.runtimes.tokenizer_check.TIMEOUT_S", 5)
    builds = Builds(model := model_with("byte_level"), tmp_path, checks_apart=True)
    folder = builds.variant(runtime, "fp32")
    assert run_snippet(folder) == expected_text(model)
    check_folder(model, folder, runtime, is_offered=False)
    assert f"it {fault}" in card_of(folder)


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_wrong_conversion_is_withheld(model_with, tmp_path, monkeypatch, is_installed):
    monkeypatch.setattr("assay.runtimes.openvino.tokenizer._joining", lambda step: [])
    if not is_installed:
        pretend(monkeypatch, tmp_path / "site", "openvino", "raise ImportError")
    folder = Builds(model_with("metaspace"), tmp_path, checks_apart=True).tokenizer("openvino")
    assert read_manifest(folder)["check"]["fault"].startswith("gives other text")
    assert read_manifest(folder)["files"] == {}


def test_a_tokenizer_that_cannot_be_converted_still_gets_its_variant(model_with, tmp_path):
    model = shutil.copytree(model_with("metaspace"), tmp_path / "model")
    vocabularies.edit(model / "tokenizer.json", normalizer={"type": "Nmt"})
    folder = Builds(model, tmp_path).variant("openvino", "fp32")
    assert run_snippet(folder) == expected_text(model)
    check_folder(model, folder, "openvino", is_offered=False)


@pytest.mark.parametrize(
    ("method", "file", "keys", "fault"),
    [
        ("encode", "tokenizer.json", {"added_tokens": []}, "gives other ids"),
        ("encode_with_start", "tokenizer_config.json", {"add_eos_token": True}, "other start or"),
        ("decode", "tokenizer.json", {"added_tokens": []}, "gives other text"),
        ("stream", "tokenizer_config.json", {"clean_up_tokenization_spaces": True}, "streams"),
        ("render", "tokenizer_config.json", {"chat_template": "{{ 1 }}"}, "the chat template"),
        ("ends", "generation_config.json", {}, "other end tokens"),
    ],
)
def test_each_probe_finds_its_damage(model_with, tmp_path, method, file, keys, fault):
    from assay.runtimes.tokenizer_check import check_tokenizer, make_probes
    from assay.sources.token_ids import TokenIds

    model = model_with("byte_level")
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = TokenIds.read(model, vocabularies.VOCABULARY, tokenizer)
    probes = [probe for probe in make_probes(tokenizer, ids, [2, 3]) if probe.method == method]
    folder = shutil.copytree(model, tmp_path / "damaged")
    sizes = {"type": "llama", "vocab_size": 512, "context_length": 1, "eos_token_id": [2]}
    (folder / "genai_config.json").write_text(json.dumps({"model": sizes}))
    vocabularies.edit(folder / file, **keys)
    check = check_tokenizer("GenAI", "assay.runtimes.onnx.tokenizer", folder, probes)
    assert check.status == "withheld"
    assert fault in check.fault


def test_the_report_says_which_tokenizer_is_withheld(model_with, tmp_path, monkeypatch):
    builds = Builds(model := model_with("metaspace"), tmp_path)
    variants = {name: {"runtime": name, "precision": "fp32"} for name in (*BUILT, "pytorch")}
    for name in variants:
        shutil.copytree(builds.variant(name, "fp32"), tmp_path / "results/m/variants" / name)
    monkeypatch.chdir(tmp_path)
    config = Config(models={"m": str(model)}, variants=variants)
    write_summary(config, tmp_path / "summary.csv", {})
    write_page(config, tmp_path / "report.html", {})
    with (tmp_path / "summary.csv").open(encoding="utf-8") as file:
        onnx, openvino, pytorch = (row.get("tokenizer") for row in csv.DictReader(file))
    assert (openvino, pytorch) == ("checked", "")
    assert onnx.startswith("withheld: the tokenizer of ONNX Runtime GenAI adds and removes")
    section = (tmp_path / "report.html").read_text("utf-8").partition('id="tokenizers"')[2]
    assert "<b>onnxruntime</b>" in section.partition("</section>")[0]
    assert "the tokenizer of ONNX Runtime GenAI" in section.partition("</section>")[0]
