"""A variant in llm-assay's own session and token loop."""

import time
from typing import Any

from assay.artifact import versions
from assay.config import Settings
from assay.generate.loop import generate
from assay.runtimes import open_session, runtime_of
from assay.session import SessionSettings
from comparison.engines import Generated, Rows, Setup


class Engine:
    def __init__(self, setup: Setup) -> None:
        settings = SessionSettings("cpu", setup.threads, setup.capacity, Settings(**setup.options))
        runtime_of(setup.folder).import_session()
        start = time.perf_counter()
        self._session = open_session(setup.folder, settings)
        self.load_s = time.perf_counter() - start
        self._session.prepare(setup.batch, setup.capacity)  # as the peers have their caches
        self.versions = versions(runtime_of(setup.folder).libraries)
        if chosen := self._session.describe().get("instruction_set"):
            self.versions["instruction set"] = chosen

    def generate(self, prompts: Rows, new_tokens: int) -> Generated:
        self._session.reset()
        steps = generate(self._session, prompts)
        start = time.perf_counter()
        columns = [next(steps)]
        first = time.perf_counter()
        columns += [next(steps) for _ in range(new_tokens - 1)]
        end = time.perf_counter()
        rows = list(map(list, zip(*columns, strict=True)))
        return Generated(first - start, end - first, rows)

    def logits(self, row: list[int]) -> Any:
        self._session.reset()
        return self._session.feed_all([row])[0]
