"""Open an ONNX variant in the session that suits its graph and its device."""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from assay.artifact import read_manifest
from assay.config.devices import kind_of
from assay.errors import AssayError
from assay.runtimes import profiling
from assay.runtimes.onnx.run.growing import GrowingCacheSession
from assay.runtimes.onnx.run.loading import describe, load, require_device
from assay.runtimes.onnx.run.on_device import DeviceSession
from assay.runtimes.onnx.run.ranks import RankedSession
from assay.runtimes.onnx.run.shared import OnnxSession
from assay.runtimes.profiling import Span, Step, timed
from assay.runtimes.rolling import RollingSession
from assay.session import Session, SessionSettings


def open_session(folder: Path, settings: SessionSettings) -> Session:
    require_device(settings.device)
    manifest = read_manifest(folder)
    cache = manifest.get("graph", manifest).get("cache", "shared")
    is_on_cuda = kind_of(settings.device) == "cuda"
    if settings.chosen.cuda_graph and not (is_on_cuda and cache == "shared"):
        raise AssayError("cuda_graph needs cuda, and GroupQueryAttention. Leave it out.")
    if ranks := manifest["settings"].get("tensor_parallel"):
        return RankedSession(folder, settings, ranks)
    kinds = {"growing": GrowingCacheSession, "rolling": StaticSession}
    return kinds.get(cache, DeviceSession if is_on_cuda else OnnxSession)(folder, settings)


class StaticSession(RollingSession):
    @property
    def natives(self) -> list[Any]:
        return [self._window, self._step]

    def describe(self) -> dict[str, str]:
        return describe(self._step, self._folder, self._settings) | super().describe()

    def _open(self, graph: Path) -> Any:
        return load(graph, self._settings)

    def _infer(self, native: Any, feed: dict[str, Any]) -> list[Any]:
        return native.run(self._outputs, feed)


_NODE = "_kernel_time"


class Profiler(profiling.Profiler):
    def __init__(self, session: Any) -> None:
        self._session = session
        self._steps: list[tuple[int, Step]] = []  # each with the number of its first call

    def record(self, step: Callable[[], object], times: int) -> list[Step]:
        self._steps += [(self._session.native_calls, timed(step)) for _ in range(times)]
        return [recorded for _, recorded in self._steps[-times:]]

    def _events(self) -> Iterator[dict[str, Any]]:
        """Of each of the session's graphs, on the clock of the one that was loaded first."""
        natives = getattr(self._session, "natives", None) or [self._session.native]
        starts = [native.get_profiling_start_time_ns() // 1000 for native in natives]
        for native, start in zip(natives, starts, strict=True):
            for event in json.loads(Path(native.end_profiling()).read_bytes()):
                yield event | {"ts": event["ts"] + start - min(starts)}

    def finish(self) -> None:
        events = sorted(self._events(), key=lambda event: event["ts"])
        calls = [event["ts"] for event in events if event["name"] == "model_run"]
        if len(calls) < self._session.native_calls:
            raise AssayError(
                "ONNX Runtime's profile is full. Profile a smaller batch, sequence or new_tokens."
            )
        starts = [calls[first] for first, _ in self._steps]
        for event in events:
            # An If's time is that of the nodes in its branch, which are listed too.
            if event["name"].endswith(_NODE) and event["args"]["op_name"] != "If":
                at = bisect_right(starts, event["ts"]) - 1
                name, operator = event["name"].removesuffix(_NODE), event["args"]["op_name"]
                span = Span(name, operator, event["ts"] - starts[at], event["dur"], event["dur"])
                self._steps[at][1].spans.append(span)
