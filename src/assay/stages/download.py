"""Pin a model's files under `results/`, as an ordinary checkpoint of a causal language model.

The weights are linked, unless they have other names or an adapter changes them.
"""

import shutil
from collections.abc import Collection
from pathlib import Path

from assay import artifact
from assay.config import Model
from assay.model.checkpoint import Checkpoint, CheckpointWriter, has_own_head
from assay.model.companions import pin_companions, without_paths
from assay.model.families import EMBEDDING
from assay.model.files import SINGLE, copy_code, find_entry, is_pickled, weight_files
from assay.model.hub import Source
from assay.model.json_file import read_json, write_json
from assay.model.originals import ORIGINALS, translated
from assay.model.outline import Outline
from assay.model.packing import IN_CONFIG, is_dense
from assay.model.tensor_names import Renamed, notable, text_tensors
from assay.model.tensors import Tensors
from assay.model.traced import OWN_CODE, check_config, foreseen
from assay.model.wrappers import TIED, is_wrapper, text_config
from assay.progress import note, track, warn

_SHARD_BYTES = 1 << 26  # a shard is held in memory until it has so many
_SHOWN = 12


def download(model: Model, output: Path) -> None:
    note(f"fetching {model.source}")
    source = Source(model)
    check_config(found := source.base.folder)  # before any weight is fetched
    if traced := foreseen(found) is None:
        from assay.model import probe  # torch takes seconds to import

        probe.check_type(found, model.trust_remote_code)
    source.fetch()
    *adapters, _ = source.parts
    is_original = text_config(found)["model_type"] in ORIGINALS
    own_code = model.trust_remote_code and not is_original
    origin, *bases = ({"source": p.model.name, "revision": source.commit(p)} for p in source.parts)
    libraries = ["transformers"] * traced + ["peft"] * bool(adapters)
    fields = origin | {"settings": model.recorded} | ({"bases": bases} if bases else {})
    with artifact.create(output, "source", libraries, **fields) as (folder, manifest):
        pin_companions(source.parts, folder)
        for part in reversed(source.parts) if own_code else ():
            copy_code(part.folder, folder)
        tensors = text_tensors(found, is_built=not traced)
        if is_wrapper(found):
            from assay.model.tokenizer import keep_tokenizer, load_tokenizer

            original = load_tokenizer(folder, own_code)  # while the config is the wrapper's
            _write_config(found, tensors, folder)
            keep_tokenizer(original, folder, own_code)
        else:
            _write_config(found, tensors, folder)
        if is_original:
            from assay.model.original_tokenizers import convert_tokenizer

            convert_tokenizer(found, folder)
        unused = [] if traced else _check_tensors(model, Checkpoint(folder, tensors))
        if adapters:
            from assay.model.adapters import merge_adapters

            merged = merge_adapters(tensors, adapters[::-1], folder, own_code, unused)
            _write_weights(merged, folder)
        elif isinstance(tensors, Renamed):
            _write_weights(tensors, folder)
        else:
            link_weights(found, folder)
        outline: Outline
        if traced:
            outline, unused = probe.write_outline(folder, own_code)
        else:
            outline = Checkpoint(folder).outline
        _warn_of_unused(source.base.model, notable(unused))
        manifest |= {
            "model_type": outline.model_type,
            "parameters": outline.parameters,
            "exporter": outline.exporter,
            OWN_CODE: own_code,
        }


def _write_config(found: Path, tensors: Tensors, folder: Path) -> None:
    """That of the causal language model, whatever it was saved as."""
    config = dict(translated(text_config(found)))
    if is_wrapper(found) and has_own_head(tensors, f"{EMBEDDING}.weight"):
        config[TIED] = False  # as transformers does: some wrappers say true by default
    if is_dense(config.get(IN_CONFIG)):
        del config[IN_CONFIG]  # for which transformers would ask for compressed-tensors
    names = config.get("architectures") or ()
    is_bare = any(name.endswith("Model") and "LMHead" not in name for name in names)
    if is_bare or is_wrapper(found):
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        if causal := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"]):
            config["architectures"] = [causal]
    if config != read_json(found / "config.json"):
        write_json(folder / "config.json", without_paths(config))


def _check_tensors(model: Model, checkpoint: Checkpoint) -> list[str]:
    """Return those that no layer reads."""
    for matrix in checkpoint.packed.values():
        matrix.check_values()
    if wrapped := sum(matrix.wrapped_zero_points() for matrix in checkpoint.packed.values()):
        warn(
            f"{model.source} has {wrapped} zero points of 0. auto-gptq overwrites the neighbours "
            "of each, so this checkpoint may be worse than it should be. It is read as written."
        )
    return checkpoint.unused


def _warn_of_unused(model: Model, names: Collection[str]) -> None:
    if names:
        more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
        warn(
            f"no layer reads these tensors of {model.name}, so they are left out, as in "
            f"transformers: {', '.join(list(names)[:_SHOWN])}{more}. If they were trained, check "
            "config.json, or merge them into the weights."
        )


def _write_weights(tensors: Tensors, folder: Path) -> None:
    writer, shard = CheckpointWriter(folder, folder), {}
    for name in track(sorted(tensors.shapes), "tensors"):
        shard[name] = tensors[name]
        if sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            writer.add_shard(shard)
            shard.clear()
    if shard:
        writer.add_shard(shard)
    writer.close()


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
