"""Open an OpenVINO variant with the kind of attention that its settings ask for."""

from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from assay.artifact import read_manifest
from assay.config.devices import kind_of
from assay.errors import AssayError
from assay.model import read_outline
from assay.model.architecture import Architecture
from assay.model.outline import Outline
from assay.runtimes import profiling
from assay.runtimes.openvino.graph import pin_frequencies
from assay.runtimes.openvino.run.compiler import Compiler, require_device
from assay.runtimes.openvino.run.paged import PagedSession
from assay.runtimes.openvino.run.stateful import StatefulSession
from assay.runtimes.profiling import Span, Step, timed
from assay.runtimes.rolling import RollingSession
from assay.session import Session, SessionSettings

_PAGED_HEAD_MULTIPLE = 16


def open_session(folder: Path, settings: SessionSettings) -> Session:
    chosen, model = settings.chosen, read_outline(folder)
    if settings.device != "cpu":
        require_device(settings.device)
    if "static" in read_manifest(folder)["settings"]:
        return StaticSession(folder, settings)
    if kind_of(settings.device) == "npu":
        raise AssayError("an NPU needs fixed shapes. Use a variant with static: true.")
    lack = _lack_for_paging(model) if settings.device == "cpu" else "the device cpu"
    if (chosen.paged_attention or chosen.static_step) and lack:
        raise AssayError(
            f"paged attention needs {lack}. Leave paged_attention and static_step out."
        )
    compiler = Compiler(folder, settings)
    pin_frequencies(compiler.model, settings.capacity)
    if lack or chosen.paged_attention is False:
        return StatefulSession(compiler, settings, model)
    return PagedSession(compiler, settings)


def _lack_for_paging(model: Outline) -> str | None:
    if not isinstance(model, Architecture):
        return "a family that is built directly"
    if model.head_dim % _PAGED_HEAD_MULTIPLE:
        return f"a head size that is a multiple of {_PAGED_HEAD_MULTIPLE}, not {model.head_dim}"
    if any(layer.attention.softcap for layer in model.layers):
        return "a model without attn_logit_softcapping"
    return None


class StaticSession(RollingSession):
    def describe(self) -> dict[str, str]:
        return self._described | {"cache_precision": "fp32"} | super().describe()

    def _open(self, graph: Path) -> Any:
        compiler = Compiler(self._folder, self._settings, graph.name)
        request = compiler.compile(compiler.model).create_infer_request()
        self._described = compiler.described
        self.load_times = {k: self.load_times.get(k, 0) + ms for k, ms in compiler.times.items()}
        return request

    def _infer(self, native: Any, feed: dict[str, Any]) -> list[Any]:
        self.request = native
        return list(native.infer(feed, share_inputs=True, share_outputs=True).values())


class Profiler(profiling.Profiler):
    def __init__(self, session: Any) -> None:
        self._session = session
        # By compiled model, of which a session with a static step has two.
        self._calls: Counter[int] = Counter()
        self._totals_us: defaultdict[int, dict[str, float]] = defaultdict(dict)

    def record(self, step: Callable[[], object], times: int) -> list[Step]:
        """Each step gets the phase's mean for each node, with the nodes laid end to end."""
        steps = [timed(step) for _ in range(times)]
        request = self._session.request
        model = id(request) if self._session.describe()["static_step"] == "true" else 0
        self._calls[model] += times
        totals, spans, start = self._totals_us[model], [], 0.0
        for node in request.profiling_info:
            total = node.real_time.total_seconds() * 1e6 * self._calls[model]
            mean = (total - totals.get(node.node_name, 0)) / times
            totals[node.node_name] = total
            if mean > 0:
                spans.append(Span(node.node_name, node.node_type, start, mean, mean))
                start += mean
        for recorded in steps:
            recorded.spans = spans
        return steps
