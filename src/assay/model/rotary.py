"""Rotary frequencies, from either spelling of a model's config."""

import math
import struct
from collections.abc import Mapping
from typing import Any

from assay.errors import AssayError


def inverse_frequencies(config: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    """Radians per position, for each pair of a head's dimensions."""
    rope = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    if rope["partial_rotary_factor"] not in (1, None):
        raise AssayError("partial_rotary_factor is not implemented. Use a model without it.")
    # Rounded at each step as transformers rounds, since an angle's error grows with the position.
    exponents = [_fp32(index / head_dim) for index in range(0, head_dim, 2)]
    plain = [_fp32(1 / _fp32(float(rope["rope_theta"]) ** exponent)) for exponent in exponents]
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return tuple(plain)
    if kind == "linear":
        return tuple(frequency / rope["factor"] for frequency in plain)
    if kind == "llama3":
        return tuple(_llama3(frequency, rope) for frequency in plain)
    raise AssayError(
        f"rotary scaling of type {kind!r} is not implemented. Use a model with no scaling, "
        "or with 'linear' or 'llama3'."
    )


def _llama3(frequency: float, rope: Mapping[str, Any]) -> float:
    """Slow down the dimensions that turn few times within the original context."""
    turns = rope["original_max_position_embeddings"] * frequency / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = float(turns > high) if high == low else min(max((turns - low) / (high - low), 0), 1)
    return frequency * (kept + (1 - kept) / rope["factor"])


def _fp32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]
