"""Without `settle_math`, about one process in twelve fails this on two Intel cores."""

import os
import subprocess
import sys

FIRST_CALLS = """
import os, torch
from assay.model.torch_device import torch_device

torch_device("cpu")
for _ in range(60):
    if not (child := os.fork()):
        angles = torch.arange(8192.0) / 100
        os._exit(int(not torch.equal(angles.cos(), angles.cos())))
    assert os.waitpid(child, 0)[1] == 0
"""


def test_a_processs_first_cosine_equals_its_second():
    spinning = os.environ | {"OMP_WAIT_POLICY": "ACTIVE", "OMP_NUM_THREADS": "2"}
    assert subprocess.run([sys.executable, "-c", FIRST_CALLS], env=spinning).returncode == 0
