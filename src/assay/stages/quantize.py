"""Quantize a checkpoint once, for every runtime that packs it.

The result is a whole checkpoint: it holds the norms and biases too. Whatever needs torch is
imported late, which spares plain rounding its start-up.
"""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from assay import artifact
from assay.artifact import Record, write_csv
from assay.checkpoint import Checkpoint, CheckpointWriter, Stored
from assay.config import BITS, Recipe
from assay.model.outline import Linear
from assay.progress import note
from assay.quantize.grid import Scheme
from assay.quantize.precisions import Precisions
from assay.quantize.rtn import import_weights, quantize_rtn
from assay.sources.samples import read_tokens

_CHOICE = "precisions.csv"

Shards = Iterator[Mapping[str, Stored]]


def quantize(
    source: Path,
    recipe: Recipe,
    calibration: Path | None,
    threads: int,
    output: Path,
    device: str = "cpu",
) -> None:
    artifact.verify(source)
    checkpoint = Checkpoint(source)
    with _create(source, output, uses_torch=recipe.is_calibrated) as (folder, manifest):
        if (packing := checkpoint.packing) and recipe == Recipe(method="rtn", bits=packing.bits):
            shards: Shards = import_weights(checkpoint)
            own = {"method": "imported", "bits": packing.bits, "group_size": packing.group_size}
        else:
            precisions = Precisions(checkpoint.outline, recipe)
            device = _resolved(device, manifest) if calibration else "cpu"
            shards = _quantized(
                checkpoint, recipe, precisions, calibration, threads, folder, device
            )
            own = _settings(recipe, precisions.group_sizes[f"int{recipe.bits}"], calibration)
        manifest["settings"] = own
        _write(checkpoint, shards, source, folder)


def distill_weights(
    source: Path, recipe: Recipe, calibration: Path, start: Path, output: Path, device: str = "cpu"
) -> None:
    """Train the weights in `start`, which are those of `recipe.start`."""
    from assay.quantize.distill import distill

    artifact.verify(source)
    artifact.verify(start)
    checkpoint, tokens = Checkpoint(source), read_tokens(calibration)
    group_size = artifact.read_manifest(start)["settings"]["group_size"]
    with (
        _create(source, output, uses_torch=True) as (folder, manifest),
        tempfile.TemporaryDirectory(dir=folder) as scratch,
    ):
        manifest["settings"] = _settings(recipe, group_size, calibration)
        where = Path(scratch), _resolved(device, manifest)
        shards = distill(checkpoint, Checkpoint(start), tokens, recipe.steps, *where)
        _write(checkpoint, shards, source, folder)
        (folder / _CHOICE).write_bytes((start / _CHOICE).read_bytes())


def adopt_weights(
    source: Path, recipe: Recipe, calibration: Path, made: Path, output: Path
) -> None:
    """Take in the GPTQ checkpoint that another tool `made` for the recipe."""
    artifact.verify(source)  # which that tool has read
    checkpoint = Checkpoint(made)
    assert checkpoint.packing is not None
    with _create(source, output, uses_torch=False) as (folder, manifest):
        manifest["settings"] = _settings(recipe, checkpoint.packing.group_size, calibration)
        manifest["made_by"] = artifact.made_by(made)
        _write(checkpoint, import_weights(checkpoint), source, folder)


def _create(
    source: Path, output: Path, uses_torch: bool
) -> AbstractContextManager[tuple[Path, Record]]:
    libraries = ["numpy", "safetensors", *["torch", "transformers"] * uses_torch]
    return artifact.create(output, "weights", libraries, **artifact.origin(source))


def _resolved(device: str, manifest: Record) -> str:
    from assay.model.torch_device import torch_device

    manifest["device"] = device = str(torch_device(device))
    note(f"computing on {device}")
    return device


def _settings(recipe: Recipe, group_size: int, calibration: Path | None) -> Record:
    text = {"calibration": artifact.read_manifest(calibration)["settings"]} if calibration else {}
    return recipe.settings | {"group_size": group_size} | text


def _write(
    checkpoint: Checkpoint, shards: Iterable[Mapping[str, Stored]], source: Path, folder: Path
) -> None:
    """Vectors that the shards lack are the checkpoint's own."""
    writer, rest = CheckpointWriter(folder, source), checkpoint.outline.vectors
    for shard in shards:
        writer.add_shard(shard)
        rest = [name for name in rest if name not in shard]
    if rest:
        writer.add_shard({name: checkpoint.stored(name) for name in rest})
    writer.close()


def _quantized(
    checkpoint: Checkpoint,
    recipe: Recipe,
    precisions: Precisions,
    calibration: Path | None,
    threads: int,
    folder: Path,
    device: str,
) -> Shards:
    by_precision = {
        name: Scheme(bits, precisions.group_sizes[name], recipe.symmetric, recipe.clip_search)
        for name, bits in BITS.items()
    }
    losses: dict[Linear, float] = {}
    if calibration is not None:
        from assay.quantize.gptq.sensitivity import study

        tokens, has_budget = read_tokens(calibration), recipe.bits_per_weight is not None
        rounding = by_precision["int4"] if has_budget else None
        survey, losses = study(checkpoint, tokens, recipe.method == "gptq", rounding, device)
        if has_budget:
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
    if recipe.method == "rtn":
        return quantize_rtn(checkpoint, schemes, threads)
    from assay.quantize.gptq import quantize_gptq

    assert survey is not None
    return quantize_gptq(checkpoint, schemes, tokens, survey, device)
