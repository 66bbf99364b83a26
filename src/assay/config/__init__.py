"""The user's settings: typed, frozen, and checked once at the edge."""

from assay.config.schema import (
    GROUP_SIZES,
    Benchmark,
    Calibration,
    Config,
    Limits,
    Model,
    Parity,
    Point,
    Recipe,
    Variant,
)

__all__ = [
    "GROUP_SIZES",
    "Benchmark",
    "Calibration",
    "Config",
    "Limits",
    "Model",
    "Parity",
    "Point",
    "Recipe",
    "Variant",
]
