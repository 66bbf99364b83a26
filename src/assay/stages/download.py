"""Pin a model's files under `results/`. The weights are linked, not copied."""

import shutil
from pathlib import Path

from assay import artifact
from assay.config import Model
from assay.model.checkpoint import Checkpoint
from assay.model.files import INDEX, SINGLE, companions, weight_files
from assay.model.hub import fetch
from assay.progress import note


def download(model: Model, output: Path) -> None:
    note(f"fetching {model.source}")
    found, commit = fetch(model)
    checkpoint = Checkpoint(found)
    with artifact.create(
        output,
        "source",
        source=model.source,
        revision=commit,
        settings=model.model_dump(),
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
    for name in names:
        artifact.link(source / name, folder / name)
    if names != [SINGLE]:
        shutil.copyfile(source / INDEX, folder / INDEX)
    return names
