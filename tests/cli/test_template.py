"""The config that `assay init` writes passes preflight, and each of its variants can be built."""

import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from assay.cli import main
from assay.config import Config
from assay.config.loading import load_config
from assay.errors import AssayError
from assay.pipeline.preflight import check_local
from assay.sources.samples import read_tokens

from as_brought import ROW, edit_json, write_adapter, write_wrapper
from builds import Builds, load
from project import Project
from tiny import ROOT, oracle, shared, write_model

ODD = {
    "width": {"intermediate_size": 250},
    "head": {"hidden_size": 400, "head_dim": 100},
    "head-and-width": {"hidden_size": 200, "head_dim": 50, "intermediate_size": 251},
    "traced-width": {"family": "gpt2", "n_inner": 250, "pad_token_id": None},
}


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def initialized(source):
    assert main(["init", str(source)]) == 0
    check_local(config := load_config([Path("config.yaml")]), "config.yaml")
    return config


def test_a_name_means_the_same_in_both_shipped_configs():
    one, other = (load_config([ROOT / p]).variants for p in ("config.yaml", "config/config.yaml"))
    assert "onnx-int4" in (names := one.keys() & other.keys())
    assert {name: one[name] for name in names} == {name: other[name] for name in names}


def test_the_commented_examples_are_a_valid_config():
    text = (ROOT / "config" / "config.yaml").read_text()
    Path("c.yaml").write_text(re.sub(r"(?m)^# (?=tasks:|goal:|answers:|  \w+: [{\[f])", "", text))
    config = load_config([Path("c.yaml")])
    assert (list(config.tasks), config.goal.best) == (["tickets", "piqa"], "first_token_ms")
    assert config.tasks["tickets"].prompt == "Ticket: {text}\nTopic:"


@pytest.mark.parametrize("name", [*ODD, "shared"])
def test_odd_sizes(tmp_path, name):
    source = shared("cases/odd-width") if name == "shared" else write_model(Path("m"), **ODD[name])
    config, builds = initialized(source), Builds(source, tmp_path)
    assert config.parity.text is None
    assert {v.runtime for v in config.variants.values()} == {"pytorch", "onnxruntime", "openvino"}
    assert read_tokens(builds.texts("parity")).shape == (4, 64)
    (expected,) = oracle(source, [ROW])
    for variant in config.variants.values():
        if variant.precision in ("fp16", "int8"):
            folder = builds.variant(**variant.resolved)
            error = load(folder).feed_all([ROW])[0] - expected
            assert np.abs(error).mean() < 0.05 * expected.std()


@pytest.mark.parametrize("name", ["width", "traced-width"])
def test_an_odd_width_is_refused_where_no_kernel_takes_it(name):
    write_model(Path("m"), **ODD[name])
    variants = {"v": {"runtime": "openvino", "precision": "int8"}}
    with pytest.raises(AssayError, match=r"variants\.v\.precision: .*250.* no multiple of 16"):
        check_local(Config(models={"m": "m"}, variants=variants), "c.yaml")


@pytest.mark.parametrize(("context", "sequences"), [(16, (8,)), (32, (16,)), (128, (32, 96))])
def test_every_point_fits_a_short_context(context, sequences):
    grid = initialized(write_model(Path("m"), max_position_embeddings=context)).benchmark
    assert grid.sequence == sequences
    assert max(grid.sequence) + grid.new_tokens == context


def test_an_adapter_takes_every_method(builds):
    write_adapter(builds.root / "model", Path("adapter"))
    config = initialized("adapter")
    assert (config.variants["onnx-static"].method, config.parity.length) == ("gptq", 128)


def test_a_wrapper_takes_every_method():
    write_wrapper(Path("m"), "mistral3", {"model_type": "mistral"})
    config = initialized("m")
    assert (config.variants["onnx-static"].method, config.parity.length) == ("gptq", 128)


def test_no_config_is_written_for_a_vision_model_that_cannot_run(capsys):
    write_wrapper(folder := Path("m"), "mistral3", {"model_type": "mistral"})
    edit_json(folder / "config.json", model_type="paligemma")
    assert (main(["init", "m"]), Path("config.yaml").exists()) == (1, False)
    assert "'paligemma' is not a causal language model" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["head", "head-and-width"])
def test_the_whole_config_runs_on_an_adapter_of_odd_sizes(tmp_path, name):
    write_adapter(write_model(Path("m"), max_position_embeddings=32, **ODD[name]), Path("adapter"))
    initialized("adapter")
    config = yaml.safe_load(Path("config.yaml").read_text())
    config["benchmark"] |= {"batch": 1, "runs": 1}
    (project := Project(tmp_path, config)).run()
    # A random model may be over int4's limits.
    assert {status for _, status in project.statuses()} <= {"ok", "over_limit"}
    assert ("onnx-int8", "ok") in project.statuses()
