"""What a config is refused for, given its files and models, before any job starts."""

import shutil
from pathlib import Path

import pytest

from assay.config import Config
from assay.errors import AssayError
from assay.pipeline.preflight import check_hub, check_local, load_checked
from assay.sources import hub

from tiny import shared, write_model


@pytest.fixture
def config(builds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(builds.source, "model")
    for name, text in {"a.txt": "Text.\n", "same.txt": "Text.\r\n", "blank.txt": "\n"}.items():
        Path(name).write_bytes(text.encode())
    variants = {
        "rtn": {"runtime": "onnxruntime", "precision": "int4"},
        "gptq": {"runtime": "openvino", "precision": "int4", "method": "gptq"},
    }
    short = {"length": 64}
    sound = {"models": {"m": "model"}, "variants": variants, "parity": short, "calibration": short}
    return lambda **changes: Config(**sound | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": {"m": "./absent"}}, "models.m: ./absent is neither a folder nor a hub id"),
        ({"models": {"m": "~no-such-user/m"}}, "is neither a folder nor a hub id"),
        ({"models": {"m": "a/b--c"}}, "is neither a folder nor a hub id"),
        ({"parity": {"text": "~no-such-user/a.txt"}}, "cannot be read"),
        ({"models": {"m": "./"}}, "models.m: config.json is missing"),
        ({"models": {"m": {"source": "model", "revision": "v1"}}}, "a folder has no revisions"),
        ({"parity": {}}, "parity.length: 256 tokens exceed the context of m. Use 128 or less."),
        ({"calibration": {}}, "calibration.length: 256 tokens exceed"),
        ({"parity": {"text": "absent.txt"}}, "parity.text: absent.txt cannot be read"),
        ({"parity": {"text": "blank.txt"}}, "parity.text: blank.txt is empty"),
        ({"benchmark": {"prompt": "englsh"}}, "goes in a file. Did you mean english?"),
        ({"benchmark": {"prompt": "长" * 200}}, "your own text goes in a file"),
        (
            {"variants": {"v": {"runtime": "openvino", "precision": "fp32", "path": "x" * 300}}},
            "variants.v.path: ",
        ),
        ({"benchmark": {"prompt": "blank.txt"}}, "benchmark.prompt: blank.txt is empty"),
        (
            {"variants": {"v": {"runtime": "openvino", "precision": "fp32", "path": "model"}}},
            "variants.v.path: model holds no .xml model",
        ),
        ({"parity": {"text": "a.txt", "column": "x"}}, "parity.text: a.txt is plain text"),
        ({"parity": {"text": "hf://a/b"}}, "parity.text: this is no address of a hub data set"),
        ({"calibration": {"text": "a.JSONL"}}, "calibration.text: a.JSONL cannot be read"),
        (
            {"parity": {"text": "a.txt"}, "calibration": {"text": "same.txt"}},
            "the calibration text",
        ),
    ],
)
def test_preflight(config, changes, message):
    check_local(config(), "c.yaml")
    with pytest.raises(AssayError, match=r"^c\.yaml: ") as caught:
        check_local(config(**changes), "c.yaml")
    assert message in str(caught.value)


def test_a_folder_with_no_tokenizer(config):
    Path("model/tokenizer.json").unlink()
    with pytest.raises(AssayError, match=r"models\.m: the model has no tokenizer"):
        check_local(config(), "c.yaml")


def test_a_width_that_no_kernel_takes(config):
    write_model(Path("odd"), intermediate_size=200)
    with pytest.raises(
        AssayError, match=r"variants\.rtn\.precision: the 200 inputs of .*down_proj"
    ):
        check_local(config(models={"m": "odd"}), "c.yaml")


def test_a_head_size_that_onnx_runtime_lacks(config):
    write_model(Path("odd"), head_dim=24)
    odd, openvino = {"m": "odd"}, {"v": {"runtime": "openvino", "precision": "fp32"}}
    with pytest.raises(AssayError, match=r"variants\.rtn\.runtime: m has a head size of 24"):
        check_local(config(models=odd), "c.yaml")
    check_local(config(models=odd, variants=openvino), "c.yaml")


def test_a_rotary_size_that_onnx_runtime_lacks(config):
    write_model(Path("odd"), family="phi3", partial_rotary_factor=0.75, pad_token_id=None)
    with pytest.raises(AssayError, match=r"variants\.rtn\.runtime: m has a rotary size of 24"):
        check_local(config(models={"m": "odd"}), "c.yaml")


def test_a_hub_model_is_checked_from_its_config_unless_the_hub_is_down(config, monkeypatch):
    too_long = config(models={"m": "a/b"}, parity={})
    monkeypatch.setattr(hub, "fetch_config", lambda model: Path("model"))
    with pytest.raises(AssayError, match=r"parity\.length"):
        check_hub(too_long, ["m"], "c.yaml")

    def down(model):
        raise hub.DownloadError("down")

    monkeypatch.setattr(hub, "fetch_config", down)
    check_hub(too_long, ["m"], "c.yaml")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "nncf", "group_size": 128}, "group_size: nncf needs one that divides .* 64 or"),
        ({"method": "gptqmodel", "group_size": 128}, "group_size: gptqmodel needs one that"),
        ({"overrides": {"q_prj": "int8"}}, " the override 'q_prj' matches no matrix"),
        ({"static": {"context": 256}}, "static.context: 256 tokens exceed the context of m"),
        (
            {"runtime": "onnxruntime", "tensor_parallel": 3, "devices": "cuda"},
            "tensor_parallel: 3 ranks cannot share",
        ),
    ],
)
def test_what_a_runtime_or_a_method_asks_of_the_model(config, keys, message):
    variant = {"runtime": "openvino", "precision": "int4"} | keys
    with pytest.raises(AssayError, match=rf"^c\.yaml: variants\.v[.:]{message}"):
        check_local(config(variants={"v": variant}), "c.yaml")


def checkpoint(name):
    return str(shared(f"checkpoints/llama-tiny{name}"))


@pytest.mark.parametrize(
    ("variant", "models", "message"),
    [
        ({"method": "gptq"}, {}, "variants.v: m is quantized already, and its 4-bit .* method out"),
        ({"precision": "int8"}, {}, "variants.v: .* Use precision int4"),
        ({"precision": "fp32", "exporter": "optimum"}, {}, "optimum cannot export m"),
        ({}, {"f": "-autogptq-4bit-perchannel"}, "models.m.reference: f is quantized too"),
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
        parity={"length": 32},
    )
    with pytest.raises(AssayError, match=message):
        check_local(config, "c.yaml")


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("models.m", {"models": {"m": "results/m/source"}}),
        ("models.m", {"models": {"m": "./model/../results/m/source/"}}),
        ("models.m", {"models": {"m": "linked"}}),
        ("models.m", {"models": {"m": "partly"}}),
        ("models.m", {"models": {"m": "elsewhere/source"}}),
        ("models.m", {"models": {"m": {"source": "a/b", "base": "results/m/source"}}}),
        ("models.m", {"models": {"m": {"source": "a/b", "cache": "results/cache"}}}),
        ("parity.text", {"parity": {"text": "results/m/source/config.json"}}),
        ("calibration.text", {"calibration": {"text": "linked/config.json"}}),
        ("benchmark.prompt", {"benchmark": {"prompt": "results/a.txt"}}),
        ("answers.prompts", {"answers": {"prompts": "results/a.txt"}}),
        (
            "variants.v.path",
            {"variants": {"v": {"runtime": "onnxruntime", "precision": "fp32", "path": "linked"}}},
        ),
    ],
)
def test_nothing_is_read_from_where_the_workflow_writes(config, key, changes):
    """results/m is itself a link, and the weights of `partly` pass through it on their way out."""
    Path("results").mkdir()
    shutil.copytree("model", "elsewhere/source", ignore=lambda *_: ["model.safetensors"])
    Path("elsewhere/source/model.safetensors").symlink_to("../../model/model.safetensors")
    Path("results/m").symlink_to("../elsewhere")
    Path("linked").symlink_to("results/m/source")
    shutil.copytree("model", "partly", ignore=lambda *_: ["model.safetensors"])
    Path("partly/model.safetensors").symlink_to("../results/m/source/model.safetensors")
    check_local(config(), "c.yaml")
    with pytest.raises(AssayError, match=f"{key}: .* lies in results/"):
        check_local(config(**changes), "c.yaml")


def keys_in(caught):
    return sorted(line.split(": ")[1] for line in str(caught.value).splitlines())


def test_each_file_model_and_variant_gets_its_line(config):
    write_model(Path("odd"), head_dim=24)
    variants = {
        "a": {"runtime": "onnxruntime", "precision": "fp32"},
        "b": {"runtime": "openvino", "precision": "int4", "overrides": {"q_prj": "int8"}},
        "c": {"runtime": "openvino", "precision": "fp32", "path": "model", "models": "m"},
    }
    wrong = config(
        models={"gone": "./absent", "m": "odd", "old": {"source": "model", "revision": "v1"}},
        variants=variants,
        parity={"text": "absent.txt"},
        calibration={"text": "blank.txt"},
        benchmark={"prompt": "englsh"},
    )
    with pytest.raises(AssayError) as caught:
        check_local(wrong, "c.yaml")
    assert keys_in(caught) == [
        *("benchmark.prompt", "calibration.text", "models.gone", "models.old", "parity.length"),
        *("parity.text", "variants.a.runtime", "variants.b", "variants.c.path"),
    ]


def test_wrong_keys_and_missing_files_come_in_one_message(config):
    """The faulty `parity` is not blamed for the default length, which exceeds the context."""
    sound = "models: {m: model}\nvariants: {v: {runtime: openvino, precision: fp32}}\n"
    Path("c.yaml").write_text(sound + "parity: {length: 64}")
    assert list(load_checked([Path("c.yaml")], None, "c.yaml").variants) == ["v"]
    Path("c.yaml").write_text(
        "models: {m: model, n: ./absent}\n"
        "variants: {v: {runtime: openvino, precision: fp33}}\n"
        "parity: {length: 64, tokens: many}\n"
        "calibration: {txt: absent.txt}\n"
    )
    with pytest.raises(AssayError) as caught:
        load_checked([Path("c.yaml")], None, "c.yaml")
    assert keys_in(caught) == [
        *("calibration.text", "calibration.txt", "models.n"),
        *("parity.tokens", "variants.v.precision"),
    ]
