"""The limits that a container or a job scheduler sets on this process, in either cgroup version."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def memory_limits(root: Path = ROOT) -> list[int]:
    """In bytes."""
    files = ("memory.max", "memory.limit_in_bytes")
    found = (_words(group / name) for group in _groups(root, "memory") for name in files)
    return [int(words[0]) for words in found if words and words[0].isdigit()]


def core_limits(root: Path = ROOT) -> list[int]:
    files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    found = ([w for name in files for w in _words(group / name)] for group in _groups(root, "cpu"))
    return [int(words[0]) // int(words[1]) for words in found if words and words[0].isdigit()]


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
