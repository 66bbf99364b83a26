"""Which GPUs a CUDA library has code for, from the headers of its fat binaries.

ONNX Runtime does not say. Its provider starts on any GPU, and fails at the first kernel.
"""

import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import BinaryIO

from assay.gpus import Target

_SECTION, _MAGIC = b".nv_fatbin\0", 0xBA55ED50
_PTX, _CUBIN = 1, 2
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}  # by flag


@cache
def targets(library: Path) -> frozenset[Target]:
    with library.open("rb", buffering=0) as file:
        return frozenset(
            Target.of(number, kind == _PTX, "".join(s for f, s in _SUFFIXES.items() if flags & f))
            for kind, number, flags in _entries(file)
        )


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
