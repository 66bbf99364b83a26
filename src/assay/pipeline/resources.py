"""What each job asks Snakemake for: threads, GPUs, memory, disk, time and an environment.

A stage states its `Work`, and one model turns that into a request. The request is an estimate
with a margin; on a cluster, each further attempt has twice the memory and the time. Snakemake asks
again once a job's inputs exist.
"""

import math
from contextlib import suppress
from functools import cache
from pathlib import Path

from assay import layout
from assay.config import Config
from assay.config.devices import index_of, kind_of
from assay.errors import AssayError
from assay.gpus import visible
from assay.measure.machine import usable_cores
from assay.model import foreseen, guessed_weights, read_outline
from assay.model.outline import Outline
from assay.pipeline import Stage, Work
from assay.pipeline.slurm import Node
from assay.pipeline.stages.measurements import Benchmark
from assay.pipeline.stages.weights import ENVIRONMENTS, OutsideTool
from assay.sources.files import weight_files
from assay.sources.lineage import local_base

WHOLE_MACHINE = 100  # of the resource `machine`

_MB = 1e6
_LIBRARIES_MB, _CUDA_MB, _FILES_MB = 1000, 3000, 100  # whatever the model's size
_MARGIN = 2.5  # over what a job is known to hold: runtimes repack weights, allocators round up
# Minutes. A job reads its model once, and then computes. Both are for a billion weights.
_START, _READING, _TOKEN = 5, 5, 0.001
_CUDA_GAIN = 100
_SMALL = 5e8  # weights
_TURNS = 4  # of each contender in a race, whose later rounds have a time budget
# On a cluster, whose nodes the submit host says nothing of: up to so many weights, so many threads.
_THREADS = ((1e9, 4), (4e9, 8), (math.inf, 16))


class Resources:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.largest: Node | None = None  # of the cluster, if the jobs go to one
        self.fetched: dict[str, Path] = {}  # the configs of models that are yet to be downloaded
        self.deploys_itself = True  # or else --sdm conda is for other tools' rules alone
        self._outlines: dict[str, Outline] = {}
        self._local_base = cache(lambda model: local_base(config.models[model]))

    def threads(self, job: Stage) -> int:
        if job.threads:
            return job.threads
        if self.largest and (parts := job.parts()):
            return max(map(self.threads, parts))
        if self.largest and "model" in job.wildcards:
            usual = next(n for most, n in _THREADS if self.weights(job.model) < most)
            chosen = job.chosen.threads if isinstance(job, Benchmark) else None
            return int(min(chosen or usual, self.largest.cpus))
        if kind_of(job.wildcards.get("device", "cpu")) == "cuda":
            return max(1, usable_cores() // max(1, len(visible())))
        if job.is_half_serial and 0 < self.weights(job.model) < _SMALL:
            return max(1, (self._config.cores or usable_cores()) // 2)
        return usable_cores()

    def machine(self, job: Stage, threads: int) -> int:
        """Its share. That is never zero, so that nothing runs beside a job that takes it all."""
        if not job.is_timed:
            return min(max(1, WHOLE_MACHINE * threads // usable_cores()), WHOLE_MACHINE)
        if self.largest or kind_of(job.device) != "cuda":
            return WHOLE_MACHINE
        # A point on a GPU leaves room for one on each other GPU.
        return min(WHOLE_MACHINE * job.gpus // max(1, len(visible())), WHOLE_MACHINE)

    def device(self, job: Stage) -> str:
        return "cpu" if job.device == "auto" and not self._has_gpus() else job.device

    def gpus(self, job: Stage) -> int:
        device = self.device(job)
        if self.largest and kind_of(device) not in ("cpu", "npu"):
            return index_of(device) + job.gpus  # it sees only those that it is given
        return job.gpus if kind_of(device) in ("cuda", "auto") else 0

    def environment(self, job: Stage) -> str | None:
        if isinstance(job, OutsideTool):
            return str(job.environment)
        device = kind_of(self.device(job))
        if not self.deploys_itself or device in ("rocm", "migraphx", "directml"):
            return None  # those builds of ONNX Runtime go with the user's drivers
        return str(ENVIRONMENTS / ("cuda.yaml" if device in ("cuda", "auto") else "cpu.yaml"))

    def memory_mb(self, job: Stage, attempt: int = 1) -> int:
        libraries = _LIBRARIES_MB + _CUDA_MB * (job.gpus if self.gpus(job) else 0)
        wanted = math.ceil(libraries + _MARGIN * self.work(job).held_bytes / _MB) << (attempt - 1)
        return int(min(wanted, self.largest.memory_mb)) if self.largest else wanted

    def disk_mb(self, job: Stage) -> int:
        return math.ceil(_FILES_MB + self.work(job).written_bytes / _MB)

    def minutes(self, job: Stage, attempt: int = 1) -> int:
        if parts := job.parts():
            return sum(self.minutes(part, attempt) for part in parts) * _TURNS
        work, threads = self.work(job), self.threads(job)
        if job.is_timed and self.largest and work.held_bytes > self.largest.memory_mb * _MB:
            work = Work()  # it will be skipped
        gain = _CUDA_GAIN if kind_of(job.device) == "cuda" else math.sqrt(max(1, threads / 4))
        billions = self.weights(job.model) / 1e9 if any(work) else 0
        # A group's time is the sum of its points'.
        is_quick = isinstance(job, Benchmark) and not job.chosen.compile
        start, reading = (1, 1) if is_quick else (_START, _READING)
        return math.ceil(start + billions * (reading + work.tokens * _TOKEN / gain)) << (
            attempt - 1
        )

    def work(self, job: Stage) -> Work:
        if parts := list(map(self.work, job.parts())):
            return Work(max(one.held_bytes for one in parts), 0, sum(one.tokens for one in parts))
        if "model" not in job.wildcards:
            return Work()
        if outline := self._outline(job.model):
            return job.work(outline)
        weights = self.weights(job.model)  # a guess, until transformers has loaded it
        return Work(2 * weights, 4 * weights)

    def _has_gpus(self) -> bool:
        if not self.largest:
            return bool(visible())
        config = self._config
        devices = (d for variant in config.variants.values() for d in config.devices_of(variant))
        return "cuda" in map(kind_of, devices)

    def _outline(self, model: str) -> Outline | None:
        with suppress(AssayError, OSError):
            if model in self._outlines:
                return self._outlines[model]
            folder = self._local_base(model) or self.fetched.get(model)
            if folder and (outline := foreseen(folder)):
                return self._outlines.setdefault(model, outline)
            return read_outline(Path(layout.SOURCE.format(model=model)))
        return None

    def weights(self, model: str) -> int:
        """0 while nothing is known of it."""
        if outline := self._outline(model):
            return outline.parameters
        with suppress(AssayError, OSError, KeyError):
            if folder := self._local_base(model):
                return sum((folder / name).stat().st_size for name in weight_files(folder)) // 2
            return guessed_weights(self.fetched[model])
        return 0
