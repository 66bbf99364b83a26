"""A variant: its runtime and precision, and the route by which it is made."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from assay.config.base import Amount, AnyCase, Count, Section, Several
from assay.config.devices import RUNTIMES_ON, Device, kind_of
from assay.config.limits import Limits
from assay.config.methods import (
    BITS,
    KEYS,
    TRANSFORMS,
    Method,
    Override,
    Recipe,
    Transform,
)
from assay.config.settings import Sweep
from assay.config.static import OptionalStatic
from assay.config.variant_checks import check_variant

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
