"""The config's keys. Their names are public; docs/configuration.md is the reference."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from assay.config.base import (
    Amount,
    AnyCase,
    Count,
    KeyProblem,
    Name,
    Section,
    Several,
    Whole,
    each_once,
    suggest,
)
from assay.config.text import user_path

GROUP_SIZES = (16, 32, 64, 128, 256)  # what ONNX Runtime's fast kernels take
BITS = {"int8": 8, "int4": 4}

Runtime = Annotated[Literal["pytorch", "onnxruntime", "openvino"], AnyCase]
Precision = Annotated[Literal["fp32", "fp16", "int8", "int4"], AnyCase]
Activations = Annotated[Literal["fp32", "fp16"], AnyCase]
Method = Annotated[Literal["rtn", "gptq"], AnyCase]
Device = Annotated[Literal["cpu"], AnyCase]

_HUB_ID = re.compile(r"(?!.*(--|\.\.|\.git$))(\w([\w.-]*\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)


class Model(Section):
    source: str
    """A hub id or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""

    @property
    def folder(self) -> Path:
        return user_path(self.source)

    @property
    def is_local(self) -> bool:
        return not _HUB_ID.fullmatch(self.source) or self.folder.is_dir()


class Limits(Section):
    """What a variant may lose. A limit that is left out keeps its default."""

    kl_mean: Amount | None = None
    kl_p99: Amount | None = None
    top1_agreement: Annotated[Amount, Field(le=1)] | None = None
    """A lower limit, as a fraction; all the others are upper limits."""
    perplexity_ratio: Amount | None = None
    max_logit_diff: Amount | None = None
    path_kl: Amount | None = None

    def overridden_by(self, other: Self | None) -> Self:
        return self.model_copy(update=other.model_dump(exclude_none=True)) if other else self


DEFAULT_LIMITS = {
    # At a rare position, two fp32 passes of transformers itself differ by 2e-3 in a logit. So the
    # tight check is the KL: 1e-8 is a typical logit error of about 1e-4.
    "fp32": Limits(kl_mean=1e-8, max_logit_diff=1e-2, path_kl=1e-8),
    "fp16": Limits(kl_mean=1e-3, path_kl=1e-3),
    "int8": Limits(kl_mean=0.02, path_kl=0.02),
    "int4": Limits(kl_mean=1.0, path_kl=0.02),
}


class Recipe(Section):
    """How weights are quantized. Variants with the same recipe share the result."""

    method: Method
    bits: int
    group_size: int | None = None
    symmetric: bool = False
    clip_search: bool = True

    @property
    def name(self) -> str:
        parts = [self.method, f"int{self.bits}"]
        parts += [f"g{self.group_size}"] if self.group_size else []
        parts += ["sym"] if self.symmetric else []
        parts += [] if self.clip_search else ["noclip"]
        return "-".join(parts)


class Variant(Section):
    runtime: Runtime
    precision: Precision
    """The weights' precision."""
    activations: Activations | None = None
    method: Method | None = None
    group_size: Count | None = None
    symmetric: bool | None = None
    clip_search: bool | None = None
    limits: Limits | None = None
    models: Several[str] | None = None
    """The models that this variant applies to; all if left out."""
    devices: Several[Device] | None = None
    """The devices that this variant runs on; those of `benchmark.devices` if left out."""

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.runtime == "pytorch" and self.precision != "fp32":
            raise KeyProblem(
                "precision", "pytorch runs in fp32 only. Use fp32, or onnxruntime or openvino."
            )
        if self.precision not in BITS:
            for key in self._quantizer_keys():
                raise KeyProblem(key, f"{self.precision} is not quantized. Leave {key} out.")
        if self.group_size not in (None, *GROUP_SIZES):
            raise KeyProblem(
                "group_size",
                f"{self.group_size} has no fast kernel. "
                f"Use one of {', '.join(map(str, GROUP_SIZES))}, or leave group_size out.",
            )
        if self.activations == "fp16" and self.precision == "fp32":
            raise KeyProblem(
                "activations", "fp16 would round the fp32 weights too. Leave activations out."
            )
        return self

    def _quantizer_keys(self) -> dict[str, Any]:
        keys = {"method", "group_size", "symmetric", "clip_search"}
        return self.model_dump(include=keys, exclude_none=True)

    @property
    def recipe(self) -> Recipe | None:
        if self.precision not in BITS:
            return None
        defaults = {"method": "rtn", "bits": BITS[self.precision]}
        return Recipe.model_validate(defaults | self._quantizer_keys())

    @property
    def resolved_activations(self) -> Activations:
        is_onnx_fp16 = (self.runtime, self.precision) == ("onnxruntime", "fp16")
        return self.activations or ("fp16" if is_onnx_fp16 else "fp32")


class Calibration(Section):
    text: str | None = None
    """A plain text file. If left out, the model writes its own text."""
    samples: Count = 64
    length: Annotated[Whole, Field(ge=16)] = 256
    """Tokens per sample."""


class Parity(Section):
    text: str | None = None
    """A plain text file. If left out, the model writes its own text."""
    tokens: Count = 2048
    """Rounded up to whole samples."""
    length: Annotated[Whole, Field(ge=16)] = 256
    """Tokens per sample."""
    limits: Annotated[dict[Precision, Limits], BeforeValidator(each_once)] = Field(
        default_factory=dict
    )

    @property
    def samples(self) -> int:
        return -(-self.tokens // self.length)


class Benchmark(Section):
    devices: Several[Device] = ("cpu",)
    batch: Several[Count] = (1, 4)
    sequence: Several[Count] = (32, 512)
    """Prompt lengths in tokens."""
    new_tokens: Annotated[Whole, Field(ge=2)] = 32
    warmup: Whole = 1
    """Untimed runs before the timed ones."""
    runs: Count = 5


class Point(Section):
    """One cell of the benchmark's grid."""

    device: Device
    batch: int
    sequence: int
    new_tokens: int
    warmup: int
    runs: int


def _as_model(value: Any) -> Any:
    return {"source": value} if isinstance(value, str) else value


class Config(Section):
    """The config of an llm-assay workflow."""

    models: dict[Name, Annotated[Model, BeforeValidator(_as_model, str | Model)]]
    variants: dict[Name, Variant]
    calibration: Calibration = Calibration()
    parity: Parity = Parity()
    benchmark: Benchmark = Benchmark()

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
        for name, variant in self.variants.items():
            for model in variant.models or ():
                if model not in self.models:
                    raise KeyProblem(
                        f"variants.{name}.models",
                        f"{model} is not under models. {suggest(model, self.models)}",
                    )
        return self

    def variants_of(self, model: str) -> dict[str, Variant]:
        return {n: v for n, v in self.variants.items() if v.models is None or model in v.models}

    def devices_of(self, variant: Variant) -> tuple[Device, ...]:
        return variant.devices or self.benchmark.devices

    def limits_of(self, variant: Variant) -> Limits:
        """The defaults for the variant's precision, under the config's, under its own."""
        defaults = DEFAULT_LIMITS[variant.precision]
        return defaults.overridden_by(self.parity.limits.get(variant.precision)).overridden_by(
            variant.limits
        )
