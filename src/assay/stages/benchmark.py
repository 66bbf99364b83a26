"""Time one grid point."""

from pathlib import Path

from assay import artifact
from assay.config import Point
from assay.measure.machine import hardware
from assay.measure.worker import measure_in_fresh_process
from assay.model.architecture import read_architecture
from assay.runtimes import runtime_of


def benchmark(variant: Path, point: Point, threads: int, output: Path) -> None:
    record = {"kind": "benchmark", **artifact.origin(variant), "point": point.model_dump()}
    context = read_architecture(variant).context
    if point.sequence + point.new_tokens > context:
        record["skipped"] = (
            f"{point.sequence} prompt and {point.new_tokens} new tokens exceed the model's "
            f"context of {context}."
        )
    else:
        artifact.verify(variant)  # which also has every variant load from the page cache
        record |= measure_in_fresh_process(variant, point, threads) | {
            "threads": threads,
            "hardware": hardware(),
            "versions": artifact.versions(runtime_of(variant).libraries),
        }
    artifact.write_record(output, record)
