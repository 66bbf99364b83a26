"""A traced model's tensors, read from its own files without transformers.

transformers renames a file's tensors on loading, and joins some, such as experts. The weight map
lists the stored tensors that each of its own consists of, end to end, so no second copy is needed.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from assay.records import Record
from assay.sources.files import weight_files
from assay.sources.tensors import Tensors

WEIGHT_MAP = "places.json"
CONVERTED = "converted.safetensors"  # the tensors that transformers changes in any other way
_START = 64  # values that are compared before a whole tensor is read


class View(NamedTuple):
    """A tensor of the outline, within one of transformers' model."""

    of: str
    expert: int | None = None
    transposed: bool = False


class WeightMap(Record):
    state: dict[str, dict[str, Any]]  # of transformers' model: each tensor's shape and pieces
    views: dict[str, View]


class TracedTensors(Tensors):
    """Has the outline's tensors. `own` gives those of transformers' model."""

    def __init__(self, folder: Path) -> None:
        record = WeightMap.read(folder / WEIGHT_MAP)
        self.folder, self.state = folder, record.state
        converted = [CONVERTED] if (folder / CONVERTED).exists() else []
        self._stored = Tensors(folder, [*weight_files(folder), *converted])
        self._views = record.views
        self.shapes, self.dtypes = {}, {}
        for name, view in self._views.items():
            shape = tuple(self.state[view.of]["shape"][view.expert is not None :])
            self.shapes[name] = shape[::-1] if view.transposed else shape
            self.dtypes[name] = self._stored.dtypes[self.state[view.of]["pieces"][0]]

    def rows(self, name: str, rows: slice) -> NDArray[Any]:
        view = self._views[name]
        tensor = self.own(view.of, view.expert)
        tensor = np.ascontiguousarray(tensor.T) if view.transposed else tensor
        return tensor[rows] if tensor.ndim else tensor

    def own(self, name: str, expert: int | None = None) -> NDArray[Any]:
        shape = self.state[name]["shape"][expert is not None :]
        start = (expert or 0) * math.prod(shape)
        runs = list(self._runs(self.state[name]["pieces"], start, start + math.prod(shape)))
        return (runs[0] if len(runs) == 1 else np.concatenate(runs)).reshape(shape)

    def _runs(self, pieces: list[str], start: int, stop: int) -> Iterator[NDArray[Any]]:
        for piece in pieces:
            size = math.prod(self._stored.shapes[piece])
            if start < size and stop > 0:
                yield _flat(self._stored, piece, max(start, 0), min(stop, size))
            start, stop = start - size, stop - size


class Finder:
    """Finds a loaded tensor's pieces by their values, since the names say too little."""

    def __init__(self, stored: Tensors) -> None:
        self._stored = stored
        self._starts = {
            name: _flat(stored, name, 0, min(_START, math.prod(shape))).copy()
            for name, shape in stored.shapes.items()
            if math.prod(shape) and not stored.dtypes[name].startswith("F8")
        }
        self._by_first: dict[Any, dict[bytes, list[str]]] = {}

    def pieces(self, name: str, tensor: NDArray[Any]) -> list[str] | None:
        """Stored values may be finer than the tensor's, which are then their roundings."""
        rest, words, found = tensor.ravel(), set(name.split(".")), []
        while rest.size:
            candidates = self._starting_with(rest[:1])
            likeliest = sorted(candidates, key=lambda c: -len(words.intersection(c.split("."))))
            piece = next((c for c in likeliest if self._begins(rest, c)), None)
            if piece is None:
                return None
            found.append(piece)
            rest = rest[math.prod(self._stored.shapes[piece]) :]
        return found or None

    def _starting_with(self, first: NDArray[Any]) -> list[str]:
        if first.dtype not in self._by_first:
            index = self._by_first[first.dtype] = defaultdict(list)
            for name, start in self._starts.items():
                index[_bytes(start[:1], first.dtype).tobytes()].append(name)
        return self._by_first[first.dtype].get(first.tobytes(), [])

    def _begins(self, rest: NDArray[Any], name: str) -> bool:
        def begins_with(values: NDArray[Any]) -> bool:
            return np.array_equal(_bytes(values, rest.dtype), rest[: values.size].view(np.uint8))

        return begins_with(self._starts[name]) and begins_with(self._stored[name].ravel())


def _bytes(values: NDArray[Any], dtype: Any) -> NDArray[np.uint8]:
    with np.errstate(all="ignore"):
        return values.astype(dtype, copy=False).view(np.uint8)


def _flat(stored: Tensors, name: str, start: int, stop: int) -> NDArray[Any]:
    """Only the rows that hold these values are read."""
    shape = stored.shapes[name]
    if stop - start == math.prod(shape):
        return stored[name].ravel()
    width = math.prod(shape[1:])
    rows = stored.rows(name, slice(start // width, -(-stop // width)))
    return rows.ravel()[start % width :][: stop - start]
