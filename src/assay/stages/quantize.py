"""Quantize a checkpoint once, for every runtime that packs it."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from assay import artifact
from assay.config import Recipe
from assay.model.checkpoint import Checkpoint, CheckpointWriter, Tensor
from assay.model.groups import choose_group_size
from assay.quantize.grid import Scheme
from assay.quantize.imported import import_weights
from assay.quantize.uncalibrated import quantize_rtn
from assay.stages.tokens import read_tokens


def quantize(
    source: Path, recipe: Recipe, calibration: Path | None, threads: int, output: Path
) -> None:
    """The result is a whole checkpoint: it holds the norms and biases too."""
    checkpoint = Checkpoint(source)
    group_size = choose_group_size(checkpoint.architecture, recipe.bits, recipe.group_size)
    scheme = Scheme(recipe.bits, group_size, recipe.symmetric, recipe.clip_search)
    settings = recipe.model_dump() | {"group_size": group_size}
    libraries = ["numpy", "safetensors"]
    shards: Iterator[Mapping[str, Tensor]]
    if (packing := checkpoint.packing) and recipe == Recipe(method="rtn", bits=packing.bits):
        shards = import_weights(checkpoint)
        settings = {"method": "imported", "bits": packing.bits, "group_size": packing.group_size}
    elif recipe.method == "gptq":
        from assay.quantize.calibrated import quantize_gptq  # rtn is spared torch's start-up

        assert calibration is not None
        shards = quantize_gptq(checkpoint, scheme, read_tokens(calibration))
        settings["calibration"] = artifact.read_manifest(calibration)["settings"]
        libraries += ["torch", "transformers"]
    else:
        shards = quantize_rtn(checkpoint, scheme, threads)

    origin = artifact.origin(source)
    with artifact.create(output, "weights", libraries, **origin, settings=settings) as (folder, _):
        writer = CheckpointWriter(folder, source)
        for shard in shards:
            writer.add_shard(shard)
        vectors = checkpoint.architecture.vectors
        writer.add_shard({name: checkpoint.stored(name) for name in vectors})
        writer.close()
