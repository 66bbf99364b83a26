"""Which GPUs a CUDA library has code for, from the headers of its fat binaries.

ONNX Runtime does not say. Its provider starts on any GPU, and fails at the first kernel.
"""

import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

_SECTION, _MAGIC = b".nv_fatbin\0", 0xBA55ED50
_PTX, _CUBIN = 1, 2
_SPECIFIC, _FAMILY = 1 << 20, 1 << 21  # the flags of targets such as sm_90a and sm_100f


class Target(NamedTuple):
    first: int  # compute capabilities, such as 86 for 8.6
    last: float


@cache
def targets(library: Path) -> frozenset[Target]:
    """Machine code runs within its major version, and PTX on any later GPU."""
    found = set()
    with library.open("rb", buffering=0) as file:
        for kind, first, flags in _entries(file):
            last = float("inf") if kind == _PTX and not flags & _FAMILY else first // 10 * 10 + 9
            found.add(Target(first, first if flags & _SPECIFIC else last))
    return frozenset(found)


def _entries(file: BinaryIO) -> Iterator[tuple[int, int, int]]:
    """The kind, the compute capability and the flags of each piece of code."""
    at, end = _section(file)
    while at < end:
        magic, header, size = _read(file, at, "<I2xHQ")
        if magic != _MAGIC:  # padding between two
            at += 8
            continue
        entry, at = at + header, at + header + size
        while entry < at:
            kind, header, size, capability, flags = _read(file, entry, "<H2xIQ12xI8xQ")
            if kind in (_PTX, _CUBIN):
                yield kind, capability, flags
            entry += header + size


def _section(file: BinaryIO) -> tuple[int, int]:
    """Where the fat binaries start and end in a 64-bit ELF file."""
    table, size, count, names = _read(file, 0x28, "<Q10xHHH")
    sections = [_read(file, table + n * size, "<I20xQQ") for n in range(count)]
    for name, start, length in sections:
        file.seek(sections[names][1] + name)
        if file.read(len(_SECTION)) == _SECTION:
            return start, start + length
    return 0, 0


def _read(file: BinaryIO, at: int, layout: str) -> tuple[int, ...]:
    file.seek(at)
    return struct.unpack(layout, file.read(struct.calcsize(layout)))
