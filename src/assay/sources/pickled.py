"""PyTorch's own files, through its weights-only loader, which runs none of a pickle's code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes
import torch
from numpy.typing import NDArray

from assay.errors import AssayError, describe

TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
}


class PickledFile:
    """A file from before PyTorch 1.6 cannot be mapped, and is read whole."""

    def __init__(self, path: Path) -> None:
        self.is_mapped = zipfile.is_zipfile(path)
        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=self.is_mapped)
        except pickle.UnpicklingError:
            raise AssayError(
                f"{path.resolve()} is damaged, or holds more than tensors and would run code. "
                "Download it again, or use the model's safetensors."
            ) from None
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise AssayError(
                f"{path.resolve()} is missing, truncated or damaged ({describe(error):.200}). "
                "Download or copy it again."
            ) from None
        named = content.items() if isinstance(content, dict) else ()
        self._tensors = {name: value for name, value in named if isinstance(value, torch.Tensor)}

    def contents(self) -> dict[str, tuple[tuple[int, ...], str]]:
        return {
            name: (tuple(tensor.shape), TYPES.get(tensor.dtype, str(tensor.dtype)))
            for name, tensor in self._tensors.items()
        }

    def read(self, name: str, rows: slice) -> NDArray[Any]:
        tensor = self._tensors[name]
        return as_array((tensor[rows] if tensor.ndim else tensor).clone())


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = tensor.detach().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()
