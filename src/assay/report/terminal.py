"""The answer in a few lines, for the terminal."""

import unicodedata

from assay.config import Config
from assay.report import count, divergence, number, percent
from assay.report.ranking import Advice, Pick, advise, contests, speculation_notes
from assay.report.rows import Failures, RowProblem, problems, report_rows, tally, unanswered


def short_version(config: Config, failures: Failures) -> str:
    rows = report_rows(config, failures)
    faults = problems(rows)
    lines = [
        line
        for contest in contests(config, rows, failures)
        for line in _lines(advise(contest), faults)
    ]
    lines.append(f"{tally(rows)}.")
    if silent := unanswered(config, failures, rows):
        lines.append(f"{count(len(silent), 'variant')} failed to answer the prompts.")
    return "\n".join(map(_printable, lines))


def _lines(found: Advice, faults: list[RowProblem]) -> list[str]:
    contest = found.contest
    place = contest.model, contest.device
    lines = [" on ".join(place) + (f" at {found.conditions}:" if found.conditions else ":")]
    if contest.is_split:
        lines.append(f"  Timed on different hardware. This ranks only: {contest.hardware}")
    for pick in found.picks:
        lines.append(f"  {pick.title}: {pick.winner.name} ({_figures(pick)})")
        lines += [f"    {tie}" for tie in pick.ties]
    if found.picks:
        lines += [f"  {note}" for note in speculation_notes(contest)]
    else:
        lines += [f"  {note}" for note in found.notes]
        lines += [f"  {f.name}: {f.reason}" for f in faults if (f.model, f.device) == place][:1]
    return lines


def _figures(pick: Pick) -> str:
    quality, size = pick.winner.quality, pick.winner.size.value
    rate = f"{number(pick.speed.decode_tokens_per_s)} tokens/s, " if pick.speed else ""
    loss = f"KL {divergence(quality.kl_mean)}, top-1 {percent(quality.top1_agreement)}"
    return f"{rate}{number(size)} MB, {loss}"


def _printable(line: str) -> str:
    """Without what would move the cursor, recolour the terminal or reorder the text."""
    spaced = (" " if character.isspace() else character for character in line)
    return "".join(c for c in spaced if not unicodedata.category(c).startswith("C"))
