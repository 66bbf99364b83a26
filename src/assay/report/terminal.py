"""The answer in a table and a few lines, for the terminal."""

import unicodedata

from assay.config import Config
from assay.report import count, figure
from assay.report.decision import Decision
from assay.report.ranking import contests, speculation_notes
from assay.report.rows import report_rows, tally, unanswered
from assay.report.standings import Standing
from assay.report.stored import Failures

_MOST_ROWS = 12
_USUAL_COLUMNS = ("decode_tokens_per_s", "first_token_ms", "folder_mb", "kl_mean")


def short_version(config: Config, decision: Decision, failures: Failures) -> str:
    lines = [f"Goal: {decision.aim}.", *table(config, decision.standings)]
    lines.append(f"{decision.headline} {decision.margin_of_victory}")
    if shown := decision.winner or decision.nearest:
        lines += [f"  {margin}" for margin in shown.margins]
    lines += [f"  {note}" for note in decision.notes]
    lines += [f"  For {model} alone: {own.headline}" for model, own in decision.models.items()]
    rows = report_rows(config, failures)
    notes = (note for one in contests(config, rows, failures) for note in speculation_notes(one))
    lines += [*dict.fromkeys(notes), f"{tally(rows)}."]
    if silent := unanswered(config, failures, rows):
        lines.append(f"{count(len(silent), 'variant')} failed to answer the prompts.")
    return "\n".join(map(printable, lines))


def table(config: Config, shown: list[Standing]) -> list[str]:
    asked = [config.column(typed)[0] for typed in (config.aim.best, *config.aim.require)]
    scores = [f"{task}_score" for task in config.tasks]
    names = list(dict.fromkeys([*asked, *scores, *([] if config.goal else _USUAL_COLUMNS)]))
    cells = [["variant", *names, ""]]
    for one in shown[:_MOST_ROWS]:
        values = ((name, one.value(name)) for name in names)
        figures = ("" if value is None else figure(name, value) for name, value in values)
        cells.append([one.name, *figures, _remark(one)])
    first, *widths, _ = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [
        "  ".join(["", name.ljust(first), *map(str.rjust, figures, widths), remark]).rstrip()
        for name, *figures, remark in cells
    ]
    more = len(shown) - _MOST_ROWS
    return lines + ([f"  and {more:,} more"] if more > 0 else [])


def _remark(one: Standing) -> str:
    if one.row.status != "ok":
        return one.row.status
    missed = [margin.name for margin in one.lacks if margin.value is not None]
    remarks = [f"misses {', '.join(missed)}"] if missed else []
    remarks += [f"{one.row.timing} timing"] if one.row.timing not in (None, "steady") else []
    return "; ".join(["not ranked"] if one.row.speculates else remarks)


def printable(line: str) -> str:
    """Without what would move the cursor, recolour the terminal or reorder the text."""
    spaced = (" " if character.isspace() else character for character in line.rstrip())
    return "".join(c for c in spaced if not unicodedata.category(c).startswith("C"))
