"""Quantize a checkpoint once, for every runtime that packs it."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from assay import artifact
from assay.config import BITS, Recipe
from assay.model.architecture import Linear
from assay.model.checkpoint import Checkpoint, CheckpointWriter, Stored
from assay.model.precisions import Precisions
from assay.quantize.grid import Scheme
from assay.quantize.imported import import_weights
from assay.quantize.uncalibrated import quantize_rtn
from assay.report.csv_file import write_csv
from assay.stages.tokens import read_tokens

_CHOICE = "precisions.csv"

Shards = Iterator[Mapping[str, Stored]]


def quantize(
    source: Path, recipe: Recipe, calibration: Path | None, threads: int, output: Path
) -> None:
    """The result is a whole checkpoint: it holds the norms and biases too."""
    checkpoint = Checkpoint(source)
    libraries = ["numpy", "safetensors", *["torch", "transformers"] * recipe.is_calibrated]
    with artifact.create(output, "weights", libraries, **artifact.origin(source)) as made:
        folder, manifest = made
        if (packing := checkpoint.packing) and recipe == Recipe(method="rtn", bits=packing.bits):
            shards: Shards = import_weights(checkpoint)
            own = {"method": "imported", "bits": packing.bits, "group_size": packing.group_size}
        else:
            precisions = Precisions(checkpoint.architecture, recipe)
            shards = _quantized(checkpoint, recipe, precisions, calibration, threads, folder)
            own = recipe.settings | {"group_size": precisions.group_sizes[f"int{recipe.bits}"]}
        if calibration is not None:
            own["calibration"] = artifact.read_manifest(calibration)["settings"]
        manifest["settings"] = own
        _write(checkpoint, shards, source, folder)


def adopt_weights(
    source: Path, recipe: Recipe, calibration: Path, made: Path, output: Path
) -> None:
    """Take in the GPTQ checkpoint that another tool `made` for the recipe."""
    checkpoint = Checkpoint(made)
    assert checkpoint.packing is not None
    settings = recipe.settings | {
        "group_size": checkpoint.packing.group_size,
        "calibration": artifact.read_manifest(calibration)["settings"],
    }
    fields = artifact.origin(source) | {"settings": settings}
    with artifact.create(output, "weights", ["numpy", "safetensors"], **fields) as (
        folder,
        manifest,
    ):
        manifest["made_by"] = (made / "made_by.txt").read_text(encoding="utf-8").strip()
        _write(checkpoint, import_weights(checkpoint), source, folder)


def _write(checkpoint: Checkpoint, shards: Shards, source: Path, folder: Path) -> None:
    writer = CheckpointWriter(folder, source)
    for shard in shards:
        writer.add_shard(shard)
    writer.add_shard({name: checkpoint.stored(name) for name in checkpoint.architecture.vectors})
    writer.close()


def _quantized(
    checkpoint: Checkpoint,
    recipe: Recipe,
    precisions: Precisions,
    calibration: Path | None,
    threads: int,
    folder: Path,
) -> Shards:
    """Plain rounding is spared torch's start-up."""
    by_precision = {
        name: Scheme(bits, precisions.group_sizes[name], recipe.symmetric, recipe.clip_search)
        for name, bits in BITS.items()
    }
    losses: dict[Linear, float] = {}
    if recipe.bits_per_weight is not None:
        from assay.quantize.sensitivity import measure_losses

        assert calibration is not None
        losses = measure_losses(checkpoint, by_precision["int4"], read_tokens(calibration))
        precisions.spend_budget(losses)
    rows = [
        {
            "matrix": matrix.name,
            "weights": matrix.outputs * matrix.inputs,
            "precision": precision,
            "kl_if_int4": losses.get(matrix),
        }
        for matrix, precision in precisions.of.items()
    ]
    write_csv(rows, list(rows[0]), folder / _CHOICE)

    schemes = {matrix: by_precision.get(name) for matrix, name in precisions.of.items()}
    if recipe.method == "gptq":
        from assay.quantize.calibrated import quantize_gptq

        assert calibration is not None
        return quantize_gptq(checkpoint, schemes, read_tokens(calibration))
    return quantize_rtn(checkpoint, schemes, threads)
