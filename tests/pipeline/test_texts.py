import json

import pytest

from project import Project
from tiny import TEXT


@pytest.mark.slow
def test_shared_text_fails_the_calibrated_variant_alone(builds, tmp_path):
    prose = "It was a bright morning, and nobody on the quay had seen the ferry leave. " * 2
    (tmp_path / "calibration.jsonl").write_text(json.dumps({"text": prose[:60] + TEXT}))
    (tmp_path / "parity.csv").write_text(f'id;body\n1;"{prose[::-1][:70]}"\n2;{prose[:60]}\n')
    int4 = {"runtime": "onnxruntime", "precision": "int4"}
    config = {
        "models": {"m": str(builds.source)},
        "variants": {"rtn": int4, "gptq": int4 | {"method": "gptq"}},
        "calibration": {"text": "calibration.jsonl", "samples": 8, "length": 64},
        "parity": {"text": "parity.csv", "column": "body", "tokens": 128, "length": 64},
    }
    project = Project(tmp_path, config)
    assert project.run("results/summary.csv").code == 1
    assert project.statuses("summary") == [("rtn", "ok"), ("gptq", "error")]
    assert (
        "share text, which would flatter the quantizer: 'It was a bright"
        in (project.rows("summary")[1]["reason"])
    )
    (tmp_path / "parity.csv").write_text(f'body\n"{prose[::-1]}"\n')
    outcome = project.run("results/summary.csv")
    assert (outcome.code, outcome.started["quantize"]) == (0, 0)
