"""The tables, the page and the terminal's summary. Here is how they all word a figure."""

from collections.abc import Iterable

from assay.config.settings import DEFAULT

GridPoint = tuple[int, int]  # batch, sequence

KL_FLOOR = 1e-8  # below it, a KL is the rounding of fp32


def number(value: float) -> str:
    """Three digits, or all of those before the point."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value else "0"


def divergence(value: float) -> str:
    if value < KL_FLOOR:
        return f"< {limit(KL_FLOOR)}"
    return number(value) if value >= 1e-3 else f"{value:.1e}".replace("e-0", "e-")


def figure(column: str, value: float) -> str:
    """As suits its column."""
    if column.startswith("kl_") or column == "path_kl":
        return divergence(value)
    return f"{value:.0f}" if column.endswith("_changed") else number(value)


def limit(value: float) -> str:
    return f"{value:g}".replace("e-0", "e-")


def percent(fraction: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    return f"{min(max(fraction, 0.001), 0.999):.1%}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def at(point: GridPoint) -> str:
    return f"batch {point[0]}, sequence {point[1]}"


def series(items: Iterable[str], most: int = 3, comma: str = ", ") -> str:
    """`a, b and c`, or `a, b, c and 7 more`."""
    shown = list(items)
    if len(shown) > most + 1:
        shown[most:] = [f"{len(shown) - most:,} more"]
    return " and ".join(filter(None, (comma.join(shown[:-1]), *shown[-1:])))


def name_of(variant: str, settings: str) -> str:
    return variant if settings == DEFAULT else f"{variant} ({settings})"
