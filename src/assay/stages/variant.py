"""What every variant's folder holds beside its graph and weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from assay import artifact
from assay.artifact import GENAI_CONFIG
from assay.config import Variant
from assay.config.text import name_of
from assay.model import read_outline
from assay.runtimes.card import Snippets, card_text, tokenizer_note
from assay.runtimes.onnx.build.genai import set_token_ids
from assay.runtimes.tokenizer_check import Check
from assay.sources.files import copy_companions
from assay.sources.token_ids import TokenIds

_STAND_IN = """\
The model has no end token, and {loader} needs one. It is given token {spare}, which text is least
likely to hold."""


@dataclass
class Draft:
    """A variant's folder while it is being written."""

    folder: Path
    manifest: artifact.Record
    model_files: list[str]  # the graph and the weights, which make up its size
    snippets: Snippets
    snippet: str  # the one that its card shows
    flags: str = ""  # that `assay generate` needs for it


@contextmanager
def draft_variant(
    variant: Variant,
    source: Path,
    weights: Path,
    tokenizer: Path | None,
    libraries: Iterable[str],
    notes: str,
    output: Path,
) -> Iterator[Draft]:
    """`weights` is the source itself for a float variant.

    `tokenizer` is the one that was fitted to the variant's GenAI library. A build that is thrown
    away has none, and gets no card.
    """
    artifact.verify(weights)
    recipe = artifact.read_manifest(weights)["settings"] if variant.recipe else {}
    settings = variant.resolved | recipe | ({"path": name_of(variant.path)} if variant.path else {})
    origin, outline = artifact.origin(source), read_outline(source)
    snippets = _snippets(tokenizer) if tokenizer else Snippets(False, False, None)
    with artifact.create(output, "variant", libraries, **origin, settings=settings) as made:
        draft = Draft(*made, model_files=[], snippets=snippets, snippet=snippets.assay())
        if variant.runtime != "pytorch":
            is_ours = variant.route == "assay"
            draft.manifest["exporter"] = outline.exporter if is_ours else variant.route
        copy_companions(source, draft.folder)
        yield draft
        if tokenizer:
            paragraphs = [notes, *_add_tokenizer(variant, tokenizer, draft)]
            command = snippets.command(draft.flags)
            card = card_text(draft.folder, draft.manifest, command, draft.snippet, paragraphs)
            (draft.folder / artifact.CARD).write_text(card, encoding="utf-8")
        size = sum((draft.folder / name).stat().st_size for name in draft.model_files)
        draft.manifest["size_bytes"] = size
        draft.manifest["parameters"] = outline.parameters


def _snippets(tokenizer: Path) -> Snippets:
    fitted = artifact.read_manifest(tokenizer)
    ids, is_checked = TokenIds(**fitted["token_ids"]), fitted["check"]["status"] == "checked"
    return Snippets(fitted["is_chat"], is_checked, None if ids.ends else ids.spare)


def _add_tokenizer(variant: Variant, tokenizer: Path, draft: Draft) -> list[str]:
    """Return what the card says of it."""
    fitted, folder = artifact.read_manifest(tokenizer), draft.folder
    ids, check = TokenIds(**fitted["token_ids"]), Check(**fitted["check"])
    ids.write(folder)
    is_for_onnx_genai = (folder / GENAI_CONFIG).exists()
    if not is_for_onnx_genai and (variant.runtime != "openvino" or variant.writes_onnx):
        return []  # no GenAI library loads this folder
    artifact.copy_files(tokenizer, folder)
    draft.manifest["tokenizer"] = asdict(check)
    if is_for_onnx_genai:
        set_token_ids(folder, ids)
    stand_in = [] if ids.ends else [_STAND_IN.format(loader=check.loader, spare=ids.spare)]
    return [tokenizer_note(check, folder), *stand_in]
