"""Room for a model's constants, all of which OpenVINO must see at once to save it."""

import mmap
import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

IN_MEMORY_BYTES = 256 << 20  # a small model is spared the detour
_SEGMENT_BYTES = 1 << 30  # each mapping takes a file descriptor
_ALIGNMENT = 64


class Spool:
    """What does not fit its share of memory goes to a nameless file, and is mapped from there."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._room = IN_MEMORY_BYTES
        self._held: list[NDArray[Any]] = []  # OpenVINO keeps only their addresses
        self._segment: Any = None
        self._start = self._end = 0

    def keep(self, array: NDArray[Any]) -> NDArray[Any]:
        """A contiguous equal of `array`, which lives as long as the spool."""
        array = np.ascontiguousarray(array)
        if array.nbytes <= self._room:
            self._room -= array.nbytes
        else:
            array = self._mapped(array)
        self._held.append(array)
        return array

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _mapped(self, array: NDArray[Any]) -> NDArray[Any]:
        at = self._file.tell() + -self._file.tell() % _ALIGNMENT
        if at + array.nbytes > self._end:
            size = array.nbytes + -array.nbytes % _SEGMENT_BYTES
            at = self._start = self._end
            self._end = self._file.truncate(at + size)
            self._segment = mmap.mmap(self._file.fileno(), size, offset=at)
        self._file.seek(at)
        self._file.write(array.data)  # through the mapping, a full disk would be a crash
        self._file.flush()
        return np.ndarray(array.shape, array.dtype, self._segment, at - self._start)
