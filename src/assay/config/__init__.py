"""The user's settings: typed, frozen, and checked once at the edge.

The keys' names are public; docs/configuration.md is the reference.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, create_model, model_validator

from assay.config.base import KeyProblem, Name, Section, suggest
from assay.config.devices import Device, kind_of
from assay.config.registry import methods, runtimes
from assay.config.sections import (
    AnswersSection,
    BenchmarkSection,
    CalibrationSection,
    ClusterSection,
    ModelEntry,
    ParitySection,
    Point,
)
from assay.config.settings import Settings, Sweep
from assay.config.variant import (
    BITS,
    DEFAULT_LIMITS,
    GROUP_SIZES,
    Limits,
    Recipe,
    Transform,
    Variant,
    coarsest,
)

__all__ = [
    "BITS",
    "GROUP_SIZES",
    "Config",
    "Limits",
    "ModelEntry",
    "ParitySection",
    "Point",
    "Recipe",
    "Settings",
    "Transform",
    "Variant",
]

MOST_ROWS = 100_000


def _as_model(value: Any) -> Any:
    return {"source": value} if isinstance(value, str) else value


class Config(Section):
    """The config of an llm-assay workflow."""

    models: dict[Name, Annotated[ModelEntry, BeforeValidator(_as_model, str | ModelEntry)]]
    variants: dict[Name, SerializeAsAny[Variant]]
    calibration: CalibrationSection = CalibrationSection()
    parity: ParitySection = ParitySection()
    benchmark: BenchmarkSection = BenchmarkSection()
    answers: AnswersSection = AnswersSection()
    cluster: ClusterSection = ClusterSection()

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
            if problem := variant.problem_with(self.parity):
                raise KeyProblem(f"variants.{name}.{problem.key}", str(problem))
            if any(variant.settings.speculate or ()) and self.benchmark.prompt == "synthetic":
                raise KeyProblem(
                    f"variants.{name}.settings.speculate",
                    "its speed depends on the text, and random tokens are none. "
                    "Name a file of your own prompts in benchmark.prompt.",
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
            self.variants[name] = variant = variant.fitted_to(devices)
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
    def texts(self) -> dict[str, CalibrationSection | ParitySection]:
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
        kinds = runtimes()[variant.runtime].devices
        return variant.devices or tuple(d for d in self.benchmark.devices if kind_of(d) in kinds)

    def settings_of(self, variant: Variant) -> list[Settings]:
        threads = variant.settings.threads or self.benchmark.threads
        return variant.settings.model_copy(update={"threads": threads}).combinations()

    def limits_of(self, variant: Variant, settings: Settings, model: str) -> Limits:
        """The defaults for the coarsest precision in use, under the config's, under its own."""
        shared = self._shared_limits(variant, coarsest(variant.precisions(settings)))
        if self.models[model].reference and variant.precision not in BITS:
            # It carries the quantizer's loss, though its own paths must agree as closely as ever.
            paths = Limits(path_kl=shared.path_kl)
            shared = self._shared_limits(variant, "int4").overridden_by(paths)
        return shared.overridden_by(variant.limits)

    def _shared_limits(self, variant: Variant, precision: Any) -> Limits:
        own = runtimes()[variant.runtime].limits.get(precision)
        defaults = DEFAULT_LIMITS[precision].overridden_by(own)
        return defaults.overridden_by(self.parity.limits.get(precision))


def json_schema() -> dict[str, Any]:
    """For editors. A variant has the keys of every runtime and every method here."""
    variants = list(Variant.members().values())
    sweep = _merged(Sweep, Sweep.members().values())
    variant = _merged(
        Variant,
        [*variants, *methods().values()],
        runtime=Literal[*runtimes()],
        method=(Literal[*methods()] | None, None),
        settings=(sweep, {}),
    )
    config = create_model(
        "Config",
        __base__=Config,
        __doc__=Config.__doc__,
        variants=dict[Name, variant],  # type: ignore[valid-type]
    )
    return config.model_json_schema()


def _merged(base: type[Section], members: Iterable[type[Section]], **own: Any) -> type[Section]:
    fields: dict[str, Any] = {key: (one.annotation, one) for key, one in base.model_fields.items()}
    for key, one in (pair for member in members for pair in member.model_fields.items()):
        if key in base.other_keys():
            kind: Any = Annotated[one.annotation, *one.metadata, Field()]
            fields.setdefault(key, (kind | None, Field(None, description=one.description)))
    return create_model(base.__name__, __base__=Section, **fields | own)
