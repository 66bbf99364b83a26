import pytest

from assay.config.loading import load_config
from assay.workflow.pinned import Plan, pin, pinned
from assay.workflow.slurm import Node
from assay.workflow.specs import Specs

from tiny import ROOT

CONFIGS = [
    *(ROOT / name for name in ("config.yaml", "config/config.yaml")),
    *sorted(ROOT.glob("examples/*.yaml")),
]


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_job_gets_the_config_that_the_run_began_with(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASSAY_PLAN", "")
    assert pinned() is None
    pin(plan := Plan(load_config([path]), Node(cpus=8)))
    assert pinned() == plan
    first, second = (Specs(one.config, ROOT / "envs").table(True) for one in (plan, pinned()))
    assert first == second
