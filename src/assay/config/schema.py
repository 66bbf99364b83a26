"""The config's keys. Their names are public; docs/configuration.md is the reference."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from assay.config.base import (
    KeyProblem,
    Name,
    Section,
    suggest,
)
from assay.config.devices import RUNTIMES_ON, Device, kind_of
from assay.config.methods import BITS, TRANSFORMS
from assay.config.sections import Answers, Benchmark, Calibration, Cluster, Model, Parity
from assay.config.settings import Settings
from assay.config.variant import DEFAULT_LIMITS, Limits, Variant

MOST_ROWS = 100_000


def _as_model(value: Any) -> Any:
    return {"source": value} if isinstance(value, str) else value


class Config(Section):
    """The config of an llm-assay workflow."""

    models: dict[Name, Annotated[Model, BeforeValidator(_as_model, str | Model)]]
    variants: dict[Name, Variant]
    calibration: Calibration = Calibration()
    parity: Parity = Parity()
    benchmark: Benchmark = Benchmark()
    answers: Answers = Answers()
    cluster: Cluster = Cluster()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for section, names in (("models", self.models), ("variants", self.variants)):
            if not names:
                raise KeyProblem(section, "this section is empty. Name at least one.")
            seen: dict[str, str] = {}
            for name in names:
                if seen.setdefault(name.lower(), name) != name:
                    raise KeyProblem(
                        f"{section}.{name}",
                        f"differs from {seen[name.lower()]} in letter case only, so they would "
                        "share a folder on some disks. Rename one.",
                    )
        for name in self.models:
            if name.lower() == "logs" or name.lower().startswith(("report.", "summary.")):
                raise KeyProblem(f"models.{name}", "results/ uses this name. Choose another.")
            if (reference := self.reference_of(name)) not in self.models:
                raise KeyProblem(
                    f"models.{name}.reference",
                    f"{reference} is not under models. Give the float model an entry of its own, "
                    f"and name that. {suggest(reference, self.models)}",
                )
        for name, variant in self.variants.items():
            for model in variant.models or ():
                if model not in self.models:
                    raise KeyProblem(
                        f"variants.{name}.models",
                        f"{model} is not under models. {suggest(model, self.models)}",
                    )
            if variant.static and variant.static.context < self.parity.length:
                raise KeyProblem(
                    f"variants.{name}.static.context",
                    f"it is shorter than the {self.parity.length} tokens of parity.length, which "
                    "the reference sees whole. Raise the one, or lower the other.",
                )
            if variant.path is not None and len(variant.models or self.models) > 1:
                raise KeyProblem(
                    f"variants.{name}.models",
                    "a ready-made model was made from one model. Name that one here.",
                )
        return self

    @model_validator(mode="after")
    def _on_their_devices(self) -> Self:
        for name, variant in self.variants.items():
            devices = self.devices_of(variant) or self.benchmark.devices
            is_open = variant.precision in BITS and variant.activations is None
            is_own = variant.is_fused_onnx and variant.method not in TRANSFORMS
            if is_open and is_own and set(map(kind_of, devices)) == {"cuda"}:
                self.variants[name] = variant = variant.model_copy(update={"activations": "fp16"})
            for refusal in filter(None, map(variant.refusal, devices)):
                raise KeyProblem(f"variants.{name}.devices", refusal)
        return self

    @model_validator(mode="after")
    def _of_a_size_to_run(self) -> Self:
        """Counted without listing them, so that the refusal is quick."""
        ways = sum(
            len(variant.models or self.models)
            * len(self.devices_of(variant))
            * len(variant.settings.threads or self.benchmark.threads or [None])
            * variant.settings.size
            for variant in self.variants.values()
        )
        if (rows := ways * len(self.benchmark.batch) * len(self.benchmark.sequence)) > MOST_ROWS:
            raise KeyProblem(
                "benchmark",
                f"the models, variants, devices, settings, batches and sequences multiply to "
                f"{rows:,} grid points, and the limit is {MOST_ROWS:,}. Shorten a list, or split "
                "the sweep over several folders.",
            )
        return self

    @property
    def texts(self) -> dict[str, Calibration | Parity]:
        return {"calibration": self.calibration, "parity": self.parity}

    @property
    def may_share_text(self) -> bool:
        """The two built-in texts start from different prompts."""
        return any(section.text is not None for section in self.texts.values())

    def reference_of(self, model: str) -> str:
        return self.models[model].reference or model

    def variants_of(self, model: str) -> dict[str, Variant]:
        return {n: v for n, v in self.variants.items() if v.models is None or model in v.models}

    def devices_of(self, variant: Variant) -> tuple[Device, ...]:
        """Of the shared ones, those that its runtime has."""
        shared = (d for d in self.benchmark.devices if variant.runtime in RUNTIMES_ON[kind_of(d)])
        return variant.devices or tuple(shared)

    def settings_of(self, variant: Variant) -> list[Settings]:
        threads = variant.settings.threads or self.benchmark.threads
        return variant.settings.model_copy(update={"threads": threads}).combinations()

    def limits_of(
        self, variant: Variant, settings: Settings | None = None, model: str | None = None
    ) -> Limits:
        """The defaults for the coarsest precision in use, under the config's, under its own."""
        in_use = [variant.precision, *(settings.precisions if settings else ())]
        in_use += (variant.overrides or {}).values()
        shared = self._shared_limits(max(in_use, key=list(DEFAULT_LIMITS).index))
        if model and self.models[model].reference and variant.precision not in BITS:
            # It carries the quantizer's loss, though its own paths must agree as closely as ever.
            shared = self._shared_limits("int4").overridden_by(Limits(path_kl=shared.path_kl))
        return shared.overridden_by(variant.limits)

    def _shared_limits(self, precision: Any) -> Limits:
        return DEFAULT_LIMITS[precision].overridden_by(self.parity.limits.get(precision))
