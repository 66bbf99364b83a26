"""Run an ONNX variant with IO binding, on one buffer for the past and the present cache."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from assay.artifact import read_manifest
from assay.runtimes.onnx import interface
from assay.session import Logits, Rows, Session, SessionSettings

_PROVIDERS = {"cpu": "CPUExecutionProvider"}


class OnnxSession(Session):
    """Rows are padded on the right, as GroupQueryAttention expects."""

    def __init__(self, folder: Path, settings: SessionSettings) -> None:
        super().__init__(settings)
        self._folder = folder
        self._settings = settings
        self._load(all_positions=False)
        past = self._session.get_inputs()[2:]
        _, self._kv_heads, _, self._head_dim = past[0].shape
        self._layers = len(past) // 2
        self._dtype = np.float16 if past[0].type == "tensor(float16)" else np.float32
        self._vocabulary = self._session.get_outputs()[0].shape[-1]
        self._columns = np.arange(self.capacity)
        self._allocate(batch=0)

    def describe(self) -> dict[str, str]:
        provider = _PROVIDERS[self._settings.device]
        fp16 = self._dtype == np.float16
        described = {"provider": provider, "cache_precision": "fp16" if fp16 else "fp32"}
        if read_manifest(self._folder)["settings"]["precision"].startswith("int"):
            return described | {"compute": "int8", "accuracy_level": "4"}
        native = fp16 and any(
            (kernel.provider, kernel.op_name) == (provider, "MatMul")
            and "tensor(float16)" in kernel.type_constraints["T"]
            for kernel in get_all_opkernel_def()
        )
        return described | {"compute": "fp16" if native else "fp32"}

    def _run(self, rows: Rows, past: list[int], all_positions: bool) -> Logits:
        if all_positions != self._all_positions:
            self._load(all_positions)
        batch, width = len(rows), max(map(len, rows))
        if batch != self._cache.shape[2]:
            self._allocate(batch)
        logits = self._last_logits
        if all_positions:
            logits = np.empty((batch, width, self._vocabulary), np.float32)
        if width == 1 or not any(past):
            self._step(range(batch), rows, past, logits)
        else:
            # On top of a cache, the operator takes several new tokens for one row only.
            for index, row in enumerate(rows):
                own = logits[index : index + 1, : len(row)]
                self._step(range(index, index + 1), [row], [past[index]], own)
        return logits

    def _unpad(self, logits: Logits, length: int) -> Logits:
        return logits[:length]

    def _load(self, all_positions: bool) -> None:
        # The two graphs share a file but not their repacked weights, so one is loaded at a time.
        self._binding: Any = None
        self._session: Any = None
        options = ort.SessionOptions()
        options.intra_op_num_threads = self._settings.threads
        name = interface.MODEL if all_positions else interface.LAST_LOGITS_MODEL
        providers = [_PROVIDERS[self._settings.device]]
        self._session = ort.InferenceSession(
            self._folder / name, options, providers, enable_fallback=False
        )
        self._binding = self._session.io_binding()
        self._all_positions = all_positions
        self._bound_rows: range | None = None

    def _allocate(self, batch: int) -> None:
        shape = (self._layers, 2, batch, self._kv_heads, self.capacity, self._head_dim)
        self._cache: NDArray[Any] = np.zeros(shape, self._dtype)
        self._last_logits: Logits = np.empty((batch, 1, self._vocabulary), np.float32)
        self._bound_rows = None

    def _step(self, indices: range, rows: Rows, past: list[int], logits: Logits) -> None:
        if indices != self._bound_rows:
            self._bind_cache(indices)
        tokens = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for padded, row in zip(tokens, rows, strict=True):
            padded[: len(row)] = row
        lengths = [cached + len(row) for cached, row in zip(past, rows, strict=True)]
        mask = (self._columns[: max(lengths)] < np.array(lengths)[:, None]).astype(np.int64)
        self._binding.bind_cpu_input(interface.INPUT_IDS, tokens)
        self._binding.bind_cpu_input(interface.ATTENTION_MASK, mask)
        self._binding.bind_output(interface.LOGITS, *_buffer(logits))
        self._session.run_with_iobinding(self._binding)

    def _bind_cache(self, indices: range) -> None:
        for layer, pair in enumerate(self._cache):
            for part, cache in zip(("key", "value"), pair, strict=True):
                buffer = _buffer(cache[indices.start : indices.stop])
                self._binding.bind_input(interface.past(layer, part), *buffer)
                self._binding.bind_output(interface.present(layer, part), *buffer)
        self._bound_rows = indices


def _buffer(array: NDArray[Any]) -> tuple[Any, ...]:
    """A contiguous array as the binding takes it, with no copy."""
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


def open_session(folder: Path, settings: SessionSettings) -> Session:
    return OnnxSession(folder, settings)
