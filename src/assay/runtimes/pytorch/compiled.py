"""The token step under `torch.compile`, over a static cache. Prompts stay eager."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._dynamo.utils import counters
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.exc import InvalidCxxCompiler
from transformers import Cache, StaticLayer

from assay.errors import AssayError
from assay.runtimes.padding import Integers
from assay.runtimes.pytorch.session import PyTorchSession
from assay.session import Logits, SessionSettings


class CompiledSession(PyTorchSession):
    def __init__(self, folder: Path, settings: SessionSettings) -> None:
        if settings.scratch:  # an empty cache, or the time to compile would depend on past runs
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(settings.scratch / "inductor")
        try:
            get_cpp_compiler()
        except InvalidCxxCompiler:
            raise AssayError(
                "torch.compile found no C++ compiler. Install g++, or name one in CXX."
            ) from None
        super().__init__(folder, settings)
        if not self._outline.attends_only:
            raise AssayError("compile needs keys and values in every layer. Leave it out.")
        self._shape = (0, 0)  # the cache's rows and columns
        # Freezing makes the weights constants, which Inductor then repacks for its kernels.
        self._captures = self._device.type == "cuda"
        options: dict[str, Any] = {"freezing": True, "triton.cudagraphs": self._captures}
        self._step = torch.compile(self._logits, fullgraph=True, dynamic=False, options=options)

    def describe(self) -> dict[str, str]:
        own = {"compile": "true"}
        if self._captures:  # Inductor goes on without where it cannot capture
            own["cuda_graph"] = str(not counters["inductor"]["cudagraph_skips"]).lower()
        return super().describe() | own

    def prepare(self, batch: int, length: int = 0) -> None:
        self.reset()
        self.feed([[0]] * batch)
        start = time.perf_counter()
        self.feed([[0]] * batch)
        for _ in range(2 * self._captures):  # a CUDA graph is recorded after a warm-up call
            self.truncate(0)
            self.feed([[0]] * batch)
            self.feed([[0]] * batch)
        self.load_times["compile_ms"] = (time.perf_counter() - start) * 1000
        self.reset()

    def _forward(self, tokens: Integers, mask: Integers, positions: Integers, keep: int) -> Logits:
        batch, columns = mask.shape
        with torch.inference_mode():
            if batch != self._shape[0] or columns > self._shape[1]:
                # Padding takes columns too, so ragged rows can need more than the capacity.
                self._allocate(batch, -(-columns // self.capacity) * self.capacity)
            whole = np.pad(mask, [(0, 0), (0, self._shape[1] - columns)])
            step = self._step if self.lengths and tokens.shape[1] == 1 else self._logits
            return step(*self._tensors(tokens, whole, positions), keep=keep).cpu().numpy()

    def _allocate(self, batch: int, columns: int) -> None:
        layers = [StaticLayer(columns) for _ in range(len(self._outline.caches) // 2)]
        if self.lengths:
            for new, old in zip(layers, self._cache.layers, strict=True):
                held = slice(int(old.cumulative_length))
                new.update(old.keys[:, :, held], old.values[:, :, held])
        self._cache, self._shape = Cache(layers=layers), (batch, columns)

    def _clear_cache(self) -> None:
        if self._shape[0]:
            with torch.inference_mode():
                self._cache.reset()  # in place: the compiled step holds the tensors' addresses
