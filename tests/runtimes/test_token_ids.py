"""Every loader stops at the same tokens, and no written id lies outside the tables."""

import json
import shutil
import subprocess
import sys
from itertools import pairwise

import onnxruntime_genai as og
import openvino_genai
import pytest
from transformers import AutoTokenizer, GenerationConfig

import assay
from assay.sources.token_ids import TokenIds

import foreign
from builds import BUILT, Builds
from cards import card_of, run_snippet, snippet_of
from tiny import BASE, write_model
from vocabularies import edit

# In the tiny tokenizer, whose template ends with the start token.
START, END, EXTRA = 256, 257, 258
LETTERS = {letter: ord(letter) - ord("!") for letter in "!OKxy"}
RUNTIMES = [*BUILT, "pytorch"]


def chain_model(folder, *tokens):
    """It answers `OK`, then `tokens`, then `xyxy` without end."""
    chain = [START, LETTERS["O"], LETTERS["K"], *tokens, *map(LETTERS.get, "xyx")]

    def wire(model):
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.lm_head.weight.zero_()
        for token, following in pairwise(chain):
            model.lm_head.weight[following] += model.model.embed_tokens.weight[token]

    return write_model(folder, edit=wire, tie_word_embeddings=False, num_hidden_layers=1)


def named_only_by(place, folder):
    model = chain_model(folder, EXTRA)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|end|>"]})
    tokenizer.save_pretrained(model)
    if place == "tokenizer_config.json":
        edit(model / place, eos_token="<|end|>")
    else:
        edit(model / place, eos_token_id=EXTRA)
    return model


def assays_answer(folder):
    return assay.load(folder).generate("Hi", assay.Options(max_new_tokens=16)).text


def ids_in(folder):
    """By file and key."""
    found = {}
    for name in ("config.json", "generation_config.json", "genai_config.json"):
        if (folder / name).exists():
            content = json.loads((folder / name).read_text())
            for key, ids in content.get("model", content).items():
                if key.endswith("_token_id") and ids is not None:
                    found[name, key] = ids if isinstance(ids, list) else [ids]
    return found


@pytest.fixture(scope="module")
def mismatched(tmp_path_factory):
    """Only the tokenizer names the end token, and the configs have ids outside the tables."""
    root = tmp_path_factory.mktemp("mismatched")
    model = named_only_by("tokenizer_config.json", root / "model")
    edit(model / "config.json", bos_token_id=9000, pad_token_id=-1, eos_token_id=[END, 272])
    edit(model / "generation_config.json", bos_token_id=272, pad_token_id=50256, eos_token_id=END)
    edit(model / "tokenizer_config.json", pad_token="<pad>")
    return Builds(model, root)


def check_ids(folder):
    ids = ids_in(folder)
    assert all(0 <= n < BASE["vocab_size"] for some in ids.values() for n in some), ids
    assert set(GenerationConfig.from_pretrained(folder).eos_token_id) == {END, EXTRA}
    if (folder / "genai_config.json").exists():
        assert set(og.Tokenizer(og.Model(str(folder))).eos_token_ids) == {END, EXTRA}
    if (folder / "openvino_model.xml").exists():
        config = openvino_genai.LLMPipeline(folder, "CPU").get_generation_config()
        assert config.stop_token_ids == {END, EXTRA}


@pytest.mark.parametrize(
    ("runtime", "precision", "keys"),
    [
        *((runtime, "fp32", {}) for runtime in RUNTIMES),
        ("onnxruntime", "fp32", {"portable": True}),
        ("openvino", "fp32", {"static": {"context": 64, "window": 16}}),
        ("onnxruntime", "int8", {"method": "dynamic"}),
    ],
)
def test_the_tokenizers_end_token_ends_every_loader(mismatched, runtime, precision, keys):
    folder = mismatched.variant(runtime, precision, **keys)
    assert run_snippet(folder) == assays_answer(folder) == "OK"
    check_ids(folder)


@pytest.mark.parametrize("runtime", BUILT)
def test_a_ready_made_model_gets_the_same_ids(mismatched, tmp_path, runtime):
    made = shutil.copytree(mismatched.variant(runtime, "fp32"), tmp_path / "made")
    if runtime == "onnxruntime":
        model = json.loads((made / "genai_config.json").read_text())["model"]
        edit(made / "genai_config.json", model=model | {"eos_token_id": END, "pad_token_id": 300})
        made /= "model_last_logits.onnx"
    folder = foreign.adopt(mismatched, made, tmp_path / "variant", runtime)
    assert (folder / "genai_config.json").exists() == (runtime == "onnxruntime")
    check_ids(folder)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_an_end_token_of_config_json_alone_counts(tmp_path, runtime):
    folder = Builds(named_only_by("config.json", tmp_path / "model"), tmp_path).variant(
        runtime, "fp32"
    )
    assert run_snippet(folder) == assays_answer(folder) == "OK"


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_an_ordinary_token_in_config_json_ends_nothing(tmp_path, runtime):
    model = chain_model(tmp_path / "model", END)
    edit(model / "config.json", eos_token_id=LETTERS["K"])
    folder = Builds(model, tmp_path).variant(runtime, "fp32")
    assert run_snippet(folder) == assays_answer(folder) == "OK"
    assert ids_in(folder)["generation_config.json", "eos_token_id"] == [END]


def test_config_json_counts_where_the_generation_config_names_no_end(tmp_path):
    model = chain_model(tmp_path / "model")
    edit(model / "config.json", eos_token_id=LETTERS["x"])
    edit(model / "generation_config.json", eos_token_id=None)
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert TokenIds.read(model, BASE["vocab_size"], tokenizer).ends == [LETTERS["x"], END]


@pytest.mark.parametrize("runtime", BUILT)
def test_an_answer_that_ends_at_once(tmp_path, runtime):
    model = chain_model(tmp_path / "model")
    edit(model / "generation_config.json", eos_token_id=LETTERS["O"])
    code = "import os, sys; os.chdir(sys.argv[1]); exec(sys.argv[2])"  # it may crash
    folder = Builds(model, tmp_path).variant(runtime, "fp32")
    command = [sys.executable, "-c", code, folder, snippet_of(folder)]
    assert "K" not in subprocess.check_output(command, text=True)


def test_a_model_without_a_generation_config_gets_one(tmp_path):
    model = named_only_by("tokenizer_config.json", tmp_path / "model")
    (model / "generation_config.json").unlink()
    folder = Builds(model, tmp_path).variant("pytorch", "fp32")
    assert run_snippet(folder) == "OK"
    assert GenerationConfig.from_pretrained(folder).bos_token_id == START


@pytest.mark.parametrize(
    ("runtime", "normalizer"), [*((one, None) for one in RUNTIMES), ("openvino", {"type": "Nmt"})]
)
def test_a_model_with_no_end_token_runs_past_token_0(tmp_path, runtime, normalizer):
    """OpenVINO has no Nmt, so then its tokenizer is withheld."""
    model = chain_model(tmp_path / "model", LETTERS["!"])
    for name in ("config.json", "generation_config.json"):
        edit(model / name, eos_token_id=None)
    edit(model / "tokenizer_config.json", eos_token=None)
    edit(model / "tokenizer.json", normalizer=normalizer)
    folder = Builds(model, tmp_path).variant(runtime, "fp32")
    assert run_snippet(folder) == assays_answer(folder) == "OK!xyxyxyxyxyxyx"
    assert all(0 <= n < BASE["vocab_size"] for some in ids_in(folder).values() for n in some)
    assert ("has no end token" in card_of(folder)) == (runtime != "pytorch")


def test_openvino_pads_a_batch_with_a_token_of_the_tables(tmp_path):
    model = write_model(tmp_path / "model", vocab_size=258, num_hidden_layers=1)
    edit(model / "tokenizer_config.json", pad_token="<pad>")
    tokenizer = openvino_genai.Tokenizer(Builds(model, tmp_path).variant("openvino", "fp32"))
    assert tokenizer.encode(["a", "abc"]).input_ids.data.max() < 258
