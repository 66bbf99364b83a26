"""pyproject.toml allows no release that is known to give a wrong result. See envs/floor-tests."""

import tomllib

import pytest
from packaging.requirements import Requirement

from tiny import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ALLOWED = {one.name: one.specifier for one in map(Requirement, PROJECT["dependencies"])}


@pytest.mark.parametrize(
    ("name", "faulty"),
    [
        ("transformers", "5.20.2"),  # drops Gemma 2's soft-capping, and garbles some tokenizers
        ("transformers", "5.23.0"),  # cannot crop a static cache
        ("onnxruntime", "1.30.0"),  # captures CUDA graphs unsafely
        ("pydantic", "2.11.0"),  # cannot write the config's schema
        ("jinja2", "3.1.0"),  # transformers renders no chat template with it
    ],
)
def test_a_faulty_release_is_not_allowed(name, faulty):
    assert faulty not in ALLOWED[name]


def test_the_tested_versions_are_allowed():
    lines = (ROOT / "envs" / "constraints.txt").read_text().splitlines()
    pinned = dict(line.split("==") for line in lines if "==" in line)
    assert [name for name, allowed in ALLOWED.items() if pinned[name] not in allowed] == []
