import pytest

from assay.config import Config
from assay.errors import AssayError
from assay.pipeline.preflight import check_local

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


@pytest.mark.parametrize(
    ("variant", "models", "message"),
    [
        ({"method": "gptq"}, {}, "variants.v: m is quantized already, and its 4-bit .* method out"),
        ({"precision": "int8"}, {}, "variants.v: .* Use precision int4"),
        ({"precision": "fp32", "exporter": "optimum"}, {}, "optimum cannot export m"),
        ({}, {"f": "-autogptq-4bit-perchannel"}, "models.m.reference: f is quantized too"),
        ({}, {"m": "", "f": ""}, "a float model is measured against itself"),
        ({}, {"f": None}, "f has other sizes than m"),
        ({}, {"m": "-autogptq-3bit-g32"}, "models.m: .* has 3-bit GPTQ weights"),
    ],
)
def test_what_a_checkpoint_cannot_give_is_refused_before_any_job(builds, variant, models, message):
    names = {"m": "-gptqmodel-4bit-g32-sym", "f": ""} | models
    sources = {k: str(builds.source) if v is None else checkpoint(v) for k, v in names.items()}
    config = Config(
        models={"m": {"source": sources["m"], "reference": "f"}, "f": sources["f"]},
        variants={"v": {"runtime": "openvino", "precision": "int4", "models": "m"} | variant},
        parity=SHORT,
    )
    with pytest.raises(AssayError, match=message):
        check_local(config, "c.yaml")


def test_limits_allow_for_the_coarsest_weights():
    variants = {
        "float": {"runtime": "pytorch", "precision": "fp32"},
        "mixed": {"runtime": "openvino", "precision": "int8", "overrides": {"mlp.*": "int4"}},
    }
    config = Config(
        models={"f": "a/b", "m": {"source": "a/c", "reference": "f"}}, variants=variants
    )
    own, carried = (config.limits_of(config.variants["float"], model=model) for model in "fm")
    assert (own.kl_mean, carried.kl_mean, carried.path_kl) == (1e-8, 0.6, 1e-8)
    assert config.limits_of(config.variants["mixed"]).kl_mean == 0.6
