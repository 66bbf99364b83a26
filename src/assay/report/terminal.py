"""The answer in a few lines, for the terminal."""

import unicodedata

from assay.config import Config
from assay.report.problems import Problem, problems, tally, unanswered
from assay.report.ranking import contests
from assay.report.rows import Failures, report_rows
from assay.report.wording import Answer, Pick, answer, count, divergence, number, percent


def short_version(config: Config, failures: Failures) -> str:
    rows = report_rows(config, failures)
    faults = problems(rows)
    lines = [
        line
        for contest in contests(config, rows, failures)
        for line in _lines(answer(contest), faults)
    ]
    lines.append(f"{tally(rows)}.")
    if silent := unanswered(config, failures, rows):
        lines.append(f"{count(len(silent), 'variant')} failed to answer the prompts.")
    return "\n".join(map(_printable, lines))


def _lines(found: Answer, faults: list[Problem]) -> list[str]:
    contest = found.contest
    place = contest.model, contest.device
    lines = [" on ".join(place) + (f" at {found.conditions}:" if found.conditions else ":")]
    if contest.is_split:
        lines.append(f"  Timed on different hardware. This ranks only: {contest.hardware}")
    for pick in found.picks:
        lines.append(f"  {pick.title}: {pick.name} ({_figures(pick)})")
        lines += [f"    {tie}" for tie in pick.ties]
    if not found.picks:
        lines += [f"  {note}" for note in found.notes]
        lines += [f"  {f.name}: {f.reason}" for f in faults if (f.model, f.device) == place][:1]
    return lines


def _figures(pick: Pick) -> str:
    row = pick.row
    rate, agreement = row.get("decode_tokens_per_s"), row.get("top1_agreement")
    parts = (
        None if rate is None else f"{number(rate)} tokens/s",
        f"{number(row['size_mb'])} MB",
        f"KL {divergence(row['kl_mean'])}",
        None if agreement is None else f"top-1 {percent(agreement)}",
    )
    return ", ".join(filter(None, parts))


def _printable(line: str) -> str:
    """Without what would move the cursor, recolour the terminal or reorder the text."""
    spaced = (" " if character.isspace() else character for character in line)
    return "".join(c for c in spaced if not unicodedata.category(c).startswith("C"))
