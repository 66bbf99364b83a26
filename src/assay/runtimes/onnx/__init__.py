"""ONNX Runtime: export a portable graph, rewrite it, bind weights to it, run it."""

from collections.abc import Collection, Iterator
from importlib import import_module
from typing import Annotated, Self

from pydantic import Field

from assay.config.base import Count, KeyProblem, Several, Whole, of_key
from assay.config.devices import kind_of
from assay.config.settings import NOT_PROFILED, Sweep
from assay.model.architecture import Architecture
from assay.model.outline import Abilities
from assay.runtimes.graph_variant import GraphRuntime, GraphVariant
from assay.runtimes.onnx.constraints import obstacle, share_of

_TAKEN_OPTIONS = {
    "intra_op_num_threads": "Use the setting threads.",
    "session.intra_op_num_threads": "Use the setting threads.",
    "enable_profiling": NOT_PROFILED,
    "session.enable_profiling": NOT_PROFILED,
}


class OnnxSweep(Sweep):
    taken_options = _TAKEN_OPTIONS

    prompt_chunk: Several[Whole] | None = None
    """ONNX Runtime: the most prompt tokens per call; 0 feeds a prompt whole."""
    cuda_graph: Several[bool] | None = None
    """ONNX Runtime on cuda: replay the token step as one CUDA graph."""


class OnnxVariant(GraphVariant):
    idle = GraphVariant.idle | {"portable": False, "tensor_parallel": 1}
    fused_settings = ("prompt_chunk", "cuda_graph")

    portable: bool | None = None
    """onnxruntime: dynamic shapes and standard operators only."""
    tensor_parallel: Annotated[Count, Field(le=64)] | None = None
    """onnxruntime: split each layer over this many GPUs."""
    settings: OnnxSweep = OnnxSweep()

    @property
    def ranks(self) -> int:
        return self.tensor_parallel or 1

    @property
    def is_standard(self) -> bool:
        return bool(self.static or self.portable)

    @property
    def is_fused(self) -> bool:
        """Whether its graph is ours, with ONNX Runtime's own attention."""
        return self.route == "assay" and not self.is_standard

    @property
    def resolved_activations(self) -> str:
        is_narrow = self.precision == "fp16" and not self.is_standard
        return self.activations or ("fp16" if is_narrow else "fp32")

    def fitted_to(self, devices: Collection[str]) -> Self:
        is_open = self.recipe is not None and self.activations is None
        if is_open and self.is_fused and set(map(kind_of, devices)) == {"cuda"}:
            return self.model_copy(update={"activations": "fp16"})
        return self

    def refusal(self, device: str) -> str | None:
        if refusal := super().refusal(device):
            return refusal
        if self.ranks > 1 and device != "cuda":
            return "tensor_parallel takes any free GPUs. Give the variant devices: [cuda]."
        if kind_of(device) == "cuda" and self.is_fused and self.resolved_activations != "fp16":
            return (
                "ONNX Runtime's attention on cuda computes in fp16. Use precision fp16, or int8 or "
                "int4 with activations: fp16; and another variant for the CPU, with devices: [cpu]."
            )
        return None

    def check(self) -> None:
        super().check()
        if self.static and self.portable:
            raise KeyProblem("portable", "a static graph has standard operators too. Keep one.")
        if self.portable:
            self.check_standard("portable")
        if self.ranks > 1:
            self.check_own("tensor_parallel")
            if self.is_standard:
                raise KeyProblem(
                    "tensor_parallel", "AllReduce is no standard operator. Use a variant for each."
                )


class OnnxRuntime(GraphRuntime):
    variant = OnnxVariant
    devices = ("cpu", "cuda", "rocm", "migraphx", "directml")
    libraries = ("onnxruntime",)
    graph_file = "model.onnx"
    exporter_environment = "optimum.yaml"
    takes_short_groups = True

    def lacks(self, variant: OnnxVariant, can: Abilities) -> Iterator[str]:
        if variant.ranks > 1 and not can.shard:
            yield "tensor_parallel"
        yield from super().lacks(variant, can)

    def check_model(self, variant: OnnxVariant, name: str, model: Architecture) -> None:
        super().check_model(variant, name, model)
        if variant.ranks > 1:
            with of_key("tensor_parallel"):
                share_of(model, variant.ranks)
        if variant.is_fused and (reason := obstacle(model)):
            raise KeyProblem("runtime", f"{name} {reason}. Use openvino, or add portable: true.")

    def check_option(self, name: str, value: str) -> None:
        import_module(self.module("run.loading")).check_option(name, value)

    def gpus(self, variant: OnnxVariant) -> int:
        return variant.ranks

    def inputs(self, variant: OnnxVariant) -> tuple[str, ...]:
        if variant.route != "assay" or variant.static:
            return ("tokenizer",)
        return "tokenizer", "exported" if variant.portable else "optimized"
