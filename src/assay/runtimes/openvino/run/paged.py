"""Run the model with paged attention, as OpenVINO GenAI does.

Its kernel skips the pairs of tokens that causality hides, and it needs no mask and no padding:
the rows' tokens go in as one list.
"""

import itertools
import time
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino._offline_transformations import paged_attention_transformation
from openvino._pyopenvino import InferRequest as NativeRequest

from assay.errors import AssayError
from assay.runtimes.openvino.graph import KEPT, gather_kept
from assay.runtimes.openvino.run.compiler import Compiler, count_kernels
from assay.session import Logits, Rows, Session, SessionSettings

_PAGE = 32  # tokens; the CPU plugin has no other size
_CACHES = ("key_cache.", "value_cache.")
# Inferring shapes takes 2 to 3 ms of a step, whatever the size of the weights. A step that is
# compiled for fixed shapes saves that, but repacks the weights a second time. Above this size,
# the gain falls under a tenth.
_STATIC_STEP_UP_TO_BYTES = 400_000_000


class PagedSession(Session):
    def __init__(self, compiler: Compiler, settings: SessionSettings) -> None:
        super().__init__(settings)
        try:
            paged_attention_transformation(compiler.model)
        except RuntimeError:
            raise AssayError(
                "OpenVINO cannot convert this model to paged attention. "
                "Add settings: {paged_attention: false} to the variant."
            ) from None
        gather_kept(compiler.model, axis=0)
        self._compiler, self.load_times = compiler, compiler.times
        self._compiled = compiler.compile(compiler.model)
        self._static = settings.chosen.static_step
        if self._static is None:
            self._static = compiler.manifest.size_bytes <= _STATIC_STEP_UP_TO_BYTES
        self._batch = 0
        self._step_request: Any = None
        self.request: Any = None  # the last that ran, for the profiler

    def describe(self) -> dict[str, str]:
        own = {"paged_attention": "true", "static_step": str(self._static).lower()}
        return self._compiler.described | own

    def kernels(self) -> dict[str, int]:
        return count_kernels(self._compiled)

    def prepare(self, batch: int, length: int = 0) -> None:
        self._make_room(batch, length)
        if self._step_request is None:
            self._step_request = self._make_step()

    def _run(self, rows: Rows, past: list[int], all_positions: bool) -> Logits:
        batch, width = len(rows), max(map(len, rows))
        if width == 1:
            self.prepare(batch, max(past) + 1)
            return self._next_tokens(rows, past)
        self._make_room(batch, max(n + len(row) for n, row in zip(past, rows, strict=True)))
        inputs = self._inputs(rows, past, all_positions)
        self._bind(self._prompt_request, inputs)
        flat = self._call(self._prompt_request)
        if not all_positions:
            return flat
        logits = np.empty((batch, width, flat.shape[-1]), np.float32)
        for padded, row, start in zip(logits, rows, inputs["subsequence_begins"], strict=False):
            padded[: len(row)] = flat[start : start + len(row), 0]
        return logits

    def _unpad(self, logits: Logits, length: int) -> Logits:
        return logits[:length].copy()

    def _make_room(self, batch: int, length: int) -> None:
        if batch != self._batch:
            self._allocate(batch)
        if max(length, 1) > self._room:
            self._grow(-(-self._room_for(length) // _PAGE))

    def _allocate(self, batch: int) -> None:
        """The table has a place for each page that a row may get, so its shape never changes."""
        self._batch, self._room, pages = batch, 0, -(-self.capacity // _PAGE)
        self._pages = {
            "block_indices": np.zeros(batch * pages, np.int32),
            "block_indices_begins": np.arange(batch + 1, dtype=np.int32) * pages,
        }
        self._caches: dict[str, ov.Tensor] = {}
        self._prompt_request = self._request_of(self._compiled)
        self._step_request = self.request = None

    def _grow(self, pages: int) -> None:
        """To so many pages a row. The rows take turns, so the old pages keep their numbers."""
        numbers = np.arange(pages * self._batch).reshape(pages, self._batch)
        self._pages["block_indices"].reshape(self._batch, -1)[:, :pages] = numbers.T
        for port in self._compiled.inputs:
            if (name := port.any_name).startswith(_CACHES):
                page = [size.get_length() for size in list(port.partial_shape)[1:]]
                cache = ov.Tensor(port.element_type, [numbers.size, *page])
                cache.data[:] = 0  # the kernel multiplies a page's unused rows by zero
                if name in self._caches:
                    cache.data[: len(self._caches[name].data)] = self._caches[name].data
                self._caches[name] = cache
                for request in filter(None, (self._prompt_request, self._step_request)):
                    request.set_tensor(name, cache)
        self._room = pages * _PAGE

    def _make_step(self) -> ov.InferRequest:
        self._step_inputs = self._inputs([[0]] * self._batch, [0] * self._batch, False)
        compiled = self._compiled
        if self._static:
            model = self._compiler.model.clone()
            model.reshape({name: list(array.shape) for name, array in self._step_inputs.items()})
            compiled = self._compiler.compile(model)
        request = self._request_of(compiled)
        self._bind(request, self._step_inputs)
        return request

    def _next_tokens(self, rows: Rows, past: list[int]) -> Logits:
        inputs = self._step_inputs
        inputs["input_ids"][:] = [row[0] for row in rows]
        inputs["position_ids"][:] = inputs["past_lens"][:] = past
        inputs["max_context_len"][...] = max(past) + 1
        return self._call(self._step_request)

    def _inputs(self, rows: Rows, past: list[int], all_positions: bool) -> dict[str, NDArray[Any]]:
        begins = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        spans = [range(cached, cached + len(row)) for cached, row in zip(past, rows, strict=True)]
        return self._pages | {
            "input_ids": np.fromiter(itertools.chain(*rows), np.int64),
            "position_ids": np.fromiter(itertools.chain(*spans), np.int64),
            "past_lens": np.array(past, np.int32),
            "subsequence_begins": begins,
            "max_context_len": np.array(max(span.stop for span in spans), np.int32),
            KEPT: np.arange(begins[-1], dtype=np.int32) if all_positions else begins[1:] - 1,
        }

    def _request_of(self, compiled: ov.CompiledModel) -> ov.InferRequest:
        request = compiled.create_infer_request()
        for name, cache in self._caches.items():
            request.set_tensor(name, cache)
        return request

    def _bind(self, request: ov.InferRequest, inputs: dict[str, NDArray[Any]]) -> None:
        for name, array in inputs.items():
            request.set_tensor(name, ov.Tensor(array, ov.Shape(list(array.shape))))

    def _call(self, request: ov.InferRequest) -> Logits:
        self.request = request
        start = time.perf_counter()
        # The Python subclass's method spends tens of microseconds on sorting out no inputs.
        (logits,) = NativeRequest.infer(request, {}, True, False).values()
        self._count_call(start)
        return logits.astype(np.float32, copy=False)
