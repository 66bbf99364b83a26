"""Put a variant's measured quality in its model card."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from assay.artifact import CARD, origin
from assay.config import Limits
from assay.records import ParityFigures, ParityRecord, VariantManifest, write_text
from assay.report.rows import breaches
from assay.runtimes.card import QUALITY, code_span, title

_SECTION = """\
{heading}

Against transformers in fp32, on {tokens} tokens of the text {text}. A KL depends on its text.
The graph and the weights take {size:.1f} MB.

| Device | Settings | Mean KL (nats) | p99 KL | Top-1 agreement | Perplexity ratio | Limits |
|---|---|--:|--:|--:|--:|---|
{rows}
"""
_ROW = (
    "| {device} | {settings} | {kl_mean:.3g} | {kl_p99:.3g} | {top1_agreement:.1%} "
    "| {perplexity_ratio:.4g} | {verdict} |"
)


def write_card(
    variant: Path, parities: Sequence[Path], limits: Mapping[str, Limits], output: Path
) -> None:
    """The folder's card is rewritten, and `output` is a copy. `limits` are by the settings' id."""
    records = {path: ParityRecord.read(path) for path in parities}
    text, manifest = records[parities[0]].text, VariantManifest.read(variant)
    rows = [_row(path, record.figures, limits[path.stem]) for path, record in records.items()]
    section = _SECTION.format(
        heading=QUALITY,
        tokens=text.tokens,
        text=code_span(text.text),
        size=manifest.size_bytes / 1e6,
        rows="\n".join(rows),
    )
    card = variant / CARD
    if not card.is_file():  # whoever deleted it wants none there
        heading = title(manifest.model_copy(update=origin(variant)))
        write_text(output, f"{heading}\n\n{section}")
        return
    before, _, after = split_card(card)
    for path in (card, output):
        write_text(path, f"{before}\n{section}{after}")


def split_card(card: Path) -> tuple[str, str, str]:
    """What comes before the section of figures, that section, and any that the user has added."""
    before, heading, rest = card.read_text("utf-8", "replace").partition(f"\n{QUALITY}\n")
    end = later.start() if (later := re.search(r"\n#{1,2} ", rest)) else len(rest)
    return before, heading + rest[:end], rest[end:]


def _row(path: Path, figures: ParityFigures, limits: Limits) -> str:
    over = "; ".join(breaches(figures, limits))
    verdict = f"**Not met:** {over}" if over else "Met"
    return _ROW.format(
        device=path.parent.name, settings=path.stem, verdict=verdict, **dict(figures)
    )
