import json

import pytest

from assay.config import Settings, json_schema
from assay.config.loading import load_config
from assay.errors import AssayError

from tiny import ROOT

MODELS = "models:\n  m: a/b\n"
SOUND = MODELS + "variants:\n  v: {runtime: onnxruntime, precision: int4}\n"


@pytest.fixture
def load(tmp_path):
    def read(content, overrides=None):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config([path], overrides)

    return read


def variant(keys):
    return f"{MODELS}variants:\n  v: {{{keys}}}\n"


def int4(keys):
    return variant(f"runtime: openvino, precision: int4, {keys}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SOUND + "benchmrk: {}", "benchmrk: unknown key. Did you mean benchmark?"),
        (int4("groupsize: 32"), "variants.v.groupsize: unknown key. Did you mean group_size?"),
        (int4("group_size: 48"), "variants.v.group_size: 48 has no fast kernel. Use one of"),
        (int4("method: awq"), "variants.v.method: 'awq' is not supported. Use one of: rtn, gptq, "),
        (int4("models: [mm]"), "variants.v.models: mm is not under models. Did you mean m?"),
        (int4("limits: {kl_mean: nan}"), "variants.v.limits.kl_mean: got 'nan'. Write a finite"),
        (int4("symmetric: maybe"), "variants.v.symmetric: got 'maybe'. Write true or false."),
        (variant("runtime: onnx, precision: fp32"), "variants.v.runtime: 'onnx' is not supported."),
        (variant("runtime: openvino"), "variants.v.precision: this key is required. Add it."),
        (
            variant("runtime: pytorch, precision: int8"),
            "precision: pytorch runs in fp32, bf16 or fp16",
        ),
        (variant("runtime: openvino, precision: fp16, method: gptq"), "Leave method out."),
        (SOUND + "benchmark: {batch: [0]}", "benchmark.batch: '0' is too small. Use 1 or more."),
        (SOUND + "benchmark: {batch: []}", "benchmark.batch: the list is empty."),
        (SOUND + "benchmark: {runs: 2.5}", "benchmark.runs: got '2.5'. Write a whole number."),
        (
            SOUND + "benchmark: {devices: cudo}",
            "devices: 'cudo' is not supported. Did you mean cuda?",
        ),
        (SOUND + "parity: {limits: {int3: {}}}", "parity.limits.int3: 'int3' is not supported."),
        (SOUND + "parity: {limits: {int4: {}, INT4: {}}}", "parity.limits.INT4: set twice."),
        (SOUND + "benchmark: {runs: 1, RUNS: 2}", "benchmark.RUNS: set twice."),
        (SOUND + "  v: {}", "line 5: v is set twice. Keep one."),
        (SOUND + "  V: {runtime: pytorch, precision: fp32}", "in letter case only"),
        (SOUND.replace("  v", "\tv"), "line 4: found character '\\t'"),
        (SOUND.replace("  m", "  ../m"), "models.../m: this name becomes a folder."),
        (SOUND.replace("  m", "  logs"), "models.logs: results/ uses this name."),
        (SOUND.replace("a/b", ""), "models.m: got nothing."),
        (
            "# é\n".encode("latin-1") + SOUND.encode(),
            "line 1 is not UTF-8. Save the file as UTF-8.",
        ),
        (f"```yaml\n{SOUND}```", "Remove the ``` lines"),
        ("", "holds no settings"),
    ],
)
def test_a_wrong_config_is_refused_with_the_key_and_the_remedy(load, content, message):
    with pytest.raises(AssayError) as caught:
        load(content)
    assert "config.yaml" in str(caught.value)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        SOUND.encode("utf-8-sig"),
        SOUND.encode("utf-16"),
        SOUND.replace(" ", "\xa0"),
        SOUND.replace("\n", "\r\n\r\n"),
        SOUND.replace("runtime: onnxruntime", "Runtime: ONNXRuntime").replace("int4", "INT4"),
        SOUND + "parity:\ncalibration: {}\n",
    ],
)
def test_a_config_as_people_save_it(load, content):
    assert load(content) == load(SOUND)


def test_scalars_mean_what_they_look_like(load):
    config = load(int4("limits: {kl_mean: 1e-3}").replace("  m", "  1.10").replace("  v", "  no"))
    assert list(config.models) == ["1.10"]
    assert config.variants["no"].limits.kl_mean == 0.001


def test_overrides_replace_single_keys(load):
    config = load(SOUND + "benchmark: {runs: 9, batch: [1]}", {"benchmark": {"batch": 8}})
    assert (config.benchmark.runs, config.benchmark.batch) == (9, (8,))


def test_overrides_in_another_case_or_with_no_value(load):
    overrides = {"Benchmark": {"RUNS": "3", "batch": "null"}, "parity": None}
    config = load(SOUND + "benchmark: {runs: 9, batch: 2}\nparity: {tokens: 7}", overrides)
    assert (config.benchmark.runs, config.benchmark.batch, config.parity.tokens) == (3, (1, 4), 7)


def test_a_variants_limits_lie_over_the_configs_and_the_defaults(load):
    config = load(
        int4("limits: {kl_mean: 2}") + "parity: {limits: {int4: {kl_mean: 1, kl_p99: 3}}}"
    )
    limits = config.limits_of(config.variants["v"], Settings(), "m")
    assert (limits.kl_mean, limits.kl_p99, limits.path_kl) == (2, 3, 0.02)


@pytest.mark.parametrize("path", [ROOT / "config.yaml", *ROOT.glob("benchmarks/*.yaml")], ids=str)
def test_the_shipped_configs_load(path):
    assert load_config([path]).variants


def test_the_json_schema_is_current():
    """docs/architecture.md has the command that writes it."""
    stored = json.loads((ROOT / "workflow/schemas/config.schema.json").read_text())
    assert stored == json_schema()


@pytest.mark.parametrize("value", ["!!int 1e3", "!!bool x", "!!timestamp x", '!!float ""'])
def test_a_value_that_does_not_suit_its_tag(load, value):
    with pytest.raises(AssayError, match=rf"line 5: that is no {value.split()[0]}\. Leave"):
        load(f"{SOUND}benchmark: {{runs: {value}}}\n")
