"""What a record says of the machine that it was measured on."""

from pathlib import Path
from typing import Any

from assay import artifact
from assay.gpus import Gpu, gpus_of
from assay.measure.machine import graphics_cards, hardware
from assay.runtimes import runtime_of

DEVICE_NAME = "device_name"  # among a session's settings, if its runtime knows


def ranks_of(variant: Path) -> int:
    return artifact.read_manifest(variant)["settings"].get("tensor_parallel", 1)


def gpus_for(variant: Path, device: str) -> list[Gpu]:
    return gpus_of(device, ranks_of(variant))


def conditions(
    variant: Path, device: str, threads: int, settings: dict[str, str]
) -> dict[str, Any]:
    settings = dict(settings)
    names = [f"{g.name}, {g.total_bytes / 1e9:.0f} GB" for g in gpus_for(variant, device)]
    names += [settings.pop(DEVICE_NAME)] if DEVICE_NAME in settings else []
    if device != "cpu" and not names:
        names = graphics_cards()
    return {
        "runtime_settings": settings,
        "threads": threads,
        "hardware": hardware(names),
        "versions": artifact.versions(runtime_of(variant).libraries),
    }
