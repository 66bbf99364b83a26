"""A variant with its tokenizer: text in, text out. docs/generating.md names what is public."""

import os
from pathlib import Path

from assay.errors import AssayError
from assay.records import MANIFEST, Manifest, VariantManifest

_SHOWN = 8


def variant_manifest(folder: Path) -> VariantManifest:
    has_manifest = os.path.isfile(folder / MANIFEST)  # noqa: PTH113  (pathlib fails on long text)
    if has_manifest and Manifest.read(folder).kind == "variant":
        return VariantManifest.read(folder)
    built = sorted(Path().glob(f"results/*/variants/[!.]*/{MANIFEST}"))
    near = [path.parent for path in built if path.parent.name == folder.name]
    names = ", ".join(map(str, (near or [path.parent for path in built])[:_SHOWN]))
    remedy = (
        f"Try {names}."
        if names
        else "Build one with assay run; they are in results/MODEL/variants."
    )
    raise AssayError(f"{str(folder)[:200]} is not a variant's folder. {remedy}")
