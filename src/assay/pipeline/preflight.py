"""Checks of the config against the user's files, models and devices, before any job starts.

What a runtime or a method asks of a model is in its own class.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from assay import layout
from assay.config import Config, ModelEntry, Variant
from assay.config.base import KeyProblem, of_key, suggest
from assay.config.devices import kind_of
from assay.config.registry import runtimes
from assay.config.sections import BUILT_IN_PROMPTS, file_of
from assay.config.text import read_start, user_path
from assay.errors import AssayError, DownloadError
from assay.gpus import gpus_of, visible
from assay.model import abilities_of, check_config, foreseen, guessed_widths, read_outline
from assay.model.architecture import Architecture
from assay.model.configuration import read_architecture
from assay.model.outline import Abilities, check_widths, is_odd, odd_width
from assay.pipeline.stages.tasks import check_tasks
from assay.records import SourceManifest
from assay.runtimes import Runtime, runtime_named
from assay.sources.documents import parse_address, read_documents, report_prompts
from assay.sources.files import local_files, local_folders, require_tokenizer, weight_files
from assay.sources.lineage import lineage, local_base
from assay.sources.quantization_config import Packing, read_packing
from assay.sources.tables import READERS, suffix_of

_OR_EXCLUDE = "or list the variant's other models under its key models"
_MOST_LINKS = 40  # as the kernel has it
_DOCUMENTS = 32  # that are read here; the job finds a fault in a later one
_CHARACTERS = 2**16  # of each


@contextmanager
def at(where: str, key: str) -> Iterator[None]:
    """Name the config and its key in an error."""
    try:
        yield
    except KeyProblem as problem:
        raise AssayError(f"{where}: {key}.{problem.key}: {problem}") from None
    except AssayError as error:
        raise type(error)(f"{where}: {key}: {error}") from None
    except OSError as error:
        raise AssayError(f"{where}: {key}: {error.strerror}. Check the path.") from None


def check_local(config: Config, where: str) -> None:
    """Everything that needs no network. `where` names the config in a message."""
    refuse_inputs_in_results(config, where)
    check_texts(config, where)
    check_tasks(config, where)
    references = {model.reference for model in config.models.values()}
    for name, model in config.models.items():
        with at(where, f"models.{name}"):
            if not config.variants_of(name) and name not in references:
                raise AssayError("no variant applies to it. Add it to one, or remove it.")
            _check_folders(model)
    _check_models(config, _at_hand(config), where)


def refuse_inputs_in_results(config: Config, where: str) -> None:
    """The workflow replaces and removes what lies there, so nothing may be read from there."""
    results = Path(layout.RESULTS)
    depths = [f"{model}{depth}" for model in config.models for depth in ("", "/*", "/*/*")]
    below = (path for depth in depths for path in results.glob(depth))
    folders = {results.resolve(), *(p.resolve() for p in below if p.is_symlink() and p.is_dir())}

    def refuse(paths: Iterable[Path]) -> None:
        for path in paths:
            if any(place.is_relative_to(one) for place in _places(path) for one in folders):
                raise AssayError(
                    f"{path} lies in results/, where the workflow replaces and removes files. "
                    "Copy it out of there with cp -RL, and name the copy."
                )

    for name, model in config.models.items():
        with at(where, f"models.{name}"):
            refuse(local_folders(model))
            refuse(local_files(model))
    for name, variant in config.variants.items():
        if variant.path is not None:
            with at(where, f"variants.{name}.path"):
                refuse([user_path(variant.path)])
                refuse(runtime_named(variant.runtime).ready_made_files(variant))
    texts = {f"{purpose}.text": section.text for purpose, section in config.texts.items()}
    for key, text in (texts | {"benchmark.prompt": config.benchmark.prompt}).items():
        with at(where, key):
            refuse([user_path(text)] if text and not parse_address(text) else [])
    with at(where, "answers.prompts"):
        refuse(filter(None, map(file_of, config.answers.prompts)))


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


def check_hub(config: Config, names: Iterable[str], where: str) -> dict[str, Path]:
    """The models that are about to be downloaded, from their configs alone. Returns those."""
    fetched = {}
    for name in names:
        if local_base(config.models[name]) is None:
            from assay.sources.hub import fetch_config  # too slow for a dry run

            # A hub that is down is left to the download job, so that other models still run.
            with suppress(DownloadError), at(where, f"models.{name}"):
                fetched[name] = fetch_config(config.models[name])
    if fetched:
        _check_models(config, _at_hand(config) | fetched, where)
    return fetched


def check_data_sets(config: Config, purposes: Iterable[str], where: str) -> None:
    """Those that are about to be downloaded, from their lists of files alone."""
    for purpose in purposes:
        if address := parse_address(config.texts[purpose].text or ""):
            from assay.sources.hub import DataSet  # too slow for a dry run

            with suppress(DownloadError), at(where, f"{purpose}.text"):
                DataSet(address)


def check_options(config: Config, names: Iterable[str], where: str) -> None:
    """Those that pass through to a runtime, which has to be imported to ask it."""
    for name in names:
        variant = config.variants[name]
        for option, values in variant.settings.options.items():
            with at(where, f"variants.{name}.settings.options.{option}"):
                for value in values:
                    runtime_named(variant.runtime).check_option(option, value)


def check_devices(
    config: Config, uses: Iterable[tuple[str, str]], is_deployed: bool, where: str
) -> None:
    """`uses` are variants with a device each. If `is_deployed`, CUDA jobs have other libraries."""
    torch = next(runtime for runtime in runtimes().values() if runtime.is_baseline)
    asked = {
        "calibration.device": config.calibration.device,
        "parity.reference_device": config.parity.reference_device,
    }
    for key, device in asked.items():
        with at(where, key):
            if device != "auto":
                _require(torch, device, 1, is_deployed)
    for name, device in sorted(uses):
        variant = config.variants[name]
        runtime = runtime_named(variant.runtime)
        with at(where, f"variants.{name}"):
            if refusal := variant.refusal(device):  # a target may name any device
                raise AssayError(refusal)
            _require(runtime, device, runtime.gpus(variant), is_deployed)


def refuse_undeployed(config: Config, variants: list[str], recipes: list[str], where: str) -> None:
    """For what other tools have yet to make, in a run that deploys no environments."""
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


def _places(path: Path) -> Iterator[Path]:
    """Where `path` lies, and where each link on the way from it does."""
    for _ in range(_MOST_LINKS):
        yield (path := Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name))))
        if not os.path.islink(path):  # noqa: PTH114  (pathlib fails on long text)
            return
        path = path.parent / path.readlink()


def _check_folders(model: ModelEntry) -> None:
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


def _at_hand(config: Config) -> dict[str, Path]:
    """The folders of the models that are local, or were downloaded for this config."""
    folders = {}
    for name, model in config.models.items():
        downloaded = Path(layout.SOURCE.format(model=name))
        with suppress(AssayError):
            if folder := local_base(model):
                folders[name] = folder
            elif SourceManifest.read(downloaded).settings == model.recorded:
                read_outline(downloaded)
                folders[name] = downloaded
    return folders


def _check_models(config: Config, folders: Mapping[str, Path], where: str) -> None:
    """`folders` hold the configs of the models that are known so far."""
    for name, folder in folders.items():
        with at(where, f"models.{name}"):
            check_config(folder)
            read_packing(folder)
            model = foreseen(folder)
        if reference := config.models[name].reference:
            with at(where, f"models.{name}.reference"):
                _check_reference(name, reference, folders)
        # A search leaves out the candidates that do not suit the model.
        for key, variant in {} if config.is_searched else config.variants_of(name).items():
            with at(where, f"variants.{key}"):
                check_variant(variant, name, folder)
        if model:
            _check_lengths(config, name, model.context, where)


def check_variant(variant: Variant, name: str, folder: Path) -> None:
    """Against the model of that name, whose config is in `folder`."""
    if packing := read_packing(folder):
        _check_packed(variant, name, packing)
    _check_abilities(variant, name, abilities_of(folder))
    if model := foreseen(folder):
        _check_architecture(variant, name, model)
    else:  # its jobs check what depends on the sizes that are not known yet
        _check_guessed_widths(variant, name, guessed_widths(folder))


def _check_reference(name: str, reference: str, folders: Mapping[str, Path]) -> None:
    if not read_packing(folders[name]):
        raise AssayError("a float model is measured against itself. Leave reference out.")
    if reference not in folders:
        return
    if read_packing(folders[reference]):
        raise AssayError(f"{reference} is quantized too. Name the float model.")
    own, other = read_architecture(folders[name]), foreseen(folders[reference])
    if other is None or (own.layers, own.embedding) != (other.layers, other.embedding):
        raise AssayError(
            f"{reference} has other sizes than {name}. Name the model that it was made from."
        )


def _check_packed(variant: Variant, name: str, packing: Packing) -> None:
    if variant.route == "optimum":
        raise AssayError(f"optimum cannot export {name}, which is quantized. Leave exporter out.")
    if variant.quantizer is None:
        return
    kept = f"{name} is quantized already, and its {packing.bits}-bit integers are kept"
    if keys := " and ".join(variant.quantizer_keys):
        raise AssayError(f"{kept}. Leave {keys} out, {_OR_EXCLUDE}.")
    if variant.quantizer.bits != packing.bits:
        raise AssayError(f"{kept}. Use precision int{packing.bits}, {_OR_EXCLUDE}.")


def _check_abilities(variant: Variant, name: str, can: Abilities) -> None:
    lacked = list(variant.quantizer.lacks(can)) if variant.quantizer else []
    for asked in [*lacked, *runtime_named(variant.runtime).lacks(variant, can)]:
        raise _unsuited(asked, f"needs a family that is built directly, and {name} is traced")


def _check_architecture(variant: Variant, name: str, model: Architecture) -> None:
    if model.converted_from and (tool := _outside_tool(variant)):
        raise _unsuited(tool, f"would have to run {name}'s own code")
    runtime_named(variant.runtime).check_model(variant, name, model)
    if _needs_even_widths(variant):
        with of_key("precision"):
            check_widths(model)
    if variant.quantizer:
        variant.quantizer.check_model(name, model)


def _check_guessed_widths(variant: Variant, name: str, widths: list[int]) -> None:
    for width in filter(is_odd, widths) if _needs_even_widths(variant) else ():
        with of_key("precision"):
            raise odd_width(f"{name} has a width of {width}, which is")


def _needs_even_widths(variant: Variant) -> bool:
    method, runtime = variant.quantizer, runtime_named(variant.runtime)
    return method is not None and not (method.takes_any_width and runtime.takes_short_groups)


def _check_lengths(config: Config, name: str, context: int, where: str) -> None:
    calibrates = any(variant.is_calibrated for variant in config.variants_of(name).values())
    for key in ["parity", "calibration"] if calibrates else ["parity"]:
        if (length := config.texts[key].length) > context:
            raise AssayError(
                f"{where}: {key}.length: {length} tokens exceed the context of {name}. "
                f"Use {context} or less."
            )


def _unsuited(asked: str, why: str) -> KeyProblem:
    """`asked` is a key, or `key: value`."""
    key, _, value = asked.partition(": ")
    return KeyProblem(key, f"{value or 'this'} {why}. Leave it out, {_OR_EXCLUDE}.")


def _outside_tool(variant: Variant) -> str | None:
    if variant.route == "optimum":
        return "exporter: optimum"
    return f"method: {variant.method}" if variant.recipe and variant.recipe.outside else None


def _require(runtime: Runtime, device: str, gpus: int, is_deployed: bool) -> None:
    gpus_of(device, gpus)
    if device != "cpu" and not (is_deployed and kind_of(device) == "cuda"):
        others = range(1, len(visible()) if device == "cuda" else 0)  # a job takes any free one
        for one in (device, *(f"cuda:{index}" for index in others)):
            runtime.require_device(one)
