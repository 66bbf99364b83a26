import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from project import Project
from tiny import TEXT

OWN_CODE = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnForCausalLM(GPT2LMHeadModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.tensor(1.0))
        self.transformer.ln_f.register_forward_hook(lambda module, given, x: self.gain * -x)
"""


@pytest.mark.slow
def test_a_model_with_its_own_code_reaches_the_report(builds_of, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(builds_of("traced-gpt2").root / "model", tmp_path / "model")
    (folder / "own.py").write_text(OWN_CODE)
    tensors = load_file(folder / "model.safetensors") | {"gain": np.array(0.5, np.float32)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    project = Project(
        tmp_path,
        {
            "models": {"m": {"source": "model", "trust_remote_code": True}},
            "variants": {
                "torch": {"runtime": "pytorch", "precision": "fp32"},
                "onnx": {"runtime": "onnxruntime", "precision": "int8"},
            },
            "parity": {"text": "text.txt", "length": 32, "tokens": 64},
            "benchmark": {"batch": 2, "sequence": 8, "new_tokens": 2, "runs": 1},
        },
    )
    outcome = project.run()
    assert [(row["exporter"], row["status"]) for row in project.rows()] == [
        ("", "ok"),
        ("traced", "ok"),
    ]
    # Its size is known only once it has been outlined, which is in time for the later jobs.
    declared = re.search(r"localrule reference:.*?mem_mb=(\d+)", outcome.text, re.DOTALL)
    assert int(declared[1]) > 1000

    (folder / "own.py").write_text(OWN_CODE.replace("-x", "x"))
    assert project.run("--dry-run").planned["reference"] == 1
