from functools import cache

import pytest
from hypothesis import settings

import assay  # noqa: F401  (turns the runtimes' telemetry off before a test imports one)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def builds_of(tmp_path_factory):
    from builds import Builds
    from tiny import MODELS, write_model

    @cache
    def make(name):
        root = tmp_path_factory.mktemp(name)
        return Builds(write_model(root / "model", **MODELS[name]), root)

    return make


@pytest.fixture(scope="session")
def builds(builds_of):
    return builds_of("tied")


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """For tests that are marked `network`."""
    from builds import Builds

    return Builds("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("real"))
