"""Checks of the config against the user's files and models, before any job starts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from assay import layout
from assay.artifact import read_manifest
from assay.config import Config
from assay.config.text import read_text, user_path
from assay.errors import AssayError
from assay.model.architecture import Architecture, read_architecture
from assay.model.files import require_tokenizer, weight_files
from assay.model.groups import choose_group_size
from assay.workflow.specs import SAMPLER

_ONNX_HEAD_MULTIPLE = 16  # of the head sizes that GroupQueryAttention rotates


def check_local(config: Config, where: str) -> None:
    """Everything that needs no network. `where` names the config in a message."""
    _check_texts(config, where)
    for name, model in config.models.items():
        if not config.variants_of(name):
            raise AssayError(
                f"{where}: models.{name}: no variant applies to it. Add it to one, or remove it."
            )
        if model.is_local:
            with _at(where, f"models.{name}"):
                if not model.folder.is_dir():
                    raise AssayError(
                        f"{model.source} is neither a folder nor a hub id such as owner/name. "
                        f"Check the path, which starts from {Path.cwd()}."
                    )
                if model.revision:
                    raise AssayError("a folder has no revisions. Leave revision out.")
                architecture = read_architecture(model.folder)
                weight_files(model.folder)
                require_tokenizer(model.folder)
            _check_model(config, name, architecture, where)
        elif downloaded := _downloaded(config, name):
            _check_model(config, name, downloaded, where)


def check_hub(config: Config, names: Iterable[str], where: str) -> None:
    """The models that are about to be downloaded, from their `config.json` alone."""
    for name in names:
        if not config.models[name].is_local:
            from assay.model.hub import DownloadError, fetch_config  # too slow for a dry run

            # A hub that is down is left to the download job, so that other models still run.
            with suppress(DownloadError):
                with _at(where, f"models.{name}"):
                    architecture = read_architecture(fetch_config(config.models[name]))
                _check_model(config, name, architecture, where)


def _check_texts(config: Config, where: str) -> None:
    named = {"calibration": config.calibration.text, "parity": config.parity.text}
    paths = {section: user_path(text) for section, text in named.items() if text is not None}
    texts = {}
    for section, path in paths.items():
        with _at(where, f"{section}.text"):
            if path.suffix.lower() in (".jsonl", ".json", ".csv", ".parquet"):
                raise AssayError(f"{path} is not plain text. Save its text as a .txt file.")
            texts[section] = read_text(path)
            if not texts[section].strip():
                raise AssayError(f"{path} is empty. Add text, or leave text out.")
    if len(texts) == 2 and texts["calibration"] == texts["parity"]:
        raise AssayError(
            f"{where}: parity.text: it is the calibration text, which would flatter GPTQ. "
            "Use different texts."
        )


def _check_model(config: Config, name: str, architecture: Architecture, where: str) -> None:
    no_onnx = None
    if architecture.head_dim % _ONNX_HEAD_MULTIPLE:
        no_onnx = (
            f"{name} has a head size of {architecture.head_dim}, and ONNX Runtime's attention "
            f"needs a multiple of {_ONNX_HEAD_MULTIPLE}"
        )
    for key, variant in config.variants_of(name).items():
        if no_onnx and variant.runtime == "onnxruntime":
            raise AssayError(f"{where}: variants.{key}.runtime: {no_onnx}. Use openvino.")
    recipes = {key: v.recipe for key, v in config.variants_of(name).items() if v.recipe}
    for key, recipe in recipes.items():
        with _at(where, f"variants.{key}.group_size"):
            choose_group_size(architecture, recipe.bits, recipe.group_size)
    calibrates = any(recipe.method == "gptq" for recipe in recipes.values())
    for key, section in (("parity", config.parity), ("calibration", config.calibration)):
        if key == "calibration" and not calibrates:
            continue
        if section.length > architecture.context:
            raise AssayError(
                f"{where}: {key}.length: {section.length} tokens exceed the context of {name}. "
                f"Use {architecture.context} or less."
            )
        if section.text is None:
            if no_onnx:
                raise AssayError(
                    f"{where}: {key}.text: the built-in text needs an ONNX build, but {no_onnx}. "
                    "Name a text file."
                )
            try:
                choose_group_size(architecture, SAMPLER.bits, None)
            except AssayError:
                raise AssayError(
                    f"{where}: {key}.text: the built-in text needs an int8 build, and no group "
                    f"size fits the layers of {name}. Name a text file."
                ) from None


def _downloaded(config: Config, name: str) -> Architecture | None:
    folder = Path(layout.SOURCE.format(model=name))
    with suppress(AssayError):
        if read_manifest(folder)["settings"] == config.models[name].model_dump():
            return read_architecture(folder)
    return None


@contextmanager
def _at(where: str, key: str) -> Iterator[None]:
    try:
        yield
    except AssayError as error:
        raise type(error)(f"{where}: {key}: {error}") from None
