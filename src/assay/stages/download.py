"""Pin a model's files under `results/`. The weights are linked, not copied."""

import shutil
from pathlib import Path

from assay import artifact
from assay.config import Model
from assay.model.checkpoint import Checkpoint
from assay.model.files import SINGLE, companions, copy_code, find_entry, is_pickled, weight_files
from assay.model.hub import fetch, fetch_config
from assay.model.json_file import read_json, write_json
from assay.model.originals import ORIGINALS, translated
from assay.model.traced import OWN_CODE, check_config, is_traced, read_outline
from assay.progress import note, warn


def download(model: Model, output: Path) -> None:
    note(f"fetching {model.source}")
    check_config(found := fetch_config(model))  # before any weight is fetched
    if traced := is_traced(found):
        from assay.model import probe  # torch takes seconds to import

        probe.check_type(found, model.trust_remote_code)
    found, commit = fetch(model)
    if not traced:
        _check_tensors(model, found)
    config = read_json(found / "config.json")
    own_code = model.trust_remote_code and config["model_type"] not in ORIGINALS
    fields = {"source": model.source, "revision": commit, "settings": model.files}
    with artifact.create(output, "source", ["transformers"] * traced, **fields) as (
        folder,
        manifest,
    ):
        for path in companions(found):
            shutil.copyfile(path, folder / path.name)
        if own_code:
            copy_code(found, folder)
        if config["model_type"] in ORIGINALS:
            from assay.model.original_tokenizers import convert_tokenizer

            write_json(folder / "config.json", translated(config))
            convert_tokenizer(found, folder)
        link_weights(found, folder)
        outline = probe.write_outline(folder, own_code) if traced else read_outline(folder)
        manifest |= {
            "model_type": outline.model_type,
            "parameters": outline.parameters,
            "exporter": outline.exporter,
            OWN_CODE: own_code,
        }


def _check_tensors(model: Model, found: Path) -> None:
    checkpoint = Checkpoint(found)
    for matrix in checkpoint.packed.values():
        matrix.check_values()
    if wrapped := sum(matrix.wrapped_zero_points() for matrix in checkpoint.packed.values()):
        warn(
            f"{model.source} has {wrapped} zero points of 0. auto-gptq overwrites the neighbours "
            "of each, so this checkpoint may be worse than it should be. It is read as written."
        )


def link_weights(source: Path, folder: Path) -> list[str]:
    """Return the names of the files that hold tensors."""
    entry, names = find_entry(source), weight_files(source)
    if names == [entry]:
        name = entry if is_pickled(entry) else SINGLE  # auto-gptq has names of its own
        artifact.link(source / entry, folder / name)
        return [name]
    for name in names:
        artifact.link(source / name, folder / name)
    shutil.copyfile(source / entry, folder / entry)
    return names
