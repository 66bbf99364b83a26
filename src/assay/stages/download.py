"""Pin a model's files under `results/`. The weights are linked, not copied."""

import shutil
from pathlib import Path

from assay import artifact
from assay.config import Model
from assay.model.checkpoint import Checkpoint
from assay.model.files import INDEX, SINGLE, companions, weight_files
from assay.model.hub import fetch
from assay.progress import note, warn


def download(model: Model, output: Path) -> None:
    note(f"fetching {model.source}")
    found, commit = fetch(model)
    checkpoint = Checkpoint(found)
    for matrix in checkpoint.packed.values():
        matrix.check_values()
    if wrapped := sum(matrix.wrapped_zero_points() for matrix in checkpoint.packed.values()):
        warn(
            f"{model.source} has {wrapped} zero points of 0. auto-gptq overwrites the neighbours "
            "of each, so this checkpoint may be worse than it should be. It is read as written."
        )
    with artifact.create(
        output,
        "source",
        source=model.source,
        revision=commit,
        settings=model.files,
        model_type=checkpoint.architecture.model_type,
        parameters=checkpoint.architecture.parameters,
    ) as (folder, _):
        for path in companions(found):
            shutil.copyfile(path, folder / path.name)
        link_weights(checkpoint, folder)


def link_weights(checkpoint: Checkpoint, folder: Path) -> list[str]:
    """Return the names of the files that hold tensors."""
    source = checkpoint.folder
    names = weight_files(source)
    if names == [SINGLE] or not (source / INDEX).exists():
        artifact.link(source / names[0], folder / SINGLE)
        return [SINGLE]
    for name in names:
        artifact.link(source / name, folder / name)
    shutil.copyfile(source / INDEX, folder / INDEX)
    return names
