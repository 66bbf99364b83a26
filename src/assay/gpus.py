"""The NVIDIA GPUs that this process may use, through NVML, which starts no CUDA context."""

import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import psutil
import pynvml

from assay.config.devices import index_of, kind_of
from assay.errors import AssayError

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    own_bytes: int | None  # none if it shares the host's memory, as a GB10 does
    handle: Any

    @property
    def total_bytes(self) -> int:
        return self.own_bytes or psutil.virtual_memory().total

    @property
    def capability(self) -> int:
        """Such as 86 for 8.6."""
        handle = self.handle
        if self.uuid.startswith("MIG-"):
            handle = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        return 10 * major + minor

    def used_bytes(self) -> int:
        """By any process, since in a container NVML does not know this one's id."""
        return pynvml.nvmlDeviceGetMemoryInfo(self.handle).used


class Target(NamedTuple):
    """The compute capabilities that a piece of compiled CUDA code runs on."""

    first: int
    last: float

    @classmethod
    def of(cls, capability: int, is_ptx: bool, suffix: str) -> Self:
        """`suffix` is that of sm_90a, for that GPU alone, or of sm_100f, for its family."""
        if suffix == "a":
            return cls(capability, capability)
        return cls(capability, math.inf if is_ptx and not suffix else capability // 10 * 10 + 9)


def missing_code(library: str, targets: Collection[Target], device: str) -> str | None:
    """Why a `library` that was compiled for `targets` cannot run on the device, if it cannot."""
    for gpu in visible()[index_of(device) :][:1]:
        if targets and not any(first <= gpu.capability <= last for first, last in targets):
            built = ", ".join(f"sm_{n}" for n in sorted({target.first for target in targets}))
            return (
                f"this build of {library} has no code for the {gpu.name} (sm_{gpu.capability}), "
                f"only for {built}. Install one that has, or name other GPUs in {VISIBLE}."
            )
    return None


def visible() -> list[Gpu]:
    """In the order of `cuda:N`. As in CUDA, the list ends at an entry that names no GPU."""
    if (listed := os.environ.get(VISIBLE)) is None:
        return [gpu for gpu in _all() if isinstance(gpu, Gpu)]
    found = []
    for entry in map(str.strip, listed.split(",")):
        named = [
            gpu
            for n, gpu in enumerate(_all())
            if entry == str(n) or (entry and isinstance(gpu, Gpu) and gpu.uuid.startswith(entry))
        ]
        if entry.startswith("MIG-") and _all():
            named = [_described(pynvml.nvmlDeviceGetHandleByUUID, entry)]
        if len(named) != 1 or not isinstance(gpu := named[0], Gpu):
            break
        found.append(gpu)
    return found


def gpus_of(device: str, ranks: int = 1) -> list[Gpu]:
    """Those that a session on `device` uses."""
    if kind_of(device) != "cuda":
        return []
    found, first = visible(), index_of(device)
    if len(found) < first + ranks:
        unread = "".join(f"{one} " for one in _all() if isinstance(one, str))
        raise AssayError(
            f"{device} needs {first + ranks} NVIDIA GPU{'s' * (first + ranks > 1)}, and this "
            f"machine shows {len(found)}. {unread}Check nvidia-smi and {VISIBLE}, or use the "
            "device cpu."
        )
    return found[first : first + ranks]


@cache
def _all() -> tuple[Gpu | str, ...]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:  # no driver
        return ()
    return tuple(_described(pynvml.nvmlDeviceGetHandleByIndex, n) for n in range(count))


def _described(handle_of: Callable[[Any], Any], key: int | str) -> Gpu | str:
    """Or why it cannot be read, as with a card that is lost or is split by MIG."""
    try:
        total = _own_bytes(handle := handle_of(key))
        uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    except pynvml.NVMLError as error:
        return f"NVML cannot read GPU {key}: {error}."
    return Gpu(uuid, name, total, handle)


def _own_bytes(handle: Any) -> int | None:
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError_NotSupported:
        return None
