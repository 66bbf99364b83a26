"""Where each job runs: its threads, its GPUs, its environment, and on a cluster its group."""

from collections.abc import Callable
from typing import Any

from assay import HOME
from assay.config import Config, Recipe
from assay.config.devices import index_of, kind_of
from assay.gpus import visible
from assay.measure.machine import usable_cores
from assay.workflow.cores import WHOLE_MACHINE
from assay.workflow.engine import Engine
from assay.workflow.needs import Needs

Rule = Callable[[Any], Any]  # of a job's wildcards

# On a cluster, whose nodes the submit host says nothing of: up to so many weights, so many threads.
_THREADS = ((1e9, 4), (4e9, 8), (float("inf"), 16))


class Placement:
    """A `kind` is one of `Needs`."""

    def __init__(
        self, config: Config, recipes: dict[str, Recipe], needs: Needs, engine: Engine
    ) -> None:
        self._config, self._recipes, self._needs, self._engine = config, recipes, needs, engine
        self.deploys_itself = True  # or else --sdm conda is for other tools' rules alone
        self._threads_of = {
            (name, one.id): one.threads
            for name, variant in config.variants.items()
            for one in config.settings_of(variant)
        }

    def __call__(self, kind: str) -> dict[str, Any]:
        """A rule's resources."""
        placed = {"gpu": lambda w: self._gpus(kind, w), "device": lambda w: self._device(kind, w)}
        placed["submitted"] = lambda _: int(self._engine.is_on_cluster)
        if kind == "trial":
            placed["machine"] = self._timed_share
            placed["slurm_extra"] = lambda _: "--exclusive"
        return self._needs(kind) | placed

    def threads(self, wildcards: Any) -> int:
        if self._engine.is_on_cluster:
            chosen = self._threads_of.get((wildcards.get("variant"), wildcards.get("settings")))
            weights = self._needs.weights(wildcards.model)
            usual = next(threads for most, threads in _THREADS if weights < most)
            return int(min(chosen or usual, self._needs.largest.cpus))
        if kind_of(wildcards.get("device", "cpu")) == "cuda":
            return max(1, usable_cores() // max(1, len(visible())))
        return usable_cores()

    def environment(self, kind: str) -> Rule:
        def of(wildcards: Any) -> str | None:
            device = kind_of(self._device(kind, wildcards))
            if not self.deploys_itself or device in ("rocm", "migraphx", "directml"):
                return None  # those builds of ONNX Runtime go with the user's drivers
            return str(HOME / "envs" / ("cuda.yaml" if device in ("cuda", "auto") else "cpu.yaml"))

        return of

    def group(self, wildcards: Any) -> str:
        """A group starts when all its inputs are there, so none spans two variants."""
        names = wildcards.model, wildcards.variant, wildcards.device.replace(":", "")
        self._engine.group_by(name := "-".join(names), self._config.cluster.points_per_job)
        return name

    @property
    def texts_are_local(self) -> bool:
        """Whether that rule may download."""
        texts = (section.text or "" for section in self._config.texts.values())
        is_on_hub = any(text.lower().startswith("hf://") for text in texts)
        return is_on_hub and self._config.cluster.download_on_submit_host

    def _device(self, kind: str, wildcards: Any) -> str:
        """`auto` stands for a GPU that is there, but that the job's torch may be unable to use."""
        recipe = self._recipes[wildcards.recipe] if kind == "quantize" else None
        if recipe and recipe.is_calibrated and recipe.method != "gptqmodel":
            asked = self._config.calibration.device
        elif kind == "reference":
            asked = self._config.parity.reference_device
        else:
            return wildcards.get("device", "cpu")
        return "cpu" if asked == "auto" and not self._has_gpus() else asked

    def _has_gpus(self) -> bool:
        if not self._engine.is_on_cluster:
            return bool(visible())
        config = self._config
        devices = (d for variant in config.variants.values() for d in config.devices_of(variant))
        return "cuda" in map(kind_of, devices)

    def _gpus(self, kind: str, wildcards: Any) -> int:
        device = self._device(kind, wildcards)
        if self._engine.is_on_cluster and kind_of(device) not in ("cpu", "npu"):
            return index_of(device) + self._ranks(wildcards)  # it sees only those that it is given
        return self._ranks(wildcards) if kind_of(device) in ("cuda", "auto") else 0

    def _ranks(self, wildcards: Any) -> int:
        return self._config.variants[name].ranks if (name := wildcards.get("variant")) else 1

    def _timed_share(self, wildcards: Any) -> int:
        """A point on a GPU leaves room for one on each other GPU."""
        if self._engine.is_on_cluster or kind_of(wildcards.device) != "cuda":
            return WHOLE_MACHINE
        return min(WHOLE_MACHINE * self._ranks(wildcards) // max(1, len(visible())), WHOLE_MACHINE)
