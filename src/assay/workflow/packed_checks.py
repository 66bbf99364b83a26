"""Checks of what the config asks of a GPTQ or AWQ checkpoint."""

from collections.abc import Mapping
from pathlib import Path

from assay.config import Config, Variant
from assay.errors import AssayError
from assay.model.configuration import read_architecture
from assay.model.packing import Packing, read_packing
from assay.model.traced import foreseen
from assay.workflow.located import at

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
