"""Which of a user's files a model is made from, and which of them are only notes."""

import shutil

import pytest

from assay.artifact import is_note
from assay.config import ModelEntry, Variant
from assay.sources.files import local_files, local_folders

from as_brought import write_adapter

NOTES = "README.md README.source.md README.base.md README.base.base.md LICENSE LICENSE.base"
NOTES += " MODEL_LICENSE LICENCE.txt NOTICE.txt USE_POLICY.md"
INPUTS = "config.json tokenizer.json merges.txt chat_template.jinja LICENSE.py NOTICE.safetensors"


@pytest.fixture
def base(builds, tmp_path):
    folder = shutil.copytree(builds.root / "model", tmp_path / "base")
    (folder / "README.md").write_text("A card.")
    return folder


def test_notes_are_told_from_what_decides_results():
    assert list(filter(is_note, f"{NOTES} {INPUTS}".split())) == NOTES.split()


def test_a_models_files_include_its_notes_and_nothing_else_of_the_users(base):
    expected = set(base.iterdir())
    (base / "serve.py").touch()
    assert set(local_files(ModelEntry(source=str(base)))) == expected
    assert {path.name for path in expected if is_note(path.name)} == {"README.md", "LICENSE"}


def test_every_folder_that_a_model_is_read_from(base, tmp_path):
    write_adapter(base, adapter := tmp_path / "adapter")
    cache = tmp_path / "cache"
    assert local_folders(ModelEntry(source=str(adapter))) == [adapter, base]
    assert local_folders(ModelEntry(source=str(adapter), base="a/b")) == [adapter]
    assert local_folders(ModelEntry(source="a/b", base=str(base), cache=str(cache))) == [
        base,
        cache,
    ]
    assert local_folders(ModelEntry(source="a/b")) == []


def test_weights_graphs_and_texts_hold_no_note(builds):
    assert (builds.source / "LICENSE").exists()
    weights = builds.weights(Variant(runtime="onnxruntime", precision="int8", method="rtn").recipe)
    for folder in (weights, builds.exported(), builds.optimized(), builds.texts("parity")):
        assert not [path for path in folder.iterdir() if is_note(path.name)]
