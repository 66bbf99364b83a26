"""Whatever a config holds, it loads or is refused with a message; and its limits and devices."""

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from assay.config import Config, json_schema
from assay.config.loading import load_config
from assay.errors import AssayError
from assay.report.grid import points, subjects

SOUND = "models: {m: a/b}\nvariants: {v: {runtime: onnxruntime, precision: int4}}\n"
_SCHEMA = json_schema()
PLACES = {
    "ModelEntry": ["models", "m"],
    "Variant": ["variants", "v"],
    "Sweep": ["variants", "v", "settings"],
    "Static": ["variants", "v", "static"],
    "Limits": ["variants", "v", "limits"],
    **{
        f"{name.title()}Section": [name]
        for name in ("calibration", "parity", "benchmark", "answers", "cluster")
    },
}
KEYS = [
    [*path, key] for name, path in PLACES.items() for key in _SCHEMA["$defs"][name]["properties"]
]
WORDS = st.sampled_from(
    ["cuda", "npu", "cpu", "openvino", "pytorch", "fp16", "gptq", "true", "m", ""]
)
SCALARS = (
    st.none() | st.booleans() | st.integers(-2, 300) | st.floats() | WORDS | st.text(max_size=5)
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
many = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def load(tmp_path):
    def of(content):
        (tmp_path / "c.yaml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return load_config([tmp_path / "c.yaml"])

    return of


def refusal(load, content):
    try:
        config = load(content)
    except AssayError as error:
        return str(error)
    assert Config(**config.model_dump()) == config  # as the report's job gets it
    assert subjects(config)
    assert points(config)
    return None


@many
@given(st.lists(st.tuples(st.sampled_from(KEYS), VALUES), min_size=1, max_size=3))
def test_any_value_under_any_key(load, changes):
    data = yaml.safe_load(SOUND) | {"models": {"m": {"source": "a/b"}}}
    for (*path, key), value in changes:
        section = data
        for name in path:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[key] = value
    assert (refusal(load, yaml.safe_dump(data)) or "c.yaml: ").startswith("c.yaml: ")


@many
@given(st.integers(0, len(SOUND)), st.binary(max_size=3) | st.text("&*!<:{[?-|'\n ax%", max_size=6))
def test_any_damage_to_its_text(load, at, inserted):
    inserted = inserted if isinstance(inserted, bytes) else inserted.encode()
    damaged = SOUND[:at].encode() + inserted + SOUND[at:].encode()
    assert "c.yaml" in (refusal(load, damaged) or "c.yaml")


def laughs(first, join):
    lines = [f"a0: &a0 {first}"]
    return "\n".join(lines + [f"a{n + 1}: &a{n + 1} {join([f'*a{n}'] * 9)}" for n in range(9)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SOUND + "#" * 256_000, "has over 256,000 characters"),
        ("a: " + "[" * 50_000, "nested over 20 levels"),
        ("a: &a [*a]", "nested over 20 levels"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(30)), "20 levels"),
        (laughs("x", lambda items: f"[{', '.join(items)}]"), "over 100,000 values"),
        (laughs("{k: x}", lambda items: f"{{<<: [{', '.join(items)}]}}"), "over 100,000 values"),
        (
            f"{SOUND}benchmark: {{batch: &n {list(range(1, 1001))}, sequence: *n, threads: *n}}",
            "1,000,000,000 grid points, and the limit is 100,000",
        ),
    ],
    ids=range(7),
)
def test_each_limit(load, content, message):
    assert message in refusal(load, content)


def test_real_use_is_within_them(load):
    variants = "".join(f"  v{n}: {{<<: *v, group_size: 64}}\n" for n in range(99))
    config = load(
        f"models: {{m: a/b}}\nvariants:\n  v: &v {{runtime: openvino, precision: int4}}\n{variants}"
        f"benchmark: {{batch: {list(range(1, 11))}, sequence: {list(range(1, 101))}}}"
    )
    assert len(subjects(config)) * len(points(config)) == 100_000


def with_variant(keys, rest=""):
    return f"models: {{m: a/b}}\nvariants: {{v: {{{keys}}}}}\n{rest}"


ONNX, OPENVINO = "runtime: onnxruntime, precision: int4", "runtime: openvino, precision: int4"


def test_each_variant_takes_the_shared_devices_that_its_runtime_has(load):
    config = load(with_variant(ONNX, "benchmark: {devices: [CUDA, 'cuda:1', gpu]}"))
    assert config.devices_of(config.variants["v"]) == ("cuda", "cuda:1")
    assert config.variants["v"].resolved["activations"] == "fp16"


@pytest.mark.parametrize("base", [ONNX, OPENVINO, "runtime: pytorch, precision: fp32"])
def test_a_key_that_is_switched_off_changes_nothing_on_any_runtime(load, base):
    off = load(with_variant(f"{base}, static: false, portable: False, tensor_parallel: 1"))
    assert off.variants["v"].resolved == load(with_variant(base)).variants["v"].resolved


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_variant(OPENVINO, "benchmark: {devices: cuda}"), "openvino does not run on cuda"),
        (with_variant(f"{ONNX}, devices: [cpu, cuda]"), "attention on cuda computes in fp16"),
        (with_variant(f"{ONNX}, devices: 'cuda:x'"), "Write it as cpu, cuda or cuda:1"),
        (with_variant(f"{OPENVINO}, devices: npu"), "Add static: true"),
        (with_variant(f"{ONNX}, tensor_parallel: 2"), "devices: [cuda]"),
        (with_variant(f"{OPENVINO}, tensor_parallel: 2"), "Leave tensor_parallel out"),
        (with_variant(f"{OPENVINO}, portable: true"), "Leave portable out"),
        (with_variant(f"{ONNX}, static: true, portable: true"), "Keep one"),
        (with_variant(f"{ONNX}, static: {{context: 128}}"), "static.window: 128 tokens do not fit"),
        (with_variant(f"{ONNX}, static: {{context: 200}}"), "shorter than the 256 tokens"),
        (with_variant(ONNX, "calibration: {device: npu}"), "Use auto, cpu, cuda or cuda:N"),
    ],
)
def test_what_a_device_or_a_shape_cannot_do(load, content, message):
    assert message in refusal(load, content)
