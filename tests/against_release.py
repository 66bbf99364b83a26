"""Time the workflow on nine tiny models against another checkout, and compare what both write.

envs/run python tests/against_release.py ../llm-assay-0.1 --rounds 3
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from kill_and_resume import hashes
from project import Project
from tiny import FAMILY_MODELS, ROOT, write_model

COMPARED = (".safetensors", ".onnx", ".data", ".bin", ".xml", ".npy")


def seconds_for(checkout, project):
    (project.folder / "config.yaml").write_text(yaml.safe_dump(project.config))
    command = [sys.executable, "-m", "snakemake", "-s", checkout / "Snakefile", "--cores", "8"]
    start = time.monotonic()
    with (project.folder / "run.log").open("w") as log:
        environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
        keys = {"cwd": project.folder, "env": environment, "stdout": log, "stderr": log}
        subprocess.run([*command, "results/report.csv"], check=True, **keys)
    return time.monotonic() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout, which runs in this environment")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--method", default="rtn", help="of the int4 variant")
    asked, root = parser.parse_args(), Path(tempfile.mkdtemp())
    models = {"llama": {}} | FAMILY_MODELS
    int4 = {"runtime": "onnxruntime", "precision": "int4", "method": asked.method}
    int4["limits"] = {"kl_mean": 9, "top1_agreement": 0}  # the weights are random
    config = {
        "models": {name: str(write_model(root / name, **keys)) for name, keys in models.items()},
        "variants": {"onnx": int4, "openvino": {"runtime": "openvino", "precision": "int8"}},
        "calibration": {"samples": 8, "length": 64},
        "parity": {"tokens": 128, "length": 64},
        "benchmark": {"batch": 1, "sequence": 16, "new_tokens": 4, "runs": 2},
    }
    ratios, written = [], {}
    for number in range(asked.rounds):
        seconds = {}
        for name, checkout in (("other", asked.other.resolve()), ("this", ROOT)):
            (folder := root / f"{name}-{number}").mkdir()
            seconds[name] = seconds_for(checkout, project := Project(folder, config))
            written[name] = {p: h for p, h in hashes(project).items() if p.endswith(COMPARED)}
        ratios.append(seconds["this"] / seconds["other"])
        print(f"{seconds['this']:.0f} s against {seconds['other']:.0f} s", flush=True)
    print(f"This checkout takes {statistics.median(ratios):.2f} of the other's time.")
    differing = sorted({path for path, _ in written["this"].items() ^ written["other"].items()})
    print(f"{len(differing)} of {len(written['this'])} graphs, weights and texts differ.")
    print(*differing, sep="\n")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
