"""Put a variant's measured quality in its model card."""

import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from pathlib import Path

from assay.artifact import CARD, origin
from assay.config import Limits
from assay.records import ParityFigures, ParityRecord, VariantManifest, write_text
from assay.report.rows import breaches
from assay.runtimes.card import QUALITY, code_span, title

_SECTION = """\
{heading}

Against {reference}, on {tokens} tokens of the text {text}. A KL depends on its text.{apart}
The graph and the weights take {size:.1f} MB.

| Device | Settings | Mean KL (nats) | p99 KL | Top-1 agreement | Perplexity ratio | Limits |
|---|---|--:|--:|--:|--:|---|
{rows}
"""
_ITSELF = "transformers in fp32"
_APART = " The figures include how far this model itself is from that one."
_OUR_SECTION = re.compile(
    rf"\n{QUALITY}\n\n(Not measured yet.*\n?|Against transformers.*\nThe graph.*\n\n(\|.*\n?)+)"
)
_ROW = (
    "| {device} | {settings} | {kl_mean:.3g} | {kl_p99:.3g} | {top1_agreement:.1%} "
    "| {perplexity_ratio:.4g} | {verdict} |"
)


def write_card(
    variant: Path,
    parities: Sequence[Path],
    limits: Mapping[str, Limits],
    output: Path,
    reference: Path | None = None,
) -> None:
    """The folder's card is rewritten, and `output` is a copy. `limits` are by the settings' id.

    `reference` is the source of the model that it was measured against, if that is another.
    """
    records = {path: ParityRecord.read(path) for path in parities}
    text, manifest = records[parities[0]].text, VariantManifest.read(variant)
    rows = [_row(path, record.figures, limits[path.stem]) for path, record in records.items()]
    section = _SECTION.format(
        heading=QUALITY,
        reference=_ITSELF if reference is None else f"{_ITSELF} running {_named(reference)}",
        apart="" if reference is None else _APART,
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
    """What comes before our section of figures, that section, and what the user has put after."""
    text = card.read_text("utf-8", "replace")
    start, end = found.span() if (found := _OUR_SECTION.search(text)) else (len(text), len(text))
    return text[:start], text[start:end], text[end:]


def merged_card(theirs: str, was: str, now: str) -> str | None:
    """The user's edit of the card `was`, with our changes. None if both changed the same lines."""
    old, new = was.splitlines(keepends=True), now.splitlines(keepends=True)
    for tag, i, j, k, m in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag == "equal":
            continue
        # The line before tells where a new or a blank one goes.
        anchor = "" if "".join(old[i:j]).strip() else "".join(old[i - 1 : i])
        replaced = anchor + "".join(old[i:j])
        if theirs.count(replaced) != 1:
            return None
        theirs = theirs.replace(replaced, anchor + "".join(new[k:m]))
    return theirs


def _named(source: Path) -> str:
    named = origin(source)
    at = f" at revision {code_span(revision)}" if (revision := named["revision"]) else ""
    return f"{code_span(named['source'])}{at}"


def _row(path: Path, figures: ParityFigures, limits: Limits) -> str:
    over = "; ".join(breaches(figures, limits))
    verdict = f"**Not met:** {over}" if over else "Met"
    return _ROW.format(
        device=path.parent.name, settings=path.stem, verdict=verdict, **dict(figures)
    )
