"""Checks of the config against the user's files, models and devices, before any job starts."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import islice
from pathlib import Path

from assay import layout
from assay.artifact import read_manifest
from assay.config import Config, Model, Recipe, Variant
from assay.config.base import suggest
from assay.config.devices import kind_of
from assay.config.sections import BUILT_IN_PROMPTS
from assay.config.text import read_start, user_path
from assay.errors import AssayError
from assay.gpus import gpus_of, visible
from assay.model import check_config, foreseen, guessed_widths, read_outline
from assay.model.architecture import Architecture
from assay.model.configuration import read_architecture
from assay.model.outline import check_widths, dividing_group_size, is_odd, odd_width
from assay.quantize.precisions import Precisions, choose_group_size, takes_any_width
from assay.runtimes import find_graph, runtime_named
from assay.runtimes.onnx.constraints import obstacle, share_of
from assay.sources.documents import parse_address, read_documents, report_prompts
from assay.sources.files import local_files, require_tokenizer, weight_files
from assay.sources.lineage import lineage, local_base
from assay.sources.quantization_config import Packing, read_packing
from assay.sources.tables import READERS, suffix_of


@contextmanager
def at(where: str, key: str) -> Iterator[None]:
    try:
        yield
    except AssayError as error:
        raise type(error)(f"{where}: {key}: {error}") from None
    except OSError as error:
        raise AssayError(f"{where}: {key}: {error.strerror}. Check the path.") from None


def check_local(config: Config, where: str) -> None:
    """Everything that needs no network. `where` names the config in a message."""
    check_texts(config, where)
    _check_ready_made(config, where)
    references = {model.reference for model in config.models.values()}
    for name, model in config.models.items():
        if not config.variants_of(name) and name not in references:
            raise AssayError(
                f"{where}: models.{name}: no variant applies to it. Add it to one, or remove it."
            )
        with at(where, f"models.{name}"):
            _check_folders(model)
    _check_models(config, _at_hand(config), where)


def _check_folders(model: Model) -> None:
    """Those of its parts that are not on a hub."""
    parts = list(lineage(model))
    if model.is_local and model.revision:
        raise AssayError("a folder has no revisions. Leave revision out.")
    if parts and parts[-1].adapter is None:
        if model.cache:
            raise AssayError("a folder is read where it is. Leave cache out.")
        check_config(parts[-1].folder)
        weight_files(parts[-1].folder)
        require_tokenizer(*(part.folder for part in parts))
    local_files(model)  # which reaches the local base of an adapter on a hub


def check_hub(config: Config, names: Iterable[str], where: str) -> dict[str, Path]:
    """The models that are about to be downloaded, from their configs alone. Returns those."""
    fetched = {}
    for name in names:
        if local_base(config.models[name]) is None:
            from assay.sources.hub import (
                DownloadError,  # too slow for a dry run
                fetch_config,  # too slow for a dry run
            )

            # A hub that is down is left to the download job, so that other models still run.
            with suppress(DownloadError), at(where, f"models.{name}"):
                fetched[name] = fetch_config(config.models[name])
    if fetched:
        _check_models(config, _at_hand(config) | fetched, where)
    return fetched


def check_options(config: Config, names: Iterable[str], where: str) -> None:
    """Those that pass through to a runtime, which has to be imported to ask it."""
    for name in names:
        variant = config.variants[name]
        runtime = runtime_named(variant.runtime)
        for option, values in variant.settings.options.items():
            assert runtime.options is not None
            with at(where, f"variants.{name}.settings.options.{option}"):
                for value in values:
                    import_module(runtime.module(runtime.options)).check_option(option, value)


def refuse_undeployed(config: Config, variants: list[str], recipes: list[str], where: str) -> None:
    """For what optimum and gptqmodel have yet to make, in a run that deploys no environments."""
    for name, variant in config.variants.items():
        if name in variants or (variant.recipe and variant.recipe.name in recipes):
            raise AssayError(
                f"{where}: variants.{name}.{_outside_tool(variant)} runs in an environment of its "
                "own. Add --sdm conda at the end of the command."
            )


def check_conda() -> None:
    if not shutil.which("conda"):
        raise AssayError(
            "--sdm conda has conda make the jobs' environments, and it is not on PATH. "
            "Install it, such as with Miniforge; micromamba alone is not enough."
        )


def _outside_tool(variant: Variant) -> str | None:
    if variant.route == "optimum":
        return "exporter: optimum"
    return "method: gptqmodel" if variant.method == "gptqmodel" else None


def _check_ready_made(config: Config, where: str) -> None:
    for name, variant in config.variants.items():
        if variant.path is not None:
            with at(where, f"variants.{name}.path"):
                graph = find_graph(user_path(variant.path), variant.runtime)
                for model in config.models:
                    if graph.resolve().is_relative_to(
                        Path(layout.SOURCE.format(model=model)).parent.resolve()
                    ):
                        raise AssayError(
                            f"the workflow rewrites what is in results/{model}. "
                            "Copy the model out of there."
                        )


def _check_models(config: Config, folders: dict[str, Path], where: str) -> None:
    for name, folder in folders.items():
        with at(where, f"models.{name}"):
            check_config(folder)
        check_packed(config, name, folders, where)
        if architecture := foreseen(folder):
            _check_model(config, name, architecture, where)
        else:
            _check_traced(config, name, guessed_widths(folder), where)


def _check_traced(config: Config, name: str, widths: list[int], where: str) -> None:
    """Few of its sizes are known yet, so its jobs check what depends on the others."""
    for key, variant in config.variants_of(name).items():
        paged = (*(variant.settings.paged_attention or ()), *(variant.settings.static_step or ()))
        refused = {
            f"method: {variant.method}": variant.method not in (None, "rtn"),
            "bits_per_weight": variant.bits_per_weight is not None,
            "settings: paged attention": any(paged),
            "tensor_parallel": variant.ranks > 1,
            "static": variant.static is not None,
        }
        for what in (what for what, is_asked in refused.items() if is_asked):
            raise AssayError(
                f"{where}: variants.{key}.{what} needs a family that is built directly, and {name} "
                "is traced. Leave it out, or list the variant's other models under its key models."
            )
        for width in filter(is_odd, widths) if _needs_even_widths(variant) else ():
            with at(where, f"variants.{key}.precision"):
                raise odd_width(f"{name} has a width of {width}, which is")


def _needs_even_widths(variant: Variant) -> bool:
    """OpenVINO has no short last group."""
    if not isinstance(recipe := variant.quantizer, Recipe):
        return recipe is not None
    return not (variant.runtime == "onnxruntime" and takes_any_width(recipe))


def _check_model(config: Config, name: str, architecture: Architecture, where: str) -> None:
    no_onnx = (reason := obstacle(architecture)) and f"{name} {reason}"
    for key, variant in config.variants_of(name).items():
        if architecture.converted_from and (tool := _outside_tool(variant)):
            raise AssayError(
                f"{where}: variants.{key}.{tool} would have to run {name}'s own code. Leave it "
                "out, or list the variant's other models under its key models."
            )
        if variant.static and variant.static.context > architecture.context:
            raise AssayError(
                f"{where}: variants.{key}.static.context: {variant.static.context} tokens exceed "
                f"the context of {name}. Use {architecture.context} or less."
            )
        if variant.ranks > 1:
            with at(where, f"variants.{key}.tensor_parallel"):
                share_of(architecture, variant.ranks)
        if no_onnx and variant.is_fused_onnx:
            raise AssayError(
                f"{where}: variants.{key}.runtime: {no_onnx}. Use openvino, or add portable: true."
            )
    recipes = {key: v.quantizer for key, v in config.variants_of(name).items() if v.quantizer}
    for key, recipe in recipes.items():
        with at(where, f"variants.{key}.precision"):
            if _needs_even_widths(config.variants[key]):
                check_widths(architecture)
        size = choose_group_size(architecture, recipe.bits, recipe.group_size)
        dividing = dividing_group_size(architecture, size)
        if recipe.method in ("nncf", "gptqmodel") and dividing != size:
            raise AssayError(
                f"{where}: variants.{key}.group_size: {recipe.method} needs one that divides every "
                f"layer of {name}. Use {dividing} or less, or leave group_size out."
            )
        if isinstance(recipe, Recipe) and recipe.method != "gptqmodel":
            with at(where, f"variants.{key}"):
                Precisions(architecture, recipe)
    calibrates = any(recipe.is_calibrated for recipe in recipes.values())
    for key, section in (("parity", config.parity), ("calibration", config.calibration)):
        if key == "calibration" and not calibrates:
            continue
        if section.length > architecture.context:
            raise AssayError(
                f"{where}: {key}.length: {section.length} tokens exceed the context of {name}. "
                f"Use {architecture.context} or less."
            )


def _at_hand(config: Config) -> dict[str, Path]:
    """The folders of the models that are local, or were downloaded for this config."""
    folders = {}
    for name, model in config.models.items():
        downloaded = Path(layout.SOURCE.format(model=name))
        with suppress(AssayError):
            if folder := local_base(model):
                folders[name] = folder
            elif read_manifest(downloaded)["settings"] == model.recorded:
                read_outline(downloaded)
                folders[name] = downloaded
    return folders


def check_devices(
    config: Config, uses: Iterable[tuple[str, str]], is_deployed: bool, where: str
) -> None:
    """`uses` are variants with a device each. If `is_deployed`, CUDA jobs have other libraries."""
    asked = {
        "calibration.device": config.calibration.device,
        "parity.reference_device": config.parity.reference_device,
    }
    for key, device in asked.items():
        with at(where, key):
            if device != "auto":
                _require("pytorch", device, 1, is_deployed)
    for name, device in sorted(uses):
        variant = config.variants[name]
        with at(where, f"variants.{name}"):
            if refusal := variant.refusal(device):  # a target may name any device
                raise AssayError(refusal)
            _require(variant.runtime, device, variant.ranks, is_deployed)


def _require(runtime: str, device: str, ranks: int, is_deployed: bool) -> None:
    gpus_of(device, ranks)
    if device != "cpu" and not (is_deployed and kind_of(device) == "cuda"):
        others = range(1, len(visible()) if device == "cuda" else 0)  # a job takes any free one
        for one in (device, *(f"cuda:{index}" for index in others)):
            runtime_named(runtime).require_device(one)


_OR_EXCLUDE = "or list the variant's other models under its key models"


def check_packed(config: Config, name: str, folders: Mapping[str, Path], where: str) -> None:
    """`folders` hold the configs of the models that are known so far."""
    with at(where, f"models.{name}"):
        packing = read_packing(folders[name])
    if packing:
        for key, variant in config.variants_of(name).items():
            with at(where, f"variants.{key}"):
                _check_variant(variant, name, packing)
    if (reference := config.models[name].reference) is None:
        return
    with at(where, f"models.{name}.reference"):
        if not packing:
            raise AssayError("a float model is measured against itself. Leave reference out.")
        if reference not in folders:
            return
        if read_packing(folders[reference]):
            raise AssayError(f"{reference} is quantized too. Name the float model.")
        own = read_architecture(folders[name])
        other = foreseen(folders[reference])
        if other is None or (own.layers, own.embedding) != (other.layers, other.embedding):
            raise AssayError(
                f"{reference} has other sizes than {name}. Name the model that it was made from."
            )


def _check_variant(variant: Variant, name: str, packing: Packing) -> None:
    if variant.route == "optimum":
        raise AssayError(f"optimum cannot export {name}, which is quantized. Leave exporter out.")
    if variant.quantizer is None:
        return
    kept = f"{name} is quantized already, and its {packing.bits}-bit integers are kept"
    if keys := " and ".join(variant.quantizer_keys()):
        raise AssayError(f"{kept}. Leave {keys} out, {_OR_EXCLUDE}.")
    if variant.quantizer.bits != packing.bits:
        raise AssayError(f"{kept}. Use precision int{packing.bits}, {_OR_EXCLUDE}.")


_DOCUMENTS = 32  # that are read here; the job finds a fault in a later one
_CHARACTERS = 2**16  # of each


def check_texts(config: Config, where: str) -> None:
    if config.benchmark.prompt not in BUILT_IN_PROMPTS:
        with at(where, "benchmark.prompt"):
            _check_prompt(config.benchmark.prompt)
    with at(where, "answers.prompts"):
        report_prompts(config.answers)
    starts: dict[str, object] = {}
    for purpose, section in config.texts.items():
        if section.text is None:
            continue
        with at(where, f"{purpose}.text"):
            if address := parse_address(section.text):
                starts[purpose] = address, section.column
                continue
            path = user_path(section.text)
            documents = read_documents(path, section.column, _CHARACTERS)
            starts[purpose] = list(islice(documents, _DOCUMENTS))
            if not starts[purpose]:
                raise AssayError(f"{path} is empty. Add text, or leave text out.")
    if "parity" in starts and starts.get("calibration") == starts["parity"]:
        raise AssayError(
            f"{where}: parity.text: it is the calibration text, which would flatter the quantizer. "
            "Use different texts."
        )


def check_data_sets(config: Config, purposes: Iterable[str], where: str) -> None:
    """Those that are about to be downloaded, from their lists of files alone."""
    for purpose in purposes:
        if address := parse_address(config.texts[purpose].text or ""):
            from assay.sources.hub import (
                DataSet,
                DownloadError,  # too slow for a dry run
            )

            with suppress(DownloadError), at(where, f"{purpose}.text"):
                DataSet(address)


def _check_prompt(prompt: str) -> None:
    path = user_path(prompt)
    if not os.path.exists(path):  # noqa: PTH110  (pathlib fails on long text)
        raise AssayError(
            f"{prompt:.80} is neither a file nor a built-in prompt; your own text goes in a file. "
            + suggest(prompt, BUILT_IN_PROMPTS)
        )
    if suffix_of(path) in READERS:
        raise AssayError(f"{path} is not plain text. Save its text as a .txt file.")
    if not read_start(path, _CHARACTERS):
        raise AssayError(f"{path} is empty. Add text, or leave prompt out.")
