"""What every variant's folder holds beside its graph and weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from assay import artifact
from assay.config import Variant
from assay.model.files import SOURCE_CARD, copy_companions
from assay.model.traced import read_outline

_CARD = """\
# {source} for {runtime}, {precision}

Built by llm-assay. `manifest.json` has the source's revision, the settings and each file's hash.
The source's licence applies: see `{card}` and any licence file here.

{notes}
"""


@dataclass
class Draft:
    """A variant's folder while it is being written."""

    folder: Path
    manifest: artifact.Record
    model_files: list[str]  # the graph and the weights, which make up its size


@contextmanager
def draft_variant(
    variant: Variant,
    source: Path,
    weights: Path,
    libraries: Iterable[str],
    notes: str,
    output: Path,
) -> Iterator[Draft]:
    """`weights` is the source itself for a float variant."""
    if variant.recipe:
        artifact.verify(weights)
    recipe = artifact.read_manifest(weights)["settings"] if variant.recipe else {}
    settings = variant.resolved | recipe
    origin, outline = artifact.origin(source), read_outline(source)
    with artifact.create(output, "variant", libraries, **origin, settings=settings) as made:
        draft = Draft(*made, model_files=[])
        if variant.runtime != "pytorch":
            is_ours = variant.route == "assay"
            draft.manifest["exporter"] = outline.exporter if is_ours else variant.route
        copy_companions(source, draft.folder)
        card = _CARD.format(
            source=_code(origin["source"]), card=SOURCE_CARD, notes=notes, **settings
        )
        (draft.folder / "README.md").write_text(card, encoding="utf-8")
        yield draft
        size = sum((draft.folder / name).stat().st_size for name in draft.model_files)
        draft.manifest["size_bytes"] = size
        draft.manifest["parameters"] = outline.parameters


def _code(text: str) -> str:
    """`text` as a Markdown code span, whatever it holds."""
    fence = "`" * (text.count("`") + 1)
    return f"{fence} {' '.join(text.split())} {fence}"
