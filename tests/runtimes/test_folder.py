import shutil
import subprocess
import sys

import pytest

from assay.artifact import verify
from assay.config import Recipe, Settings
from assay.errors import AssayError
from assay.measure.parity import check_parity

from builds import BUILT, Builds, load
from stored import read_manifest, read_record


@pytest.mark.parametrize("runtime", [*BUILT, "pytorch"])
def test_a_copied_folder_is_complete(builds, tmp_path, runtime):
    original = builds.variant(runtime, "fp32")
    folder = shutil.copytree(original, tmp_path / "elsewhere")
    verify(folder)
    names = {path.name for path in folder.iterdir()}
    assert {"config.json", "tokenizer.json", "LICENSE", "README.md"} <= names
    assert (load(folder).feed([[1, 2]]) == load(original).feed([[1, 2]])).all()


@pytest.mark.parametrize("runtime", BUILT)
@pytest.mark.parametrize(
    ("precision", "bits"),
    [("fp32", 32), ("fp16", 16), ("int8", 8 + 24 / 64), ("int4", 4 + 20 / 32)],
)
def test_a_tied_embedding_is_stored_once(builds, runtime, precision, bits):
    manifest = read_manifest(builds.variant(runtime, precision))
    files = {name: file["bytes"] for name, file in manifest["files"].items()}
    model = {n: size for n, size in files.items() if n.startswith(("model", "openvino_model"))}
    assert manifest["size_bytes"] == sum(model.values())
    (data,) = [size for name, size in model.items() if name.endswith((".data", ".bin"))]
    # A second copy would add 12%.
    assert data * 8 / manifest["parameters"] == pytest.approx(bits, rel=0.03)


def test_the_manifest_has_the_resolved_settings(builds):
    manifest = read_manifest(builds.variant("onnxruntime", "int4", method="gptq"))
    assert manifest["format_version"] == 1
    assert manifest["settings"] == {
        "runtime": "onnxruntime",
        "precision": "int4",
        "activations": "fp32",
        "method": "gptq",
        "bits": 4,
        "group_size": 32,
        "symmetric": False,
        "clip_search": True,
        "calibration": {"text": "built-in", "samples": 32, "length": 64},
    }
    assert {"llm-assay", "onnx"} <= set(manifest["versions"])


def test_parity_checks_the_model_that_comes_from_the_cache(builds, tmp_path):
    folder, output = builds.variant("openvino", "fp32"), tmp_path / "parity.json"
    chosen = Settings(model_cache=True, paged_attention=False).for_parity
    check_parity(folder, builds.reference(), "cpu", 1, chosen, output)
    record = read_record(output)
    assert record["runtime_settings"]["model_cache"] == "true"
    assert record["figures"]["kl_mean"] < 1e-8


def test_parity_refuses_a_changed_file(builds, tmp_path):
    folder = shutil.copytree(builds.variant("onnxruntime", "int4"), tmp_path / "variant")
    with (folder / "model.onnx.data").open("r+b") as file:
        file.write(b"damage")
    with pytest.raises(AssayError, match=r"model\.onnx\.data is missing or has changed"):
        check_parity(folder, builds.reference(), "cpu", 1, Settings(), tmp_path / "parity.json")


@pytest.mark.parametrize("runtime", BUILT)
def test_no_variant_is_written_from_changed_weights(builds, tmp_path, runtime):
    sound = builds.weights(Recipe(method="rtn", bits=4))
    weights = shutil.copytree(sound, tmp_path / "changed")
    shard = weights / "weights-001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-99] + bytes(99))
    with pytest.raises(AssayError, match=r"weights-001\.safetensors is missing or has changed"):
        builds.variant(runtime, "int4", weights=weights)


@pytest.mark.parametrize("runtime", [*BUILT, "pytorch"])
def test_nothing_is_built_from_changed_weights(builds, tmp_path, runtime):
    own = Builds(model := shutil.copytree(builds.root / "model", tmp_path / "model"), tmp_path)
    path = model / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    for precision in ("fp32",) if runtime == "pytorch" else ("fp32", "int4"):
        with pytest.raises(AssayError, match=r"model.safetensors is missing or has changed"):
            own.variant(runtime, precision)


_JOB = """
import sys
from pathlib import Path
from assay.config import Variant
from assay.runtimes import BuildInputs, open_session, runtime_named
from assay.session import SessionSettings

runtime, built, source, optimized, output = sys.argv[1], *map(Path, sys.argv[2:])
import assay.runtimes.onnx.tokenizer
assert not {"onnx", "onnx_ir", "onnxruntime", "openvino"} & sys.modules.keys()
open_session(built, SessionSettings("cpu", 1, 8))
assert not [name for name in sys.modules if name.startswith("assay.") and ".build" in name]
inputs = BuildInputs(source, optimized=optimized)
runtime_named(runtime).build(Variant(runtime=runtime, precision="fp32"), inputs, output)
print(*sys.modules)
"""


@pytest.mark.parametrize("runtime", BUILT)
def test_a_session_and_a_build_import_only_what_they_use(builds, tmp_path, runtime):
    folders = builds.variant(runtime, "fp32"), builds.source, builds.optimized(), tmp_path / "new"
    imported = subprocess.check_output([sys.executable, "-c", _JOB, runtime, *folders], text=True)
    assert not {"torch", "transformers", "nncf"} & set(imported.split())
