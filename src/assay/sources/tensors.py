"""The tensors in a folder's weight files, read one at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 that most checkpoints hold)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from assay.errors import AssayError
from assay.sources.files import is_pickled, weight_files
from assay.sources.json_file import dangling

FLOATS = ("F64", "F32", "F16", "BF16")


class Tensors:
    def __init__(self, folder: Path, files: Sequence[str] = ()) -> None:
        """`files` stand in for the folder's weight files."""
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._files: dict[str, Path] = {}
        self._held: dict[Path, Any] = {}  # the last file that had to be read whole
        for path in map(folder.joinpath, files or weight_files(folder)):
            for name, (shape, dtype) in _open(path).contents().items():
                self._files[name], self.shapes[name], self.dtypes[name] = path, shape, dtype

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.rows(name, slice(None))

    def rows(self, name: str, rows: slice) -> NDArray[Any]:
        # Opening the file for each tensor drops its mapped pages again, so memory stays flat.
        path = self._files[name]
        if path not in self._held:
            self._held.clear()
            if (file := _open(path)).is_mapped:
                return file.read(name, rows)
            self._held[path] = file
        return self._held[path].read(name, rows)

    def require(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> None:
        # The type comes first, since packed integers have another shape too.
        if name in self and self.dtypes[name] not in dtypes:
            raise AssayError(
                f"{self.folder}: the tensor {name} is stored as {self.dtypes[name]}. "
                "Use the model's float original."
            )
        if (stored := self.shapes.get(name)) != shape:
            found = "is missing" if stored is None else f"has the shape {list(stored)}"
            raise AssayError(
                f"{self.folder}: the tensor {name} {found}, but config.json asks for "
                f"{list(shape)}. Use the config that belongs to these weights."
            )


def no_head(folder: Path, name: str) -> AssayError:
    return AssayError(
        f"{folder}: the tensor {name} is missing, and config.json does not tie it to the "
        "embedding. The decoder was saved without its output head, as AutoModel does. "
        "Name the model as AutoModelForCausalLM saves it."
    )


class _SafeFile:
    is_mapped = True

    def __init__(self, path: Path) -> None:
        try:
            self._file: Any = safe_open(path, framework="np")
        except (SafetensorError, FileNotFoundError) as error:
            raise AssayError(
                f"{path.resolve()} is missing, truncated or damaged ({error}). "
                "Download or copy it again."
            ) from None

    def contents(self) -> dict[str, tuple[tuple[int, ...], str]]:
        parts = {name: self._file.get_slice(name) for name in self._file.keys()}  # noqa: SIM118
        return {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in parts.items()}

    def read(self, name: str, rows: slice) -> NDArray[Any]:
        if (dtype := self._file.get_slice(name).get_dtype()).startswith(("F8_", "F6_", "F4")):
            raise AssayError(
                f"the tensor {name} is stored as {dtype}. Use the model's float original."
            )
        if rows == slice(None):
            return self._file.get_tensor(name)
        return self._file.get_slice(name)[rows]


def _open(path: Path) -> Any:
    if path.is_symlink() and not path.exists():
        raise dangling(path)
    if not is_pickled(path.name):
        return _SafeFile(path)
    from assay.sources.pickled import PickledFile  # torch takes seconds to import

    return PickledFile(path)
