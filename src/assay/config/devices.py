"""The devices by name: a kind that some runtime has, and for all but the CPU an optional index."""

import re
from typing import Annotated

from pydantic import AfterValidator

from assay.config.base import AnyCase, suggest
from assay.config.registry import runtimes

PATTERN = r"cpu|(?!cpu:)[a-z][a-z0-9]*(?::(?:0|[1-9][0-9]?))?"


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def index_of(device: str) -> int:
    """Among those that the process sees."""
    return int(device.partition(":")[2] or 0)


def checked(device: str) -> str:
    kinds = {kind: None for runtime in runtimes().values() for kind in runtime.devices}
    is_known = kind_of(device) in kinds
    if not (is_known and re.fullmatch(PATTERN, device)):
        remedy = "Write it as cpu, cuda or cuda:1." if is_known else suggest(device, kinds)
        raise ValueError(f"{device!r:.80} is not supported. {remedy}")
    return device


def _for_torch(device: str) -> str:
    if device != "auto" and not (
        re.fullmatch(PATTERN, device) and kind_of(device) in ("cpu", "cuda")
    ):
        raise ValueError(f"{device!r:.80} is not supported. Use auto, cpu, cuda or cuda:N.")
    return device


Device = Annotated[str, AnyCase, AfterValidator(checked)]
TorchDevice = Annotated[str, AnyCase, AfterValidator(_for_torch)]
