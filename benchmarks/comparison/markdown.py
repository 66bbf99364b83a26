"""Tables in Markdown."""

from collections.abc import Iterable, Mapping, Sequence

Cell = tuple[str, str]  # a figure's name, and its value


def by_model(cells: Mapping[str, Iterable[Cell]]) -> str:
    """A column for each model."""
    rows = zip(*cells.values(), strict=True)
    return table(["Figure", *cells], [[row[0][0], *(value for _, value in row)] for row in rows])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = "|---|" + "--:|" * (len(header) - 1)
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], rule, *lines[1:]])
