"""Run the model as it is stored, as optimum-intel does. The cache is the request's state."""

import time
from functools import cached_property

import numpy as np
import openvino as ov

from assay.errors import AssayError
from assay.model.outline import Outline
from assay.runtimes.openvino.graph import KEPT, gather_kept
from assay.runtimes.openvino.run.compiler import FUSED_CACHE, Compiler, count_kernels
from assay.runtimes.padding import Integers, LeftPaddedSession
from assay.session import Logits, SessionSettings


class StatefulSession(LeftPaddedSession):
    def __init__(self, compiler: Compiler, settings: SessionSettings, outline: Outline) -> None:
        super().__init__(settings, outline)
        if not self._steps:
            gather_kept(compiler.model, axis=1)
        self._compiled = compiler.compile(compiler.model)
        self._described, self.load_times = compiler.described, compiler.times
        self._inputs = {name for port in self._compiled.inputs for name in port.names}
        self.request = self._compiled.create_infer_request()
        asked = {settings.chosen.cache_precision, *settings.chosen.cache_halves.values()}
        if asked - {None, self._described["inference_precision"]} and not self._fuses_cache:
            raise AssayError(
                "OpenVINO does not fuse this model's attention, and so would ignore the cache's "
                "precision. Leave cache_precision out."
            )

    @cached_property
    def _fuses_cache(self) -> bool:
        return FUSED_CACHE in self.kernels()

    def describe(self) -> dict[str, str]:
        own = {"paged_attention": "false", "static_step": "false"}
        if not self._fuses_cache:
            own["cache_precision"] = self._described["inference_precision"]
        return self._described | own

    def kernels(self) -> dict[str, int]:
        return count_kernels(self._compiled)

    def _forward(self, tokens: Integers, mask: Integers, positions: Integers, keep: int) -> Logits:
        batch, width = tokens.shape
        known = {
            "input_ids": tokens,
            "attention_mask": mask,
            "position_ids": positions,
            "beam_idx": np.arange(batch, dtype=np.int32),
            KEPT: np.arange(width - keep, width, dtype=np.int32),
        }
        inputs = {name: value for name, value in known.items() if name in self._inputs}
        start = time.perf_counter()
        logits = self.request.infer(inputs, share_inputs=True, share_outputs=True)[0]
        self._count_call(start)
        return logits.astype(np.float32, copy=False)

    def _clear_cache(self) -> None:
        self.request.reset_state()

    def _crop_cache(self, columns: int, cached: int) -> None:
        for state in self.request.query_state():
            state.state = ov.Tensor(np.ascontiguousarray(state.state.data[:, :, :columns]))
