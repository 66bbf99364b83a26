"""The ways to quantize: what each applies to, and the keys that it takes."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from assay.config.base import AnyCase, Section

GROUP_SIZES = (16, 32, 64, 128, 256)  # what ONNX Runtime's fast kernels take
BITS = {"int8": 8, "int4": 4}
_STEPS = 100

Method = Annotated[
    Literal["rtn", "gptq", "distill", "gptqmodel", "nncf", "dynamic", "smoothquant"], AnyCase
]
Override = Annotated[Literal["fp16", "int8", "int4"], AnyCase]


@dataclass(frozen=True)
class Scope:
    runtimes: tuple[str, ...]
    keys: dict[str, tuple[str, ...]]  # for each precision


_BOTH = ("onnxruntime", "openvino")
_GRID = ("group_size", "symmetric")
_OWN = (*_GRID, "clip_search", "overrides")
SCOPES = {
    **dict.fromkeys(
        ("rtn", "gptq"), Scope(_BOTH, {"int8": _OWN, "int4": (*_OWN, "bits_per_weight")})
    ),
    "distill": Scope(_BOTH, {"int4": (*_OWN, "bits_per_weight", "steps")}),
    "gptqmodel": Scope(_BOTH, {"int8": _GRID, "int4": _GRID}),
    "nncf": Scope(
        ("openvino",),
        {"int8": ("symmetric",), "int4": (*_GRID, "ratio", "awq", "scale_estimation", "embedding")},
    ),
    "dynamic": Scope(("onnxruntime",), {"int8": ("per_channel", "reduce_range", "embedding")}),
    "smoothquant": Scope(_BOTH, {"int8": ("alpha",)}),
}
KEYS = {key for scope in SCOPES.values() for keys in scope.keys.values() for key in keys}
TRANSFORMS = ("nncf", "dynamic", "smoothquant")


@dataclass(frozen=True)
class Outside:
    """A tool that quantizes in an environment of its own."""

    environment: str  # these two are files in envs/
    script: str
    arguments: Callable[[Path], list[str]]  # given the source


class Recipe(Section):
    """How weights are quantized. Variants with the same recipe share the result."""

    method: Method
    bits: int
    group_size: int | None = None
    symmetric: bool = False
    clip_search: bool = True
    bits_per_weight: float | None = None
    overrides: dict[str, Override] = Field(default_factory=dict)
    steps: int = _STEPS
    version: ClassVar[int] = 1

    @property
    def outside(self) -> Outside | None:
        def arguments(source: Path) -> list[str]:
            outline = import_module("assay.model.configuration").read_architecture(source)
            choose = import_module("assay.quantize.precisions").choose_group_size
            size = choose(outline, self.bits, self.group_size)
            return [str(self.bits), str(size), str(self.symmetric)]

        tool = Outside("gptqmodel.yaml", "gptqmodel_quantize.py", arguments)
        return tool if self.method == "gptqmodel" else None

    @property
    def settings(self) -> dict[str, Any]:
        unused = {key for key in ("bits_per_weight", "overrides") if not getattr(self, key)}
        unused |= {"clip_search"} if self.method == "gptqmodel" else set()
        unused |= set() if self.method == "distill" else {"steps"}
        return self.model_dump(exclude=unused)

    @property
    def start(self) -> Self | None:
        """The recipe whose weights this one trains."""
        gptq = {"method": "gptq", "steps": _STEPS}
        return self.model_copy(update=gptq) if self.method == "distill" else None

    @property
    def is_calibrated(self) -> bool:
        return self.method != "rtn" or self.bits_per_weight is not None

    @property
    def name(self) -> str:
        parts = [self.method, f"int{self.bits}"]
        parts += [f"g{self.group_size}"] if self.group_size else []
        parts += ["sym"] if self.symmetric else []
        parts += [] if self.clip_search else ["noclip"]
        parts += [] if self.bits_per_weight is None else [f"b{self.bits_per_weight}"]
        parts += [] if self.steps == _STEPS else [f"s{self.steps}"]
        if self.overrides:
            patterns = repr(sorted(self.overrides.items())).encode()
            parts.append(hashlib.sha256(patterns).hexdigest()[:8])
        return "-".join(parts)


class Transform(Section):
    """How a library rewrites a float graph. The result belongs to one variant."""

    method: Method
    bits: int
    group_size: int | None = None
    symmetric: bool = False
    ratio: float = 1.0
    awq: bool = False
    scale_estimation: bool = False
    per_channel: bool = False
    reduce_range: bool = False
    embedding: bool = False
    alpha: float = 0.5
    version: ClassVar[int] = 1

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(include={"method", *SCOPES[self.method].keys[f"int{self.bits}"]})

    @property
    def is_calibrated(self) -> bool:
        return self.method == "smoothquant" or self.awq or self.scale_estimation or self.ratio < 1
