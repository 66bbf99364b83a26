"""A variant: its runtime and precision, the route by which it is made, and what it may lose."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from assay.config.base import Amount, AnyCase, Count, KeyProblem, Section, Several, Whole
from assay.config.devices import RUNTIMES_ON, Device, kind_of
from assay.config.methods import (
    BITS,
    GROUP_SIZES,
    KEYS,
    SCOPES,
    TRANSFORMS,
    Method,
    Override,
    Recipe,
    Transform,
)
from assay.config.settings import Sweep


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


# A variant that is past one of these is another model, whatever its precision.
_ANY = Limits(kl_mean=0.6, top1_agreement=0.5)
_OWN = {
    # At a rare position, two fp32 passes of transformers itself differ by 2e-3 in a logit. So the
    # tight check is the KL: 1e-8 is a typical logit error of about 1e-4.
    "fp32": Limits(kl_mean=1e-8, max_logit_diff=1e-2, path_kl=1e-8),
    "fp16": Limits(kl_mean=1e-3, path_kl=1e-3),
    "bf16": Limits(kl_mean=0.02, path_kl=0.02),
    "int8": Limits(kl_mean=0.02, path_kl=0.02),
    "int4": Limits(path_kl=0.02),
}
# From the finest precision to the coarsest.
DEFAULT_LIMITS = {precision: _ANY.overridden_by(own) for precision, own in _OWN.items()}


SINKS = 4  # the first tokens, which a rolling cache keeps: models lean on them whatever they are


class Static(Section):
    context: Annotated[Whole, Field(ge=16)] = 1024
    """The tokens that the cache holds."""
    window: Count = 128
    """The prompt tokens that one call takes."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.window > self.context - SINKS:
            raise KeyProblem(
                "window",
                f"{self.window} tokens do not fit a context of {self.context}, which keeps its "
                f"first {SINKS}. Use {self.context - SINKS} or less, or a larger context.",
            )
        return self


def _switched(value: Any) -> Any:
    """`true` stands for the defaults."""
    switch = str(value).lower() if isinstance(value, bool | str) else None
    return {} if switch == "true" else None if switch == "false" else value


OptionalStatic = Annotated[Static | None, BeforeValidator(_switched, Static | bool | None)]


Runtime = Annotated[Literal["pytorch", "onnxruntime", "openvino"], AnyCase]
Precision = Annotated[Literal["fp32", "bf16", "fp16", "int8", "int4"], AnyCase]
Activations = Annotated[Literal["fp32", "fp16"], AnyCase]
Fraction = Annotated[Amount, Field(le=1)]
Exporter = Annotated[Literal["assay", "optimum"], AnyCase]


def _without_nulls(value: Any) -> Any:
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


class Variant(Section):
    runtime: Runtime
    precision: Precision
    """The weights' precision."""
    activations: Activations | None = None
    method: Method | None = None
    group_size: Count | None = None
    symmetric: bool | None = None
    clip_search: bool | None = None
    bits_per_weight: Amount | None = None
    """A size budget for int4, which gives 8 bits to the matrices that need them most."""
    overrides: Annotated[dict[str, Override], BeforeValidator(_without_nulls)] | None = None
    """Patterns of matrices' names, each with the precision that those matrices get."""
    steps: Count | None = None
    """distill: training steps, of about 1,024 tokens each."""
    ratio: Fraction | None = None
    """nncf: the share of the weights in 4 bits."""
    awq: bool | None = None
    scale_estimation: bool | None = None
    per_channel: bool | None = None
    reduce_range: bool | None = None
    embedding: bool | None = None
    """nncf and dynamic: give the embedding the variant's precision too."""
    alpha: Fraction | None = None
    """smoothquant: how much of the activations' range moves into the weights."""
    exporter: Exporter | None = None
    path: str | None = None
    """A ready-made ONNX or OpenVINO model from another tool: its folder, or its graph file."""
    static: OptionalStatic = None
    """Fixed shapes and standard operators, for NPUs and other compilers."""
    portable: bool | None = None
    """onnxruntime: dynamic shapes and standard operators only."""
    tensor_parallel: Annotated[Count, Field(le=64)] | None = None
    """onnxruntime: split each layer over this many GPUs."""
    settings: Sweep = Sweep()
    limits: Limits | None = None
    models: Several[str] | None = None
    """The models that this variant applies to; all if left out."""
    devices: Several[Device] | None = None
    """The devices that this variant runs on; those of `benchmark.devices` if left out."""

    @model_validator(mode="after")
    def _supported(self) -> Self:
        check_variant(self)
        return self

    def refusal(self, device: str) -> str | None:
        """Why it cannot run there, with the remedy."""
        kind = kind_of(device)
        if self.runtime not in RUNTIMES_ON[kind]:
            own = [name for name, runtimes in RUNTIMES_ON.items() if self.runtime in runtimes]
            return f"{self.runtime} does not run on {kind}. Use {', '.join(own)}."
        if self.ranks > 1 and device != "cuda":
            return "tensor_parallel takes any free GPUs. Give the variant devices: [cuda]."
        if kind == "npu" and not self.static:
            return "an NPU needs fixed shapes. Add static: true."
        if kind == "cuda" and self.method in TRANSFORMS:
            return f"{self.method} gives operators for a CPU. Give the variant devices: [cpu]."
        if kind == "cuda" and self.is_fused_onnx and self.resolved_activations != "fp16":
            return (
                "ONNX Runtime's attention on cuda computes in fp16. Use precision fp16, or int8 or "
                "int4 with activations: fp16; and another variant for the CPU, with devices: [cpu]."
            )
        return None

    def quantizer_keys(self) -> dict[str, Any]:
        return self.model_dump(include={"method", *KEYS}, exclude_none=True)

    @property
    def route(self) -> str:
        """What makes its graph: `assay`, `optimum` or `ready-made`."""
        return "ready-made" if self.path is not None else self.exporter or "assay"

    @property
    def is_standard(self) -> bool:
        """Whether its graph has standard ONNX operators only."""
        return bool(self.static or self.portable)

    @property
    def is_fused_onnx(self) -> bool:
        return (self.runtime, self.route) == ("onnxruntime", "assay") and not self.is_standard

    @property
    def writes_onnx(self) -> bool:
        """OpenVINO compiles a static variant from the same files as ONNX Runtime."""
        return self.runtime == "onnxruntime" or self.static is not None

    @property
    def ranks(self) -> int:
        return self.tensor_parallel or 1

    @property
    def recipe(self) -> Recipe | None:
        if self.precision not in BITS or self.route != "assay" or self.method in TRANSFORMS:
            return None
        defaults = {"method": "rtn", "bits": BITS[self.precision]}
        return Recipe.model_validate(defaults | self.quantizer_keys())

    @property
    def transform(self) -> Transform | None:
        if self.method not in TRANSFORMS:
            return None
        return Transform.model_validate({"bits": BITS[self.precision]} | self.quantizer_keys())

    @property
    def quantizer(self) -> Recipe | Transform | None:
        return self.recipe or self.transform

    @property
    def is_calibrated(self) -> bool:
        return self.quantizer is not None and self.quantizer.is_calibrated

    @property
    def resolved_activations(self) -> Activations:
        is_onnx_fp16 = (self.runtime, self.precision) == ("onnxruntime", "fp16")
        return self.activations or ("fp16" if is_onnx_fp16 and not self.is_standard else "fp32")

    @property
    def resolved(self) -> dict[str, Any]:
        """What decides its folder beside the recipe, so that writing out a default changes none."""
        keys: dict[str, Any] = {"runtime": self.runtime, "precision": self.precision}
        if self.route == "optimum":
            return keys | {"exporter": "optimum"}
        if self.path is not None:
            return keys | {"path": self.path}
        if self.runtime == "pytorch":
            return keys
        if self.is_standard:
            keys |= {"static": self.static.model_dump()} if self.static else {"portable": True}
        if self.ranks > 1:
            keys["tensor_parallel"] = self.ranks
        return keys | {"activations": self.resolved_activations}


def check_variant(variant: "Variant") -> None:
    _check_route(variant)
    _check_standard(variant)
    _check_ranks(variant)
    variant.settings.check_for(variant.runtime, variant.resolved_activations)
    if variant.precision not in BITS:
        for key in variant.quantizer_keys():
            raise KeyProblem(key, f"{variant.precision} is not quantized. Leave {key} out.")
        if any(variant.settings.activation_group_size or ()):
            raise KeyProblem(
                "settings.activation_group_size",
                "OpenVINO rounds activations for int8 and int4 weights only. Leave it out.",
            )
    elif variant.route == "assay":
        _check_method(variant)
    if variant.group_size not in (None, *GROUP_SIZES):
        raise KeyProblem(
            "group_size",
            f"{variant.group_size} has no fast kernel. "
            f"Use one of {', '.join(map(str, GROUP_SIZES))}, or leave group_size out.",
        )
    if variant.activations == "fp16" and variant.precision == "fp32":
        raise KeyProblem(
            "activations", "fp16 would round the fp32 weights too. Leave activations out."
        )


def _check_route(variant: "Variant") -> None:
    unused: tuple[str, ...] = ()
    if variant.runtime == "pytorch":
        if variant.precision in BITS:
            raise KeyProblem(
                "precision",
                "pytorch runs in fp32, bf16 or fp16. Use one, or onnxruntime or openvino.",
            )
        unused = ("exporter", "path", "activations")
        why = "pytorch runs the model's own checkpoint in one precision"
    elif variant.precision == "bf16":
        raise KeyProblem(
            "precision",
            "only pytorch takes bf16 weights. Use fp16; openvino can then compute in bf16 "
            "with settings: {inference_precision: bf16}.",
        )
    elif variant.path is not None:
        unused = ("exporter", "activations", *variant.quantizer_keys())
        why = "a ready-made model is used as it is"
    elif variant.exporter == "optimum":
        if variant.precision in BITS:
            raise KeyProblem(
                "precision",
                "exporter: optimum gives fp32 or fp16. To measure optimum's own quantization, "
                "run optimum-cli and name its folder in path.",
            )
        unused, why = ("activations",), "optimum chooses them"
    for key in unused:
        if getattr(variant, key) is not None:
            raise KeyProblem(key, f"{why}. Leave {key} out.")


def _check_standard(variant: "Variant") -> None:
    if not variant.is_standard:
        return
    key = "static" if variant.static else "portable"
    _check_own(variant, key, ("onnxruntime", "openvino") if variant.static else ("onnxruntime",))
    if variant.static and variant.portable:
        raise KeyProblem("portable", "a static graph has standard operators too. Keep one.")
    if variant.activations == "fp16":
        raise KeyProblem("activations", f"a {key} graph computes in fp32. Leave it out.")
    for name in ("prompt_chunk", "cuda_graph", "paged_attention", "static_step"):
        if any(getattr(variant.settings, name) or ()):
            raise KeyProblem(f"settings.{name}", f"a {key} graph has none. Leave it out.")
    if variant.settings.cache_precision:
        raise KeyProblem("settings.cache_precision", "a static cache is fp32. Leave it out.")


def _check_ranks(variant: "Variant") -> None:
    if variant.ranks > 1:
        _check_own(variant, "tensor_parallel", ("onnxruntime",))
        if variant.is_standard:
            raise KeyProblem(
                "tensor_parallel", "AllReduce is no standard operator. Use a variant for each."
            )


def _check_own(variant: "Variant", key: str, runtimes: tuple[str, ...]) -> None:
    if variant.runtime not in runtimes or variant.route != "assay" or variant.method in TRANSFORMS:
        raise KeyProblem(
            key,
            f"this is for variants on {' or '.join(runtimes)} that llm-assay builds and "
            f"quantizes itself. Leave {key} out.",
        )


def _check_method(variant: "Variant") -> None:
    method = variant.method or "rtn"
    scope = SCOPES[method]
    if variant.runtime not in scope.runtimes:
        raise KeyProblem("runtime", f"{method} is for {scope.runtimes[0]} only. Use that.")
    if variant.precision not in scope.keys:
        raise KeyProblem("precision", f"{method} gives {', '.join(scope.keys)} only. Use that.")
    for key in sorted(variant.quantizer_keys().keys() - {"method", *scope.keys[variant.precision]}):
        takers = [
            f"{name} in {' or '.join(fits)}"
            for name, other in SCOPES.items()
            if (fits := [precision for precision, keys in other.keys.items() if key in keys])
        ]
        raise KeyProblem(
            key,
            f"{method} in {variant.precision} does not take it. Leave it out, or use "
            f"{'; '.join(takers)}.",
        )
    if method in TRANSFORMS and variant.activations == "fp16":
        raise KeyProblem("activations", f"{method} works on an fp32 graph. Leave it out.")
