"""The memory, the disk space and the time that each rule declares, from the model's size.

Memory is what the kernel cannot take back, so mapped files are left out. The factors are above the
peaks that were measured from 124M to 7B weights. Snakemake asks again once a job's inputs exist.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from assay import layout
from assay.artifact import MANIFEST
from assay.config import Config, Recipe, Variant
from assay.config.devices import kind_of
from assay.errors import AssayError
from assay.measure.memory import BYTES, sampling_batch
from assay.model import foreseen, guessed_weights, read_outline
from assay.model.outline import Outline, Traced
from assay.sources.files import weight_files
from assay.sources.lineage import ADAPTER_CONFIG, local_base
from assay.workflow.durations import minutes
from assay.workflow.slurm import Node
from assay.workflow.specs import SAMPLER

MB = 1e6
_PYTHON, _TORCH, _FILES = 500 * MB, 1000 * MB, 100 * MB  # whatever the model's size
_CUDA = 3000 * MB  # of the host, for its libraries; a guess
# Bytes per weight in a loaded model. Both runtimes repack, and ONNX Runtime widens fp16.
_LOADED = {
    "pytorch": {"fp32": 6.0, "bf16": 4.0, "fp16": 4.0},
    "onnxruntime": {"fp32": 6.0, "fp16": 9.0, "int8": 1.5, "int4": 1.25},
    "openvino": {"fp32": 6.0, "fp16": 4.0, "int8": 2.0, "int4": 1.25},
}
_REWRITTEN = 24.0  # the same in a library that holds the whole float graph
_STORED = BYTES | {"int8": 1.2, "int4": 0.7}  # with scales and zero points in the smallest groups


class Need(NamedTuple):
    memory: float  # bytes
    disk: float = _FILES


@dataclass(frozen=True)
class _Sizes:
    """Counts of values."""

    outline: Outline
    weights: int
    layer: int  # the largest
    table: int

    @classmethod
    def of(cls, outline: Outline) -> "_Sizes":
        parts = [sum(m.outputs * m.inputs for m in part) for part in outline.parts]
        return cls(
            outline, outline.parameters, max(parts[: -len(outline.tables)], default=0), parts[-1]
        )

    def activations(self, rows: int, length: int) -> int:
        """Of one call, with attention's scores at up to 64 heads."""
        return rows * length * (4 * self.outline.widest + 64 * length)


class Needs:
    """A method for each kind of rule, which takes the model's sizes and the job's wildcards."""

    def __init__(self, config: Config, recipes: dict[str, Recipe]) -> None:
        self._config, self._recipes = config, recipes
        self.fetched: dict[str, Path] = {}  # the configs of models that are yet to be downloaded
        self.largest = Node()  # of the cluster
        self._foreseen = cache(foreseen)
        self._local_base = cache(lambda name: local_base(config.models[name]))
        self._known: dict[tuple[Path, int], _Sizes] = {}

    def __call__(self, kind: str) -> dict[str, Callable[..., int]]:
        """A rule's resources. Each further attempt has twice the memory and the time."""

        def mem_mb(wildcards: Any, attempt: int = 1) -> int:
            wanted = math.ceil(self._need(kind, wildcards).memory / MB) << (attempt - 1)
            return int(min(wanted, self.largest.memory_mb))

        def disk_mb(wildcards: Any) -> int:
            return math.ceil(self._need(kind, wildcards).disk / MB)

        def runtime(wildcards: Any, attempt: int = 1, threads: int = 1) -> int:
            is_quick = kind == "small" or (kind == "trial" and self._is_not_timed(wildcards))
            weights = 0 if is_quick else self.weights(wildcards.model)
            usual = minutes(kind, weights, self._config, self._recipes, wildcards, threads)
            return usual << (attempt - 1)

        return {"mem_mb": mem_mb, "disk_mb": disk_mb, "runtime": runtime}

    def weights(self, model: str) -> int:
        """0 while nothing is known of it."""
        return sizes.weights if (sizes := self._sizes(model)) else self._stored_bytes(model) // 2

    def _need(self, kind: str, wildcards: Any) -> Need:
        if kind == "small":
            return Need(_TORCH)
        sizes = self._sizes(wildcards.model)
        if kind == "download" and (sizes is None or isinstance(sizes.outline, Traced)):
            # transformers loads it, and may copy its weights. An adapter makes them fp32.
            model = self._config.models[wildcards.model]
            is_adapter = model.base or (model.folder / ADAPTER_CONFIG).exists()
            stored = self._stored_bytes(wildcards.model) * (2 if is_adapter else 1)
            return Need(2 * _TORCH + stored, _FILES + stored)
        return getattr(self, kind)(sizes, wildcards) if sizes else Need(_TORCH)

    def download(self, sizes: _Sizes, wildcards: Any) -> Need:
        """Its config does not show whether the weights are written again, as an adapter's are."""
        copies = 1 if self._local_base(wildcards.model) else 2
        memory = _TORCH + 12 * max(sizes.layer, sizes.table)
        return Need(memory, _FILES + copies * 4 * sizes.weights)

    def graph(self, sizes: _Sizes, _: Any) -> Need:
        if isinstance(sizes.outline, Traced):
            return Need(_TORCH + 4 * MB * len(sizes.outline.matrices))
        return Need(_PYTHON)

    def texts(self, sizes: _Sizes, wildcards: Any) -> Need:
        section = self._config.texts[wildcards.purpose]
        if section.text is not None:
            return Need(_TORCH)
        rows = min(sampling_batch(sizes.outline, section.length), section.samples)
        cache = 4 * rows * sizes.outline.cached(section.length)
        copies = 3 if isinstance(sizes.outline, Traced) else 1  # each step may copy its cache
        memory = _TORCH + _LOADED["onnxruntime"]["int8"] * sizes.weights + copies * cache
        return Need(memory, _FILES + _STORED[f"int{SAMPLER.bits}"] * sizes.weights)

    def quantize(self, sizes: _Sizes, wildcards: Any) -> Need:
        recipe, outline = self._recipes[wildcards.recipe], sizes.outline
        disk = (
            _FILES + _STORED["fp16" if _is_mixed(recipe) else f"int{recipe.bits}"] * sizes.weights
        )
        if not recipe.is_calibrated or recipe.method == "gptqmodel":
            return Need(_PYTHON + 8 * max(sizes.layer, sizes.table), disk)
        text = self._config.calibration
        hidden = text.samples * text.length * outline.embedding.inputs
        working = max(10 * outline.widest**2 + 3 * sizes.layer, 4 * sizes.table)
        memory = _TORCH + 4 * (working + 4 * hidden + 4096 * outline.vocabulary)
        return Need(memory, disk + (8 * sizes.weights if recipe.start else 0))

    def outside(self, sizes: _Sizes, _: Any) -> Need:
        """optimum and gptqmodel."""
        return Need(2 * _TORCH + _REWRITTEN * sizes.weights, _FILES + 8 * sizes.weights)

    def gptq_checkpoint(self, sizes: _Sizes, _: Any) -> Need:
        return Need(_PYTHON + 16 * max(sizes.layer, sizes.table), _FILES + 2 * sizes.weights)

    def variant(self, sizes: _Sizes, wildcards: Any) -> Need:
        variant = self._config.variants[wildcards.variant]
        if variant.transform:
            return Need(_TORCH + _REWRITTEN * sizes.weights, _FILES + 8 * sizes.weights)
        copies = 2 if variant.runtime == "openvino" else 1  # its constants wait in a file
        stored = _STORED["fp16" if _is_mixed(variant) else variant.precision]
        disk = _FILES + copies * stored * sizes.weights
        return Need(_TORCH + 12 * max(sizes.layer, sizes.table), disk)

    def reference(self, sizes: _Sizes, _: Any) -> Need:
        text, outline = self._config.parity, sizes.outline
        tokens, at_once = text.samples * text.length, max(1, 1024 // text.length)
        values = 2 * (sizes.layer + sizes.table) + tokens * outline.embedding.inputs
        values += (
            sizes.activations(at_once, text.length) + 2 * at_once * text.length * outline.vocabulary
        )
        return Need(_TORCH + 4 * values, _FILES + 4 * tokens * outline.vocabulary)

    def parity(self, sizes: _Sizes, wildcards: Any) -> Need:
        length = self._config.parity.length
        logits = 4 * 3 * length * sizes.outline.vocabulary
        return Need(self._session(sizes, wildcards, 4, length).memory + logits)

    def trial(self, sizes: _Sizes, wildcards: Any) -> Need:
        length = int(wildcards.sequence) + self._config.benchmark.new_tokens
        if self._is_skipped(wildcards):
            return Need(_PYTHON)
        return self._session(sizes, wildcards, int(wildcards.batch), length)

    def _is_skipped(self, point: Any) -> bool:
        """The last new token is never fed, so it takes no place in the context."""
        length = int(point.sequence) + self._config.benchmark.new_tokens - 1
        return (sizes := self._sizes(point.model)) is not None and length > sizes.outline.context

    def _is_not_timed(self, point: Any) -> bool:
        """Also if its cache fits no node, even at a byte a value."""
        sizes = self._sizes(point.model)
        least = int(point.batch) * sizes.outline.cached(int(point.sequence)) if sizes else 0
        return self._is_skipped(point) or least > self.largest.memory_mb * MB

    def _session(self, sizes: _Sizes, wildcards: Any, rows: int, length: int) -> Need:
        variant = self._config.variants[wildcards.variant]
        loaded = _LOADED[variant.runtime]["int8" if _is_mixed(variant) else variant.precision]
        if variant.static:  # two graphs are loaded, and the cache is whole from the start
            loaded, length = 2 * loaded, variant.static.context
        values = 2 * rows * sizes.outline.cached(length) + sizes.activations(rows, length)
        libraries = _TORCH
        if kind_of(wildcards.device) == "cuda":  # the weights pass through the host
            libraries = variant.ranks * (_TORCH + _CUDA)
            is_fused = variant.is_fused_onnx and not isinstance(sizes.outline, Traced)
            if is_fused or variant.runtime == "pytorch":  # no other keeps its cache there
                one_layer = sizes.outline.cached(length) // max(1, len(sizes.outline.caches) // 2)
                values = rows * (one_layer + sizes.outline.vocabulary)
        return Need(libraries + loaded * sizes.weights + 4 * values)

    def _stored_bytes(self, name: str) -> int:
        """Of a model on a hub, only as far as its config tells."""
        try:
            if folder := self._local_base(name):
                return sum((folder / file).stat().st_size for file in weight_files(folder))
            return 4 * guessed_weights(self.fetched[name])
        except (AssayError, OSError, KeyError):
            return 0

    def _sizes(self, name: str) -> _Sizes | None:
        source = Path(layout.SOURCE.format(model=name))
        try:
            folder = self._local_base(name) or self.fetched.get(name)
            architecture = self._foreseen(folder) if folder else None
            if folder and architecture:
                key = folder, 0
            else:
                key = source, (source / MANIFEST).stat().st_mtime_ns
            if key not in self._known:
                self._known[key] = _Sizes.of(architecture or read_outline(source))
        except (AssayError, OSError):
            return None
        return self._known[key]


def _is_mixed(keys: Variant | Recipe) -> bool:
    return bool(keys.overrides or keys.bits_per_weight)
