"""A float model that is measured against another: its base, or its predecessor."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from assay import layout
from assay.config import Config, Limits, Settings
from assay.errors import AssayError
from assay.pipeline.preflight import check_hub, check_local
from assay.report.card import split_card, write_card
from assay.report.rows import summary_rows
from assay.sources import hub
from assay.sources.samples import read_tokens

from as_brought import write_adapter
from plans import make
from tiny import TEXT, oracle, write_model

VARIANTS = {
    "fp32": {"runtime": "onnxruntime", "precision": "fp32"},
    "int8": {"runtime": "onnxruntime", "precision": "int8"},
}


def moved(share):
    def edit(model):
        random = torch.Generator().manual_seed(1)
        for weight in model.parameters():
            weight += share * weight.std() * torch.randn(weight.shape, generator=random)

    return edit


def against(references, variants=VARIANTS, **sections):
    models = {name: {"source": name, "reference": to} for name, to in references.items()}
    return Config(
        models={"base": "base"} | models,
        variants={name: keys | {"models": list(references)} for name, keys in variants.items()},
        **{"parity": {"text": "text.txt", "tokens": 128, "length": 32}} | sections,
    )


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """`merged` is an adapter, which is held against another fine-tune."""
    config = against({"tuned": "base", "destroyed": "base", "merged": "tuned"})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("project"))
        Path("text.txt").write_text(TEXT, encoding="utf-8")
        for name, edit in {"base": None, "tuned": moved(0.05), "destroyed": moved(1)}.items():
            write_model(Path(name), edit=edit)
        write_adapter(folder / "tuned", folder / "merged", step=0.02)
        check_local(config, "c.yaml")
        make(config, layout.SUMMARY)
        return folder, {(row.model, row.variant): row for row in summary_rows(config, {})}


def test_a_healthy_fine_tune_passes_and_a_destroyed_one_does_not(measured):
    found = {key: (row.parity_model, row.status) for key, row in measured[1].items()}
    expected = {
        "tuned": ("base", "ok"),
        "destroyed": ("base", "over_limit"),
        "merged": ("tuned", "ok"),
    }
    assert found == {(model, v): result for model, result in expected.items() for v in VARIANTS}
    assert measured[1]["tuned", "int8"].quality.kl_mean > 0.02  # int8's limit against itself


def test_the_kl_is_that_between_the_two_models_in_transformers(measured):
    folder, rows = measured
    tokens = read_tokens(folder / "results/base/reference").tolist()
    p, q = (
        torch.tensor(np.stack(oracle(folder / name, tokens))).double().log_softmax(-1)
        for name in ("base", "tuned")
    )
    expected = (p.exp() * (p - q)).sum(-1).mean().item()
    assert rows["tuned", "fp32"].quality.kl_mean == pytest.approx(expected, rel=1e-3)


def test_the_card_names_the_reference(measured, tmp_path):
    made = measured[0] / layout.CARD.format(model="merged", variant="int8")
    assert "in fp32 running `tuned`" in made.read_text()
    results, card = measured[0] / "results", tmp_path / "card.md"
    folder = shutil.copytree(results / "tuned/variants/fp32", tmp_path / "copy")
    parity = [results / "tuned/parity/fp32/cpu/default.json"]
    for reference in (None, results / "base/source"):
        write_card(folder, parity, {"default": Limits()}, card, reference)
        assert ("in fp32 running `base`" in split_card(card)[1]) == bool(reference)
    assert card.read_text().count("## Quality") == 1


@pytest.mark.parametrize(("precision", "path_kl"), [("fp32", 1e-8), ("fp16", 1e-3), ("int8", 0.02)])
def test_a_variants_paths_must_agree_as_closely_as_ever(precision, path_kl):
    config = against({"tuned": "base"}, {"v": {"runtime": "onnxruntime", "precision": precision}})
    limits = config.limits_of(config.variants["v"], Settings(), "tuned")
    assert (limits.kl_mean, limits.top1_agreement, limits.path_kl) == (0.6, 0.5, path_kl)


def test_int8_keeps_a_limit_that_was_set_and_that_of_a_checkpoint():
    def limit(is_imported, **parity):
        config = against({"m": "base"}, parity=parity)
        return config.limits_of(config.variants["int8"], Settings(), "m", is_imported).kl_mean

    assert (limit(True), limit(False, limits={"int8": {"kl_mean": 0.1}})) == (0.02, 0.1)


@pytest.fixture
def pair(measured, tmp_path, monkeypatch):
    """Two copies of a model, and what checks the one against the other."""
    monkeypatch.chdir(tmp_path)
    for name in ("base", "tuned"):
        shutil.copytree(measured[0] / "base", name)
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    return lambda name="tuned": check_local(against({name: "base"}), "c.yaml")


def edit_tokenizer(folder, edit):
    content = json.loads((path := Path(folder, "tokenizer.json")).read_text(encoding="utf-8"))
    edit(content["model"]["vocab"], content["added_tokens"])
    path.write_text(json.dumps(content))


def swap(ids, added):
    ids["a"], ids["b"] = ids["b"], ids["a"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda ids, added: None, None),
        (lambda ids, added: added.append({"id": 258, "content": "<tool>"}), None),
        (lambda ids, added: added[0].update(content="<start>"), None),
        (swap, "the token 'a' is 64 in base and 65 in tuned, so their logits cannot be compared"),
        (lambda ids, added: ids.update(zz=ids.pop("a")), "'a' is 64 in base and not in tuned"),
        (lambda ids, added: added[0].update(id=260), "'<s>' is 256 in base and 260 in tuned"),
        (lambda ids, added: added.append({}), "the tokenizer in tuned lists no tokens"),
    ],
)
def test_other_token_ids_are_refused(pair, edit, message):
    edit_tokenizer("tuned", edit)
    if message is None:
        assert pair() is None
    else:
        with pytest.raises(AssayError, match=rf"^c\.yaml: models\.tuned\.reference: .*{message}"):
            pair()


def test_a_hub_models_token_ids_are_checked_before_its_download(pair, monkeypatch):
    edit_tokenizer("tuned", swap)
    for name in ("fetch_config", "fetch_tokenizer"):
        monkeypatch.setattr(hub, name, lambda model: Path("base"))
    models = {"base": "a/b", "tuned": {"source": "tuned", "reference": "base"}}
    config = Config(models=models, variants=VARIANTS, parity={"length": 32})
    with pytest.raises(AssayError, match="the token 'a' is 64 in base and 65 in tuned"):
        check_hub(config, ["base"], "c.yaml")


def test_layers_may_differ_and_the_vocabulary_may_not(pair):
    write_model(Path("deeper"), num_hidden_layers=3, intermediate_size=64, family="mistral")
    pair("deeper")
    write_model(Path("wider"), vocab_size=288)
    with pytest.raises(AssayError, match="wider has a vocabulary of 288 and base one of 272"):
        pair("wider")


def test_an_adapter_is_judged_by_its_own_tokenizer(pair):
    write_adapter(Path("base").absolute(), Path("lora"), vocabulary=273)
    shutil.copy("base/tokenizer.json", "lora")
    edit_tokenizer("lora", lambda ids, added: added.append({"id": 272, "content": "<tool>"}))
    with pytest.raises(AssayError, match="lora has a vocabulary of 273 and base one of 272"):
        pair("lora")


def test_a_model_is_not_its_own_reference():
    with pytest.raises(ValueError, match="it names itself"):
        against({"m": "m"})
