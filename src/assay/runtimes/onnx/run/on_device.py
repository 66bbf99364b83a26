"""The session for CUDA: the cache stays on the device, and a token step is one CUDA graph.

Each call ends with its logits on the host, so the device has finished when a timed step returns.
"""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as native

from assay.config.devices import index_of, kind_of
from assay.errors import AssayError
from assay.model.architecture import Architecture
from assay.model.outline import Outline
from assay.runtimes.onnx import interface
from assay.runtimes.onnx.run.loading import load
from assay.runtimes.onnx.run.shared import OnnxSession
from assay.session import SessionSettings

_UNCAPTURED = -1  # as a run's graph id


class DeviceSession(OnnxSession):
    """With the device cpu, it goes through the same steps in ONNX Runtime's own buffers."""

    _copies_inputs = True

    def __init__(self, folder: Path, settings: SessionSettings, rank: int | None = None) -> None:
        self._place = kind_of(settings.device), index_of(settings.device)
        self._eagerly = _run_options(_UNCAPTURED)
        self._graphs, self._captures = 0, False
        super().__init__(folder, settings, rank)

    def describe(self) -> dict[str, str]:
        return super().describe() | {"cuda_graph": str(self._captures).lower()}

    def _open(self, graph: Path) -> Any:
        self._replay: Any = None
        self._captures = self._wants_capture()
        try:
            session = load(graph, self._settings, self._captures)
        except native.Fail as error:
            if "graph capture" not in str(error):
                raise
            # An operator that CUDA lacks fails in this way too. A plain load names it.
            load(graph, self._settings)
            raise _uncapturable() from None
        if self._captures and not _can_replay(session):
            raise _uncapturable()
        return session

    def _wants_capture(self) -> bool:
        """It is decided before loading, since finding out would take a second load."""
        if self._place[0] != "cuda" or (self._gives_all and not self._foreign):
            return False  # our token steps run in the other graph
        if (asked := self._settings.chosen.cuda_graph) is not None:
            return asked
        is_usual = not (self._foreign or self._settings.profile or self._rank is not None)
        return is_usual and _stays_on_device(self._outline)

    def _zeros(self, shape: tuple[int, ...], start: Any = None) -> Any:
        self._replay = None
        return self._moved(super()._zeros(shape, None if start is None else start.numpy()))

    def _moved(self, array: Any) -> Any:
        value = ort.OrtValue.ortvalue_from_shape_and_type(
            array.shape, array.dtype.type, *self._place
        )
        value.update_inplace(array)
        return value

    def _rows_of(self, cache: Any, indices: range) -> tuple[Any, ...]:
        dtype, row = np.dtype(self._types[interface.past(0, "key")]), cache.shape()[1:]
        address = cache.data_ptr() + indices.start * math.prod(row) * dtype.itemsize
        return *self._place, dtype.type, (len(indices), *row), address

    def _call(self) -> None:
        self._timed(self._binding, self._eagerly)

    def _call_again(self) -> None:
        """A CUDA graph replays addresses, so these steps have buffers that never move."""
        if self._replay is None:
            self._bind_replay()
        binding, options, tokens, mask, logits = self._replay
        tokens.update_inplace(self._tokens)
        mask.update_inplace(self._mask)
        self._timed(binding, options)
        self._last_logits[:] = logits.numpy()

    def _bind_replay(self) -> None:
        binding = self.native.io_binding()
        tokens, mask, logits = map(self._moved, (self._tokens, self._mask, self._last_logits))
        binding.bind_ortvalue_input(interface.INPUT_IDS, tokens)
        binding.bind_ortvalue_input(interface.ATTENTION_MASK, mask)
        binding.bind_ortvalue_output(interface.LOGITS, logits)
        self._bind_cache(binding, range(len(self._tokens)))
        self._graphs += 1
        options = _run_options(self._graphs if self._captures else _UNCAPTURED)
        self._replay = binding, options, tokens, mask, logits

    def _timed(self, binding: Any, options: Any) -> None:
        start = time.perf_counter()
        binding.synchronize_inputs()
        self.native.run_with_iobinding(binding, options)
        binding.synchronize_outputs()
        self._count_call(start)


def _stays_on_device(outline: Outline) -> bool:
    """The others compute positions from a shape, on the host. A CUDA graph cannot copy them."""
    if not isinstance(outline, Architecture) or outline.rotary_thresholds:
        return False
    return not any(layer.attention.sharpens_past for layer in outline.layers)


def _uncapturable() -> AssayError:
    return AssayError("this graph cannot be captured whole. Use the setting cuda_graph: false.")


def _can_replay(session: Any) -> bool:
    """Only such a graph's token steps reach `_call_again`."""
    types = {port.name: port.type for port in (*session.get_inputs(), *session.get_outputs())}
    return types[interface.LOGITS] == "tensor(float)" and interface.POSITION_IDS not in types


def _run_options(graph: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    return options
