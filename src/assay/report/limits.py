"""Judging parity figures."""

from collections.abc import Mapping

from assay.config import Limits


def breaches(figures: Mapping[str, float], limits: Limits) -> list[str]:
    found = []
    for name, limit in limits.model_dump(exclude_none=True).items():
        is_floor = name == "top1_agreement"
        if not (figures[name] >= limit if is_floor else figures[name] <= limit):
            side = "under" if is_floor else "over"
            found.append(f"{name} {figures[name]:.4g} is {side} its limit of {limit:g}")
    return found
