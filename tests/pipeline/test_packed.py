import pytest

from project import Project
from tiny import shared

SHORT = {"length": 32, "tokens": 128}


def checkpoint(name):
    return str(shared(f"checkpoints/llama-tiny{name}"))


@pytest.mark.slow
def test_a_checkpoint_is_measured_against_itself_or_its_float_model(tmp_path):
    theirs = checkpoint("-autogptq-4bit-g32-asym-descact")
    config = {
        "models": {
            "float": checkpoint(""),
            "alone": checkpoint("-autogptq-4bit-g32-asym-zeros"),
            "beside": {"source": theirs, "reference": "float"},
        },
        "variants": {"v": {"runtime": "onnxruntime", "precision": "int4"}},
        "parity": SHORT,
    }
    project = Project(tmp_path, config)
    outcome = project.run("results/summary.csv", "results/float/checkpoints/rtn-int4")
    assert (outcome.code, outcome.started["reference"]) == (0, 2)
    assert outcome.text.count("zero points of 0") == 1
    rows = project.rows("summary")
    assert [(row["method"], row["parity_model"]) for row in rows] == [
        ("rtn", "float"),
        ("imported", "alone"),
        ("imported", "float"),
    ]
    assert float(rows[1]["kl_mean"]) < 1e-3 < float(rows[2]["kl_mean"])
    assert (tmp_path / "results/float/checkpoints/rtn-int4/quantize_config.json").exists()
