"""A failed variant keeps its row, stops no other, and is all that the next run retries."""

import pytest

from project import Project
from tiny import TEXT, write_model

RANKED = {"race": 1, "summary": 1, "report": 1}
SOUND = [("a", "ok"), ("b", "ok")]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    def beyond_fp16(model):
        mlp = model.model.layers[0].mlp
        mlp.up_proj.weight[0, 0], mlp.down_proj.weight[:, 0] = 1e5, 0

    root = tmp_path_factory.mktemp("inputs")
    (root / "text.txt").write_text(TEXT, encoding="utf-8")
    config = {
        "models": {"tiny": str(write_model(root / "model", edit=beyond_fp16))},
        "variants": {name: {"runtime": "onnxruntime", "precision": "fp32"} for name in "ab"},
        "parity": {"text": str(root / "text.txt"), "tokens": 64, "length": 32},
        "benchmark": {"batch": [1], "sequence": [8], "new_tokens": 2, "runs": 1},
    }
    project = Project(tmp_path_factory.mktemp("project"), config)
    assert project.run().code == 0
    return project


@pytest.fixture
def project(finished, tmp_path):
    return finished.copy(tmp_path / "copy")


def test_an_edited_variant_that_fails(project):
    project.config["variants"]["a"]["precision"] = "fp16"
    project.config["benchmark"]["batch"].append(2)
    for started in ({"variant_fp16": 1, "benchmark": 1}, {"variant_fp16": 1}):
        outcome = project.run()
        assert (outcome.code, outcome.started) == (1, started)
        assert project.statuses() == [("a", "error")] * 2 + [("b", "ok")] * 2
        assert project.statuses("summary") == [("a", "error"), ("b", "ok")]
        row = project.rows()[0]
        assert "beyond the range of fp16. Use precision fp32." in row["reason"]
        assert row["reason"] in outcome.text
        assert (row["kl_mean"], row["decode_tokens_per_s"], row["size_mb"]) == ("", "", "")

    project.config["variants"]["a"]["precision"] = "fp32"  # whose folder is still whole
    project.config["benchmark"]["batch"].pop()
    outcome = project.run()
    assert (outcome.code, outcome.started) == (0, RANKED)


def test_a_damaged_record_is_measured_again(project):
    (project.folder / "results/tiny/parity/a/cpu/default.json").write_text("{")
    outcome = project.run()
    assert (outcome.code, outcome.started) == (0, {"parity": 1, "card": 1} | RANKED)
    assert project.statuses() == SOUND


def test_a_model_that_fails_at_once_stops_no_other(project, tmp_path):
    broken = write_model(tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"truncated")
    project.config["models"]["broken"] = str(broken)
    for _ in range(2):
        outcome = project.run()
        assert (outcome.code, outcome.started) == (1, {"download": 1})
        assert project.statuses() == [*SOUND, ("a", "error"), ("b", "error")]
        assert "truncated or damaged" in project.rows()[-1]["reason"]


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        ("benchmark", {"btch": 1}, "benchmark.btch: unknown key. Did you mean batch?"),
        (
            "variants",
            {"c": {"runtime": "openvino", "precision": "int4", "settings": {"options": {"x": 1}}}},
            "variants.c.settings.options.x: OpenVINO's CPU plugin has no such property.",
        ),
        (
            "variants",
            {"c": {"runtime": "onnxruntime", "precision": "fp32", "exporter": "optimum"}},
            "variants.c.exporter: optimum runs in an environment of its own. Add --sdm conda",
        ),
    ],
)
def test_a_wrong_config_starts_no_job_and_loses_nothing(project, section, changes, message):
    project.config[section] |= changes
    outcome = project.run()
    assert (outcome.code, outcome.started) == (1, {})
    assert f"config.yaml: {message}" in outcome.text
    assert project.statuses() == SOUND
