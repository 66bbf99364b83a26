"""Run a graph whose attention appends to a copy of the cache: optimum's, or a traced one."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from assay.artifact import read_manifest
from assay.errors import AssayError
from assay.model import read_outline
from assay.runtimes.onnx import interface
from assay.runtimes.onnx.run.loading import TYPES, describe, graph_for, load, rotary_length
from assay.runtimes.padding import Integers, LeftPaddedSession
from assay.session import Logits, SessionSettings


class GrowingCacheSession(LeftPaddedSession):
    def __init__(self, folder: Path, settings: SessionSettings) -> None:
        self._outline = read_outline(folder)
        super().__init__(settings, self._outline)
        if settings.chosen.prompt_chunk:
            raise AssayError("prompt_chunk needs a graph with GroupQueryAttention. Leave it out.")
        self._folder, self._settings = folder, replace(settings, fixed_shapes=False)
        self._foreign, self._file = read_manifest(folder).get("graph"), ""
        self._load(all_positions=False)
        shapes = {key: (heads, 0, width) for key, (heads, width) in self._outline.caches.items()}
        self._shapes = {interface.past(*k): s for k, s in (shapes | self._outline.states).items()}
        parts = (*self._outline.caches, *self._outline.states)
        self._outputs = [interface.LOGITS, *(interface.present(*part) for part in parts)]
        self._past: list[Any] = []
        self._rotary_length = 0 if self._foreign else rotary_length(self._outline, self.capacity)

    def describe(self) -> dict[str, str]:
        return describe(self.native, self._folder, self._settings)

    def _forward(self, tokens: Integers, mask: Integers, positions: Integers, keep: int) -> Logits:
        self._load(all_positions=keep > 1)
        if keep == 1 or self._gives_all:
            return self._call(tokens, mask, positions)[:, -keep:].astype(np.float32, copy=False)
        return self._one_by_one(tokens, mask, positions, keep)

    def _load(self, all_positions: bool) -> None:
        file, self._gives_all = graph_for(self._foreign, all_positions)
        if file != self._file:
            self.native: Any = None  # one is loaded at a time
            self.native, self._file = load(self._folder / file, self._settings), file
            self._types = {port.name: TYPES[port.type] for port in self.native.get_inputs()}

    def _call(self, tokens: Integers, mask: Integers, positions: Integers) -> Any:
        past = self._past or [np.zeros((len(tokens), *shape)) for shape in self._shapes.values()]
        cached, lead = mask.shape[1] - tokens.shape[1], max(self._rotary_length - mask.shape[1], 0)
        if pins := positions.max() < self._rotary_length - 1:
            # The graph chooses its frequencies by the highest position, which the mask's width
            # must cover. One more column of padding states it, and is then dropped.
            tokens, mask = np.pad(tokens, [(0, 0), (1, 0)]), np.insert(mask, cached, 0, axis=1)
            positions = np.insert(positions, 0, self._rotary_length - 1, axis=1)
            mask = np.pad(mask, [(0, 0), (lead, 0)])
            past = [np.pad(cache, [(0, 0), (0, 0), (lead, 0), (0, 0)]) for cache in past]
        known = {
            interface.INPUT_IDS: tokens,
            interface.ATTENTION_MASK: mask,
            interface.POSITION_IDS: positions,
            interface.USE_CACHE_BRANCH: np.array([bool(self._past)]),
            **dict(zip(self._shapes, past, strict=True)),
        }
        inputs: dict[str, Any] = {
            name: np.ascontiguousarray(known[name], kind) for name, kind in self._types.items()
        }
        start = time.perf_counter()
        logits, *self._past = self.native.run(self._outputs, inputs)
        self._count_call(start)
        if pins:
            self._past = [np.delete(cache[:, :, lead:], cached, axis=2) for cache in self._past]
        return logits

    def _clear_cache(self) -> None:
        self._past = []

    def _crop_cache(self, columns: int, cached: int) -> None:
        self._past = [cache[:, :, :columns] for cache in self._past]
