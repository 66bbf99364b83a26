import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from assay.checkpoint import Checkpoint
from assay.errors import AssayError

from builds import BUILT, Builds, load
from tiny import oracle

ROW = list(range(40))


def pickled(builds, folder, shards=1, **options):
    source = builds.root / "model"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {n: t for path in source.glob("*.safetensors") for n, t in load_file(path).items()}
    files = {name: f"pytorch_model-{n % shards}.bin" for n, name in enumerate(tensors)}
    if shards == 1:
        files = dict.fromkeys(tensors, "pytorch_model.bin")
    else:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        torch.save({n: t for n, t in tensors.items() if files[n] == file}, folder / file, **options)
    return folder


@pytest.mark.parametrize(
    ("name", "options"),
    [("tied", {}), ("phi3", {"shards": 3}), ("biased", {"_use_new_zipfile_serialization": False})],
)
def test_every_runtime_runs_pickled_weights(builds_of, tmp_path, name, options):
    builds = Builds(pickled(builds_of(name), tmp_path / "model", **options), tmp_path)
    assert all(path.is_symlink() for path in builds.source.glob("*.bin"))
    (expected,) = oracle(builds_of(name).source, [ROW])
    for runtime in (*BUILT, "pytorch"):
        folder = builds.variant(runtime, "fp32")
        np.testing.assert_allclose(load(folder).feed_all([ROW])[0], expected, atol=3e-4)
        assert not list(folder.glob("pytorch_model*"))


def test_a_pickles_code_is_not_run(builds, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = pickled(builds, tmp_path / "model")
    torch.save({"weight": Maker()}, folder / "pytorch_model.bin")
    with pytest.raises(AssayError, match="holds more than tensors"):
        Checkpoint(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0, 3, 1000, -30])
def test_a_truncated_pickle(builds, tmp_path, kept):
    path = pickled(builds, tmp_path / "model") / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(AssayError, match="damaged"):
        Checkpoint(path.parent)


def test_a_file_that_cannot_be_mapped_is_not_read_again_for_each_tensor(builds, tmp_path):
    folder = pickled(builds, tmp_path / "model", _use_new_zipfile_serialization=False)
    checkpoint = Checkpoint(folder)
    with mock.patch("torch.load", wraps=torch.load) as load_whole:
        for name in checkpoint.architecture.shapes:
            checkpoint.floats(name)
    assert load_whole.call_count == 1
