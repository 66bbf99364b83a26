"""What this machine is, how much of it this process may use, and how much it has used."""

import os
import platform
import resource
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

ROOT = Path("/")


def core_limits(root: Path = ROOT) -> list[int]:
    return list(map(int, quotas(root).values()))


def quotas(root: Path = ROOT) -> dict[Path, float]:
    """The cores that each control group allows, of those that set a limit."""
    files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    found = {one: [w for name in files for w in _words(one / name)] for one in _groups(root, "cpu")}
    return {one: int(w[0]) / int(w[1]) for one, w in found.items() if w and w[0].isdigit()}


def cpu_seconds(group: Path) -> float:
    """What all its processes have used."""
    if microseconds := _field(group / "cpu.stat", "usage_usec", " "):
        return int(microseconds) / 1e6
    return sum(map(int, _words(group / "cpuacct.usage"))) / 1e9


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Its own group and each above it, since any of them may bind."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def peak_memory_mb(process: int | str = "self") -> float:
    """The most resident memory that a process has held, mapped weights included."""
    # On Linux getrusage would start from the parent's peak.
    if kibibytes := _field(Path(f"/proc/{process}/status"), "VmHWM"):
        return int(kibibytes.split()[0]) * 1024 / 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def usable_memory_bytes(root: Path = ROOT) -> int:
    """The machine's, or its container's if that has less."""
    files = ("memory.max", "memory.limit_in_bytes")
    found = (_words(group / name) for group in _groups(root, "memory") for name in files)
    limits = [int(words[0]) for words in found if words and words[0].isdigit()]
    return min([psutil.virtual_memory().total, *limits])


@cache
def usable_cores(root: Path = ROOT) -> int:
    """Physical cores that this process may use. `--cores` may promise more than there are."""
    physical = psutil.cpu_count(logical=False) or logical_cpus()
    return max(1, min(physical, logical_cpus(), *core_limits(root)))


def logical_cpus() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware(accelerators: Sequence[str] = ()) -> str:
    memory_gb = psutil.virtual_memory().total / 1e9
    system = f"{platform.system()} {platform.machine()}"
    host = f"{_processor()}; {psutil.cpu_count()} logical CPUs; {memory_gb:.0f} GB; {system}"
    return "; ".join([*accelerators, host])


def graphics_cards(root: Path = Path("/sys/class/drm")) -> list[str]:
    """By their PCI ids, for a runtime that does not name its device."""
    ids = (_field(path, "PCI_ID", "=") for path in root.glob("renderD*/device/uevent"))
    return [f"PCI {one}" for one in sorted(set(filter(None, ids)))]


def _processor() -> str:
    if name := _field(Path("/proc/cpuinfo"), "model name"):
        return name
    import cpuinfo  # knows every other system, and takes a second

    return cpuinfo.get_cpu_info().get("brand_raw") or platform.machine()


def _field(path: Path, name: str, separator: str = ":") -> str | None:
    for line in path.read_text().splitlines() if path.exists() else ():
        key, _, value = line.partition(separator)
        if key.strip() == name:
            return value.strip()
    return None
