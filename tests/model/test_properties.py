"""The checkpoint reader on any layout of files, and on any damage to them."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from assay.checkpoint import Checkpoint
from assay.errors import AssayError
from assay.sources.files import INDEX, weight_files


@pytest.fixture(scope="module")
def tensors(builds):
    return load_file(builds.source / "model.safetensors")


def read_all(builds, write):
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(builds.source / "config.json", scratch)
        write(Path(scratch))
        checkpoint = Checkpoint(Path(scratch))
        return {name: checkpoint.floats(name) for name in checkpoint.outline.shapes}


@given(st.data())
def test_any_split_into_files_in_any_float_type(builds, tensors, data):
    types = st.sampled_from([np.float16, np.float32, np.float64])
    stored = {name: tensor.astype(data.draw(types)) for name, tensor in tensors.items()}
    files = {name: f"part {data.draw(st.integers(0, 3))}.safetensors" for name in tensors}

    def write(folder):
        (folder / INDEX).write_text(json.dumps({"weight_map": files}))
        for file in set(files.values()):
            save_file({n: t for n, t in stored.items() if files[n] == file}, folder / file)

    found = read_all(builds, write)
    assert found.keys() == stored.keys()
    assert all(np.array_equal(found[name], stored[name].astype(np.float32)) for name in found)


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_header_or_a_cut_is_refused_or_harmless(builds, tensors, data):
    content = bytearray((builds.source / "model.safetensors").read_bytes())
    header = 8 + int.from_bytes(content[:8], "little")
    is_cut = data.draw(st.booleans())
    if is_cut:
        del content[data.draw(st.integers(0, len(content) - 1)) :]
    else:
        content[data.draw(st.integers(0, header - 1))] = data.draw(st.sampled_from(b'09x"{ \xff'))
    try:
        found = read_all(builds, lambda folder: (folder / "model.safetensors").write_bytes(content))
    except AssayError:
        return
    assert not is_cut
    assert all(np.array_equal(found[name], tensors[name]) for name in found)


PARTS = ["..", ".", "/", "\\", "a", ".safetensors", ".bin", "\0", "\ud800", "~"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PARTS), max_size=5).map("".join))
def test_an_index_names_only_weight_files_in_its_own_folder(name):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        (folder / "config.json").write_text("{}")
        (folder / INDEX).write_text(json.dumps({"weight_map": {"x": name}}))
        try:
            (found,) = weight_files(folder)
        except AssayError:
            assert name != "a.safetensors"
            return
        assert ((folder / found).resolve().parent, Path(found).suffix) == (folder, ".safetensors")
