"""Checkpoints in safetensors, float or quantized, read and written one tensor at a time."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 that most checkpoints hold)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from assay.errors import AssayError
from assay.model.architecture import dangling, read_architecture
from assay.model.files import INDEX, weight_files
from assay.weights import Floats, QuantizedWeight

Tensor = NDArray[Any] | QuantizedWeight

_FLOATS = ("F64", "F32", "F16", "BF16")


class Checkpoint:
    """A folder with `config.json` and tensors whose shapes have been checked against it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.architecture = read_architecture(folder)
        self._files: dict[str, Path] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        dtypes: dict[str, str] = {}
        for path in map(folder.joinpath, weight_files(folder)):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    self._files[name] = path
                    shapes[name] = tuple(file.get_slice(name).get_shape())
                    dtypes[name] = file.get_slice(name).get_dtype()
        self._stored_as: dict[str, str] = {}
        if self.architecture.tied:
            self._find_tied_table()
        for name, shape in self.architecture.shapes.items():
            if self.is_quantized(name):
                continue
            key = self._stored_as.get(name, name)
            if (stored := shapes.get(key)) != shape:
                found = "is missing" if stored is None else f"has the shape {list(stored)}"
                raise AssayError(
                    f"{folder}: the tensor {name} {found}, but config.json asks for "
                    f"{list(shape)}. Use the config that belongs to these weights."
                )
            if dtypes[key] not in _FLOATS:
                raise AssayError(
                    f"{folder}: the tensor {name} is stored as {dtypes[key]}. "
                    "Use the model's float original."
                )

    def is_quantized(self, name: str) -> bool:
        return f"{name}.scales" in self._files

    def stored(self, name: str) -> NDArray[Any]:
        name = self._stored_as.get(name, name)
        # Opening the file for each tensor drops its mapped pages again, so memory stays flat.
        with _open(self._files[name]) as file:
            return file.get_tensor(name)

    def floats(self, name: str) -> Floats:
        if self.is_quantized(name):
            return self.quantized(name).dequantize()
        return self.stored(name).astype(np.float32, copy=False)

    def quantized(self, name: str) -> QuantizedWeight:
        bits = 4 if f"{name}.uint4" in self._files else 8
        zero_points = f"{name}.zero_points"
        return QuantizedWeight(
            packed=self.stored(f"{name}.uint{bits}"),
            scales=self.stored(f"{name}.scales"),
            zero_points=self.stored(zero_points) if zero_points in self._files else None,
            bits=bits,
        )

    def matrix(self, names: Sequence[str]) -> Floats | QuantizedWeight:
        """The named matrices as one, with their outputs in that order."""
        if self.is_quantized(names[0]):
            return QuantizedWeight.stack([self.quantized(name) for name in names])
        parts = [self.floats(name) for name in names]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _find_tied_table(self) -> None:
        """A file may hold it under the embedding's name, the head's, or both."""
        table, head = self.architecture.embedding.weight, f"{self.architecture.family.head}.weight"
        if head not in self._files:
            return
        if table not in self._files:
            self._stored_as[table] = head
        elif not np.array_equal(self.stored(table), self.stored(head)):
            # transformers would keep both, so building from one would give another model.
            raise AssayError(
                f"{self.folder}: config.json ties {head} to {table}, but they differ. "
                "Set tie_word_embeddings to false."
            )


class CheckpointWriter:
    """Writes a checkpoint shard by shard. `close` adds the index and the source's config."""

    def __init__(self, folder: Path, source: Path) -> None:
        self._folder = folder
        self._source = source
        self._shards = 0
        self._index: dict[str, str] = {}

    def add_shard(self, tensors: Mapping[str, Tensor]) -> None:
        arrays: dict[str, NDArray[Any]] = {}
        for name, tensor in tensors.items():
            if isinstance(tensor, QuantizedWeight):
                arrays[f"{name}.uint{tensor.bits}"] = tensor.packed
                arrays[f"{name}.scales"] = tensor.scales
                if tensor.zero_points is not None:
                    arrays[f"{name}.zero_points"] = tensor.zero_points
            else:
                arrays[name] = tensor
        shard = f"weights-{self._shards:03}.safetensors"
        save_file({k: np.ascontiguousarray(v) for k, v in arrays.items()}, self._folder / shard)
        self._index |= dict.fromkeys(arrays, shard)
        self._shards += 1

    def close(self) -> None:
        (self._folder / INDEX).write_text(json.dumps({"weight_map": self._index}, indent=1))
        shutil.copyfile(self._source / "config.json", self._folder / "config.json")


def to_fp16(name: str, weight: Floats) -> NDArray[np.float16]:
    with np.errstate(over="ignore"):
        narrow = weight.astype(np.float16)
    if not np.isfinite(narrow).all():
        raise AssayError(f"{name} has values beyond the range of fp16. Use precision fp32.")
    return narrow


def _open(path: Path) -> Any:
    if path.is_symlink() and not path.exists():
        raise dangling(path)
    try:
        return safe_open(path, framework="np")
    except (SafetensorError, FileNotFoundError) as error:
        raise AssayError(
            f"{path.resolve()} is missing, truncated or damaged ({error}). "
            "Download or copy it again."
        ) from None
