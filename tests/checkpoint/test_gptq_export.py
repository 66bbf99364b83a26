"""Our GPTQ checkpoints in gptqmodel's own loader, which needs an environment of its own."""

import os
import subprocess

import numpy as np
import pytest

from assay.checkpoint.gptq_export import write_gptq_checkpoint
from assay.config import Recipe

from builds import exact_logits

PYTHON = os.environ.get("GPTQMODEL_PYTHON")
MIXED = {"v_proj": "int8", "0.mlp.up_proj": "fp16", "lm_head": "fp16"}
SCRIPT = """
import sys, numpy, torch
from gptqmodel import BACKEND, GPTQModel
for folder in sys.argv[1:]:
    model = GPTQModel.load(folder, device="cpu", backend=BACKEND.GPTQ_TORCH, dtype=torch.float16)
    with torch.no_grad():
        numpy.save(f"{folder}.npy", model(torch.arange(40)[None]).logits[0].float().numpy())
"""


@pytest.mark.skipif(not PYTHON, reason="GPTQMODEL_PYTHON names no Python that has gptqmodel")
def test_gptqmodel_computes_what_our_variant_does(builds_of, tmp_path):
    cases = {
        "tied": ("tied", "int4", {"method": "gptq"}),
        "biased": ("biased", "int4", {"method": "gptq"}),
        "symmetric": ("tied", "int4", {"method": "rtn", "symmetric": True, "group_size": 128}),
        "mixed": ("biased", "int4", {"method": "rtn", "overrides": MIXED}),
        "int8": ("tied", "int8", {"method": "rtn"}),
    }
    for name, (model, precision, keys) in cases.items():
        builds = builds_of(model)
        weights = builds.weights(Recipe(bits=int(precision[3:]), **keys))
        write_gptq_checkpoint(builds.source, weights, tmp_path / name)
    quick = {"GPTQMODEL_DISABLE_PACK_EXT": "1", "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run([PYTHON, "-c", SCRIPT, *cases], cwd=tmp_path, env=os.environ | quick, check=True)
    for name, (model, precision, keys) in cases.items():
        ours = exact_logits(
            builds_of(model).variant("onnxruntime", precision, **keys), [*range(40)]
        )
        theirs = np.load(tmp_path / f"{name}.npy")
        np.testing.assert_allclose(
            theirs, ours, atol=0.02 * ours.std(), rtol=0
        )  # it computes in fp16
