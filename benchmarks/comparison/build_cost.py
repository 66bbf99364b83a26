"""From a checkpoint on disk to an int4 folder: our whole command beside the GenAI builder's."""

import json
import sys
import tempfile
from pathlib import Path

from assay.records import Record
from comparison.cost import cost_of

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
    Record.model_validate({"rounds": rounds}).write(output)


def _cost(command: list[str], folder: str, log: Path) -> dict[str, float]:
    cost = cost_of(command, Path(folder), log)
    if cost.ran_out:
        raise MemoryError(f"{command} ran out of memory")
    return {"seconds": cost.seconds, "memory_mb": cost.resident_mb}
