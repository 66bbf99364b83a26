"""The user's settings: typed, frozen, and checked once at the edge."""

from assay.config.methods import BITS, GROUP_SIZES, Recipe, Transform
from assay.config.schema import Config
from assay.config.sections import Benchmark, Calibration, Model, Parity, Point
from assay.config.settings import Settings
from assay.config.variant import Limits, Variant

__all__ = [
    "BITS",
    "GROUP_SIZES",
    "Benchmark",
    "Calibration",
    "Config",
    "Limits",
    "Model",
    "Parity",
    "Point",
    "Recipe",
    "Settings",
    "Transform",
    "Variant",
]
