"""That this machine has the devices that a local run is about to use."""

from collections.abc import Iterable
from importlib import import_module

from assay.config import Config
from assay.config.devices import kind_of
from assay.errors import AssayError
from assay.gpus import gpus_of, visible
from assay.runtimes import RUNTIMES
from assay.workflow.located import at


def check_devices(
    config: Config, uses: Iterable[tuple[str, str]], is_deployed: bool, where: str
) -> None:
    """`uses` are variants with a device each. If `is_deployed`, CUDA jobs have other libraries."""
    asked = {
        "calibration.device": config.calibration.device,
        "parity.reference_device": config.parity.reference_device,
    }
    for key, device in asked.items():
        with at(where, key):
            if device != "auto":
                _require("pytorch", device, 1, is_deployed)
    for name, device in sorted(uses):
        variant = config.variants[name]
        with at(where, f"variants.{name}"):
            if refusal := variant.refusal(device):  # a target may name any device
                raise AssayError(refusal)
            _require(variant.runtime, device, variant.ranks, is_deployed)


def _require(runtime: str, device: str, ranks: int, is_deployed: bool) -> None:
    gpus_of(device, ranks)
    if device != "cpu" and not (is_deployed and kind_of(device) == "cuda"):
        others = range(1, len(visible()) if device == "cuda" else 0)  # a job takes any free one
        for one in (device, *(f"cuda:{index}" for index in others)):
            import_module(RUNTIMES[runtime].session_module).require_device(one)
