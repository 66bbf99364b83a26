"""Quantizers: array functions that return a `QuantizedWeight` and know no runtime."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from assay.config import Recipe


@dataclass(frozen=True)
class WeightInputs:
    source: Path
    calibration: Path | None = None
    start: Path | None = None  # the weights of `recipe.start`
    made: Path | None = None  # what `recipe.outside` wrote
    threads: int = 1
    device: str = "cpu"


def write_weights(recipe: Recipe, inputs: WeightInputs, output: Path) -> None:
    stage, given = (
        import_module("assay.stages.quantize"),
        (inputs.source, recipe, inputs.calibration),
    )
    if recipe.outside:
        stage.adopt_weights(*given, inputs.made, output)
    elif recipe.start:
        stage.distill_weights(*given, inputs.start, output, inputs.device)
    else:
        stage.quantize(*given, inputs.threads, output, inputs.device)
