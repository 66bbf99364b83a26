from dataclasses import astuple

import pytest

from assay.checkpoint import Checkpoint
from assay.errors import AssayError
from assay.model import abilities_of, read_outline


@pytest.mark.parametrize(("name", "expected"), [("tied", True), ("traced-gpt2", False)])
def test_a_config_alone_says_what_applies_to_a_model(builds_of, tmp_path, name, expected):
    builds = builds_of(name)
    (tmp_path / "config.json").write_bytes((builds.root / "model/config.json").read_bytes())
    assert abilities_of(tmp_path) == read_outline(builds.source).can
    assert set(astuple(abilities_of(tmp_path))) == {expected}


def test_a_traced_model_has_no_layers_to_build(builds_of):
    with pytest.raises(AssayError, match="'gpt2' is traced"):
        _ = Checkpoint(builds_of("traced-gpt2").source).architecture
