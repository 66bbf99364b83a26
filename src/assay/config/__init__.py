"""The user's settings: typed, frozen, and checked once at the edge.

The keys' names are public; docs/configuration.md is the reference.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    create_model,
    model_serializer,
    model_validator,
)

from assay.config.base import KeyProblem, Name, Section, suggest
from assay.config.candidates import candidates
from assay.config.devices import Device, kind_of
from assay.config.goal import Column, Goal, columns_with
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
from assay.config.tasks import TaskSection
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
    "Goal",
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
_TAKEN_NAMES = ("logs", "history", "best.json", "search.yaml")  # within results/


def _as_model(value: Any) -> Any:
    return {"source": value} if isinstance(value, str) else value


def _section(data: dict[Any, Any], name: str) -> Any:
    """As typed."""
    return next((value for key, value in data.items() if str(key).lower() == name), None) or {}


class Config(Section):
    """The config of an llm-assay workflow."""

    models: dict[Name, Annotated[ModelEntry, BeforeValidator(_as_model, str | ModelEntry)]]
    variants: dict[Name, SerializeAsAny[Variant]] = Field(default_factory=dict)
    """With a goal and no variants, the workflow searches for them."""
    tasks: dict[Name, TaskSection] = Field(default_factory=dict)
    goal: Goal | None = None
    calibration: CalibrationSection = CalibrationSection()
    parity: ParitySection = ParitySection()
    benchmark: BenchmarkSection = BenchmarkSection()
    answers: AnswersSection = AnswersSection()
    cluster: ClusterSection = ClusterSection()

    _cores: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _timed_at_the_goal(cls, data: Any) -> Any:
        """The goal's point is the benchmark's too, but for the keys that the benchmark sets."""
        if not isinstance(data, dict):
            return data
        try:
            at = Goal.model_validate(_section(data, "goal")).at.model_dump(exclude_none=True)
        except ValueError:  # which the field will report
            return data
        if not at or not isinstance(grid := _section(data, "benchmark"), dict):
            return data
        given = {str(key).lower() for key, value in grid.items() if value is not None}
        grid = {key: value for key, value in grid.items() if value is not None}
        others = {key: value for key, value in data.items() if str(key).lower() != "benchmark"}
        return others | {"benchmark": grid | {k: v for k, v in at.items() if k not in given}}

    @model_serializer(mode="wrap")
    def _as_given(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {k: v for k, v in dump(self).items() if k != "variants" or not self.is_searched}

    @model_validator(mode="after")
    def _with_candidates(self) -> Self:
        if self.is_searched:
            if self.goal is None:
                raise KeyProblem(
                    "variants", "this key is required. Add it, or a goal to search for."
                )
            if len(self.benchmark.devices) > 1:
                raise KeyProblem("benchmark.devices", "a search is for one device. Keep one.")
            self.variants.update(candidates(self.benchmark.devices[0]))
        return self

    @model_validator(mode="after")
    def _aimed_at_columns(self) -> Self:
        for key, typed, bound in (
            ("best", self.aim.best, None),
            *((f"require.{name}", name, bound) for name, bound in self.aim.require.items()),
        ):
            known = {name.lower(): one for name, one in columns_with(self.tasks).items()}
            if typed not in known:
                raise KeyProblem(
                    f"goal.{key}", f"{typed:.80} is not measured. {suggest(typed, known)}"
                )
            column = known[typed]
            if (
                bound is not None
                and column.is_fraction
                and (bound > 1 or (bound == 1 and not column.is_higher_better))
            ):
                raise KeyProblem(
                    f"goal.{key}", f"it is a fraction. For {bound:g}%, write {bound / 100:g}."
                )
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        sections = {"models": self.models, "variants": self.variants, "tasks": self.tasks}
        for section, names in sections.items():
            if not names and section != "tasks":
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
            if name.lower() in _TAKEN_NAMES or name.lower().startswith(("report.", "summary.")):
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
    def is_searched(self) -> bool:
        """If so, `variants` holds all the candidates."""
        return "variants" not in self.model_fields_set

    @property
    def aim(self) -> Goal:
        """The goal, or the usual one."""
        return self.goal or Goal()

    def column(self, typed: str) -> tuple[str, Column]:
        """One that the goal names, with the letter case that the tables give it."""
        return next(pair for pair in columns_with(self.tasks).items() if pair[0].lower() == typed)

    def goal_point(self, device: str) -> Point:
        grid, at = self.benchmark, self.aim.at
        return Point(
            device=device,
            batch=at.batch or min(grid.batch),
            sequence=at.sequence or min(grid.sequence),
            new_tokens=at.new_tokens or grid.new_tokens,
            warmup=grid.warmup,
            runs=grid.runs,
        )

    @property
    def cores(self) -> int | None:
        """Those that this run gives a timed job. None on a cluster, and outside a run."""
        return self._cores

    def on_cores(self, cores: int | None) -> Self:
        config = self.model_copy()
        config._cores = cores
        return config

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
        variants=(dict[Name, variant], {}),  # type: ignore[valid-type]
    )
    return config.model_json_schema()


def _merged(base: type[Section], members: Iterable[type[Section]], **own: Any) -> type[Section]:
    fields: dict[str, Any] = {key: (one.annotation, one) for key, one in base.model_fields.items()}
    for key, one in (pair for member in members for pair in member.model_fields.items()):
        if key in base.other_keys():
            kind: Any = Annotated[one.annotation, *one.metadata, Field()]
            fields.setdefault(key, (kind | None, Field(None, description=one.description)))
    return create_model(base.__name__, __base__=Section, **fields | own)
