"""Each example is planned as it is written, and run with a tiny model in place of its own."""

import pytest
import yaml

from assay.gpus import visible

from project import Project
from tiny import ROOT, TEXT, shared, write_model

SEARCH = "ticket-classifier"  # test_search.py runs one
NAMES = sorted({path.stem for path in (ROOT / "examples").glob("*.yaml")} - {SEARCH})
POINTS = {"cpu-int4": 10, "gptq-to-openvino": 4, "llama-2-7b-cuda": 40, "static-chat": 8}


@pytest.mark.parametrize("name", NAMES)
def test_planned(name, tmp_path):
    outcome = Project(tmp_path, {}).run("-n", "--configfile", ROOT / "examples" / f"{name}.yaml")
    assert (outcome.code, outcome.text.count(" rule benchmark:")) == (0, POINTS[name])


def test_a_search_is_planned_up_to_its_first_round(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    outcome = Project(tmp_path, {}).run("-n", "--configfile", f"examples/{SEARCH}.yaml")
    assert (outcome.code, outcome.text.count("checkpoint search:")) == (0, 1)


@pytest.mark.examples
@pytest.mark.parametrize("name", NAMES)
def test_run(name, tmp_path):
    config = yaml.safe_load((ROOT / "examples" / f"{name}.yaml").read_text())
    if name == "gptq-to-openvino":
        config["models"]["float"] = str(shared("checkpoints/llama-tiny"))
        config["models"]["gptq"]["source"] = str(
            shared("checkpoints/llama-tiny-gptqmodel-4bit-g32-sym")
        )
    else:
        model = write_model(tmp_path / "model", max_position_embeddings=1024)
        config["models"] = dict.fromkeys(config["models"], str(model))
    if not visible():
        config["benchmark"]["devices"] = ["cpu"]
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    config["parity"] = {"text": "text.txt", "tokens": 128, "length": 64}
    config["calibration"] = {"samples": 8, "length": 64}
    config["benchmark"] |= {"sequence": config["benchmark"]["sequence"][0], "runs": 1}
    project = Project(tmp_path, config)
    assert project.run().code == 0
    assert set(project.statuses()) == {(variant, "ok") for variant in config["variants"]}
