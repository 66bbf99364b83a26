"""From a checkpoint on disk to an int4 folder: our whole command beside the GenAI builder's."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from assay.artifact import write_record
from comparison.process import worker_environment

COST = "build-cost/{model}.json"

_ROUNDS = 3
_SNAKEFILE = Path(__file__).parents[2] / "Snakefile"


def measure(source: Path, output: Path, log: Path) -> None:
    from comparison.engines.ort_genai import builder_command

    source, rounds = source.resolve(), []
    variants = {"v": {"runtime": "onnxruntime", "precision": "int4"}}
    ours = [sys.executable, "-m", "snakemake", "results/m/variants/v", "-s", str(_SNAKEFILE)]
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            config = {"models": {"m": str(source)}, "variants": variants}
            Path(scratch, "config.yaml").write_text(json.dumps(config))
            commands = {
                "ours": [*ours, "--cores", "8"],
                "genai": builder_command(source, Path("g")),
            }
            rounds.append(
                {name: _cost(command, scratch, log) for name, command in commands.items()}
            )
    write_record(output, {"rounds": rounds})


def _cost(command: list[str], folder: str, log: Path) -> dict[str, float]:
    """Memory is the peak of the resident memory of all its processes together."""
    start, peak = time.perf_counter(), 0
    with log.open("a") as file:
        process = psutil.Popen(
            command, cwd=folder, env=worker_environment(), stdout=file, stderr=file
        )
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {"seconds": time.perf_counter() - start, "memory_mb": peak / 1e6}
