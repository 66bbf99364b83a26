"""Ready-made models. test_contract.py runs each kind of interface against transformers."""

import shutil

import onnx_ir as ir
import openvino as ov
import pytest

from assay.errors import AssayError
from assay.runtimes import find_graph
from assay.runtimes.onnx.build.graph import Builder, save

import damage
import foreign
from builds import BUILT, Builds, load
from stored import read_manifest
from tiny import write_model


@pytest.mark.parametrize(
    ("precision", "options", "logits", "compute"),
    [("fp32", (), "all", "fp32"), ("int4", ("prune_lm_head=true",), "last", "int8")],
)
def test_the_genai_builders_folder_passes_parity(
    builds, tmp_path, precision, options, logits, compute
):
    made = foreign.genai_builder(builds, tmp_path / "made", precision, *options)
    folder = foreign.adopt(builds, made, tmp_path / "variant", precision=precision)
    manifest = read_manifest(folder)
    assert (manifest["graph"]["cache"], manifest["graph"]["logits"]) == ("shared", logits)
    assert manifest["size_bytes"] == sum(path.stat().st_size for path in made.glob("model.onnx*"))
    assert (folder / "genai_config.json").read_bytes() == (made / "genai_config.json").read_bytes()
    session = load(folder)
    assert session.describe()["compute"] == compute
    assert builds.breaches(session, precision) == []


@pytest.mark.parametrize("runtime", BUILT)
def test_parity_judges_a_ready_made_model(builds, tmp_path, runtime):
    sound = foreign.adopt(builds, builds.variant(runtime, "int4"), tmp_path / "a", runtime, "int4")
    assert builds.breaches(load(sound), "int4") == []
    assert type(load(sound)) is type(load(builds.variant(runtime, "int4")))
    made = damage.transposed_weight(builds, runtime, "int4")
    assert builds.breaches(
        load(foreign.adopt(builds, made, tmp_path / "b", runtime, "int4")), "int4"
    )


@pytest.mark.parametrize("runtime", BUILT)
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"vocab_size": 288}, "vocabulary 272, and the model has 288"),
        ({"num_hidden_layers": 3}, "3"),
    ],
)
def test_a_graph_of_another_model_is_refused(builds, tmp_path, runtime, other, message):
    another = Builds(write_model(tmp_path / "model", **other), tmp_path)
    with pytest.raises(AssayError, match=message):
        foreign.adopt(another, builds.variant(runtime, "fp32"), tmp_path / "variant", runtime)


@pytest.mark.parametrize("runtime", BUILT)
@pytest.mark.parametrize(("real", "said"), [("int8", "int4"), ("int4", "fp16"), ("fp16", "fp32")])
def test_a_wrong_precision_is_refused(builds, tmp_path, runtime, real, said):
    with pytest.raises(AssayError, match=f"has {real} weights, not {said}"):
        foreign.adopt(builds, builds.variant(runtime, real), tmp_path / "v", runtime, said)


def test_the_genai_config_of_another_graph_is_left_behind(builds, tmp_path):
    folder = foreign.adopt(builds, builds.variant("onnxruntime", "fp32"), tmp_path / "variant")
    assert [path.name for path in folder.glob("*.onnx")] == ["model.onnx"]
    assert not (folder / "genai_config.json").exists()


@pytest.mark.parametrize(
    ("runtime", "file", "content", "message"),
    [
        ("onnxruntime", "model.onnx", b"version https://git-lfs", "damaged, or is not ONNX"),
        ("onnxruntime", "model.onnx", b"", "has no input_ids"),
        ("onnxruntime", "model.onnx.data", None, "model.onnx.data, which is missing"),
        ("onnxruntime", "model.onnx.data", b"cut", "model.onnx.data, which is cut short"),
        ("openvino", "openvino_model.xml", b"<net", "cannot read"),
        ("openvino", "openvino_model.bin", None, "cannot read"),
    ],
)
def test_damaged_files_are_named(builds, tmp_path, runtime, file, content, message):
    made = shutil.copytree(builds.variant(runtime, "fp32"), tmp_path / "made")
    (made / file).unlink()
    if content is not None:
        (made / file).write_bytes(content)
    with pytest.raises(AssayError, match=message):
        foreign.adopt(builds, made, tmp_path / "variant", runtime)
    assert not (tmp_path / "variant").exists()


def test_weights_outside_the_folder_are_not_copied(builds, tmp_path):
    (made := tmp_path / "made").mkdir()
    model = foreign.shared(builds, tmp_path)
    for value in model.graph.initializers.values():
        old = value.const_value
        value.const_value = ir.ExternalTensor(
            "../weights.bin", old.offset, old.length, old.dtype, shape=old.shape, name=old.name
        )
    save(model, made / "model.onnx")
    with pytest.raises(AssayError, match="not beside it"):
        foreign.adopt(builds, made, tmp_path / "variant")


def test_an_input_that_cannot_be_given_is_named(builds, tmp_path):
    model = foreign.shared(builds, tmp_path)
    extra = ir.val("pixel_values", ir.DataType.FLOAT, [1])
    model.graph.inputs.append(extra)
    model.graph.outputs.append(Builder(model.graph).op("Relu", extra))
    save(model, tmp_path / "decoder.onnx")
    with pytest.raises(AssayError, match="needs the input pixel_values"):
        foreign.adopt(builds, tmp_path, tmp_path / "variant")


def test_an_openvino_model_without_state_is_refused(builds, tmp_path):
    tokens = ov.opset13.parameter([-1, -1], name="input_ids")
    ov.save_model(ov.Model([ov.opset13.relu(tokens)], [tokens]), tmp_path / "stateless.xml")
    with pytest.raises(AssayError, match="no cache as its state"):
        foreign.adopt(builds, tmp_path, tmp_path / "variant", "openvino")


def test_finding_the_graph(tmp_path):
    with pytest.raises(AssayError, match="does not exist"):
        find_graph(tmp_path / "absent", "openvino")
    for name in ("A.ONNX", "b.onnx", "llm.xml", "openvino_tokenizer.xml"):
        (tmp_path / name).touch()
    assert find_graph(tmp_path, "openvino").name == "llm.xml"
    assert find_graph(tmp_path / "A.ONNX", "onnxruntime").name == "A.ONNX"
    with pytest.raises(AssayError, match=r"several models: A\.ONNX, b\.onnx"):
        find_graph(tmp_path, "onnxruntime")
    with pytest.raises(AssayError, match=r"needs a \.xml file"):
        find_graph(tmp_path / "b.onnx", "openvino")
