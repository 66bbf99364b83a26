from dataclasses import astuple

import pytest

from assay.errors import AssayError
from assay.model import abilities_of, read_outline
from assay.model.architecture import as_architecture


@pytest.mark.parametrize(("name", "expected"), [("tied", True), ("traced-gpt2", False)])
def test_a_config_alone_says_what_applies_to_a_model(builds_of, tmp_path, name, expected):
    builds = builds_of(name)
    (tmp_path / "config.json").write_bytes((builds.root / "model/config.json").read_bytes())
    assert abilities_of(tmp_path) == read_outline(builds.source).can
    assert set(astuple(abilities_of(tmp_path))) == {expected}


def test_a_traced_model_has_no_layers_to_build(builds_of):
    with pytest.raises(AssayError, match="'gpt2' is traced"):
        as_architecture(read_outline(builds_of("traced-gpt2").source))
