"""Who takes part, with which artifact and settings, and at which grid points."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from assay import layout
from assay.records import MANIFEST

PEER = "peers/{model}/{artifact}"
SOURCE = "source"  # as an artifact: the checkpoint itself
NEW_TOKENS = 32

# An engine that is not listed runs in the project's own environment.
ENVIRONMENTS = {
    "hf_optimum": "optimum",
    "ov_genai": "optimum-intel",
    "ov_calibrated": "optimum-intel",
    "llama": "llama-cpp",
}

# name → the engine that builds it, and the arguments of its `build`
PEER_ARTIFACTS: dict[str, tuple[str, dict[str, Any]]] = {
    "optimum-fp32": ("hf_optimum", {}),
    "optimum-int8": ("hf_optimum", {"int8": True}),
    "genai-int4": ("ort_genai", {}),
    "genai-k-quant": ("ort_genai", {"algo_config": "k_quant_last"}),
    "genai-block128": ("ort_genai", {"block_size": "128"}),
    # NNCF refuses its default group of 128, which does not divide these models' widths.
    "nncf-int4": ("ov_genai", {"flags": ["--group-size", "64"]}),
    "nncf-leanest": ("ov_genai", {"flags": ["--group-size", "64", "--sym", "--all-layers"]}),
    "q4_0": ("llama", {"kind": "Q4_0"}),
    "q4_k_m": ("llama", {"kind": "Q4_K_M"}),
    "q8_0": ("llama", {"kind": "Q8_0"}),
    "nncf-awq": ("ov_calibrated", {"group_size": 32}),
    "nncf-int8": ("ov_genai", {"flags": [], "weight_format": "int8"}),
    "q4_0-imatrix": ("llama", {"kind": "Q4_0"}),
    "q4_k_m-imatrix": ("llama", {"kind": "Q4_K_M"}),
}
IMPORTANCE = "importance/{model}.npz"
CALIBRATION = "calibration/{model}.npy"
# What a peer that calibrates takes from our calibration text
CALIBRATED = {"nncf-awq": CALIBRATION, "q4_0-imatrix": IMPORTANCE, "q4_k_m-imatrix": IMPORTANCE}


@dataclass(frozen=True)
class Entry:
    name: str
    label: str
    engine: str
    artifact: str  # a peer's, a variant of config.yaml, or SOURCE
    options: dict[str, Any] = field(default_factory=dict)
    scored_as: str | None = None  # another entry that computes with the same weights and types

    def artifact_of(self, model: str) -> str:
        return self.artifact.format(model=model)


def folder(entry: Entry, model: str) -> Path:
    if entry.artifact in PEER_ARTIFACTS:
        return Path(PEER.format(model=model, artifact=entry.artifact))
    pattern = layout.SOURCE if entry.artifact == SOURCE else layout.VARIANT
    return Path(pattern.format(model=model, variant=entry.artifact_of(model)))


def made(entry: Entry, model: str) -> str:
    """The path that stands for its artifact in the workflow."""
    path = folder(entry, model)
    return str(path if entry.artifact in PEER_ARTIFACTS else path / MANIFEST)


_CHUNKED = {"chunk_size": 128}  # faster than GenAI's default, which feeds a prompt whole
_PAGED = {"ATTENTION_BACKEND": "PA"}
_PAGED_FP32 = _PAGED | {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64}
_EXACT = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}
_FLASH = {"flash_attention": True}
_FP32, _BF16, _COMPILED = {"dtype": "float32"}, {"dtype": "bfloat16"}, {"compile": True}

# fmt: off
ENTRIES = {entry.name: entry for entry in (
    Entry("onnx", "llm-assay, ONNX Runtime", "ours", "onnx-fast"),
    Entry("openvino", "llm-assay, OpenVINO", "ours", "openvino-fast"),
    Entry("openvino-lean", "llm-assay, OpenVINO, no static step", "ours", "openvino-fast",
          {"static_step": False}, "openvino"),
    Entry("onnx-default", "llm-assay, ONNX Runtime, default int4", "ours", "onnx-int4"),
    Entry("onnx-in-genai", "llm-assay's folder in ORT GenAI", "ort_genai", "onnx-fast",
          _CHUNKED, "onnx"),
    Entry("openvino-in-genai", "llm-assay's folder in OpenVINO GenAI", "ov_genai", "openvino-fast",
          _PAGED | {"INFERENCE_PRECISION_HINT": "f32"}, "openvino"),
    Entry("genai-int4", "ORT GenAI, int4", "ort_genai", "genai-int4", _CHUNKED),
    Entry("genai-k-quant", "ORT GenAI, k-quant", "ort_genai", "genai-k-quant", _CHUNKED),
    Entry("genai-block128", "ORT GenAI, int4, block 128", "ort_genai", "genai-block128", _CHUNKED),
    Entry("nncf", "OpenVINO GenAI, NNCF int4", "ov_genai", "nncf-int4", _PAGED),
    Entry("nncf-fp32", "OpenVINO GenAI, NNCF int4, fp32 hint", "ov_genai", "nncf-int4",
          _PAGED_FP32),
    Entry("nncf-sdpa", "OpenVINO GenAI, NNCF int4, SDPA", "ov_genai", "nncf-int4",
          {"ATTENTION_BACKEND": "SDPA"}, "nncf"),
    Entry("nncf-leanest", "OpenVINO GenAI, NNCF int4, symmetric, 4-bit head", "ov_genai",
          "nncf-leanest", _PAGED_FP32),
    Entry("q4_0", "llama.cpp Q4_0", "llama", "q4_0", _FLASH),
    Entry("q4_0-plain", "llama.cpp Q4_0, no flash attention", "llama", "q4_0",
          {"flash_attention": False}, "q4_0"),
    Entry("q4_k_m", "llama.cpp Q4_K_M", "llama", "q4_k_m", _FLASH),
    Entry("q8_0", "llama.cpp Q8_0", "llama", "q8_0", _FLASH),
    Entry("optimum-fp32", "optimum, ONNX Runtime, fp32", "hf_optimum", "optimum-fp32"),
    Entry("optimum-int8", "optimum, ONNX Runtime, dynamic int8", "hf_optimum", "optimum-int8"),
    Entry("eager-fp32", "transformers, fp32", "hf_transformers", SOURCE, _FP32),
    Entry("eager-bf16", "transformers, bf16", "hf_transformers", SOURCE, _BF16),
    Entry("compiled-fp32", "transformers, fp32, compiled", "hf_transformers", SOURCE,
          _FP32 | _COMPILED, "eager-fp32"),
    Entry("compiled-bf16", "transformers, bf16, compiled", "hf_transformers", SOURCE,
          _BF16 | _COMPILED, "eager-bf16"),
)}
# In the comparison of quality alone. Their variants are in quality.yaml.
FURTHER = {entry.name: entry for entry in (
    Entry("gptq", "llm-assay, `gptq`", "ours", "gptq"),
    Entry("gptq-5", "llm-assay, `gptq`, 5 bits", "ours", "gptq-5"),
    Entry("gptq-budget", "llm-assay, `gptq`, group 16, budget", "ours", "gptq-{model}"),
    Entry("distill-budget", "llm-assay, `distill`, group 16, budget", "ours", "distill"),
    Entry("int8", "llm-assay, int8", "ours", "int8"),
    Entry("int8-openvino", "llm-assay, int8, OpenVINO", "ours", "int8-openvino"),
    Entry("int8-exact", "llm-assay, int8, OpenVINO, unrounded", "ours", "int8-openvino",
          {"activation_group_size": 0, "cache_precision": "fp32"}),
    Entry("gptqmodel", "gptqmodel", "ours", "gptqmodel"),
    Entry("nncf-awq", "NNCF int4, AWQ and scale estimation", "ov_genai", "nncf-awq", _EXACT),
    Entry("nncf-int8", "NNCF int8, unrounded", "ov_genai", "nncf-int8", _EXACT),
    Entry("nncf-int8-default", "NNCF int8", "ov_genai", "nncf-int8", _PAGED),
    Entry("q4_0-imatrix", "llama.cpp Q4_0, imatrix", "llama", "q4_0-imatrix", _FLASH),
    Entry("q4_k_m-imatrix", "llama.cpp Q4_K_M, imatrix", "llama", "q4_k_m-imatrix", _FLASH),
    Entry("q4_k_m-plain", "llama.cpp Q4_K_M, no flash attention", "llama", "q4_k_m",
          {"flash_attention": False}, "q4_k_m"),
)}
OUR_INT4 = ("onnx-default", "onnx", "gptq", "gptq-5", "gptq-budget", "distill-budget")
PEERS_INT4 = ("genai-int4", "genai-k-quant", "nncf-awq", "gptqmodel", "q4_0", "q4_0-imatrix",
              "q4_k_m", "q4_k_m-imatrix")
EIGHT_BITS = ("int8", "int8-openvino", "int8-exact", "nncf-int8-default", "nncf-int8", "q8_0")
# fmt: on
EVERY = ENTRIES | FURTHER
_BY_METHOD = {"onnx-default": "llm-assay, `rtn`", "onnx": "llm-assay, `gptq`, group 128"}
METHODS = {name: entry.label for name, entry in EVERY.items()} | _BY_METHOD
SCORED = [name for name, entry in ENTRIES.items() if entry.scored_as is None]
FEW_ROUNDS = 5
DISTILLED = "smollm2-135m"  # The larger model would take three times as long.


def weighed(model: str) -> list[str]:
    """This model's entries in the comparison of quality."""
    names = (*OUR_INT4, *PEERS_INT4, *EIGHT_BITS)
    return [name for name in names if name != "distill-budget" or model == DISTILLED]


@dataclass(frozen=True)
class Heat:
    """One grid point. The `main` entries run every round, and the `others` in the first few."""

    batch: int
    sequence: int
    sittings: int  # each in new processes, since a process's memory can be placed well or badly
    rounds: int  # per sitting
    main: tuple[str, ...]
    others: tuple[str, ...] = ()

    @property
    def entries(self) -> list[Entry]:
        return [EVERY[name] for name in (*self.main, *self.others)]


# Rivals stand next to each other, so that the machine drifts least between them.
_RIVALS = ("genai-int4", "onnx", "nncf", "openvino", "nncf-fp32")
_MAIN = ("genai-int4", "onnx", "q4_0", "nncf", "openvino", "nncf-fp32")
_COMPILING = ("compiled-fp32", "compiled-bf16")
_OTHERS = tuple(name for name in ENTRIES if name not in _MAIN + _COMPILING)
HEATS = {
    "short": Heat(1, 128, 3, 8, _MAIN, _OTHERS),
    # With all the others loaded, these would not fit in 24 GB. `generate` compiles the token step
    # only, so a compiled model's first token is an eager one's, and needs no long prompt.
    "compiled": Heat(1, 128, 1, FEW_ROUNDS, ("compiled-fp32", "onnx", "compiled-bf16")),
    "long": Heat(1, 512, 3, 6, _MAIN, _OTHERS),
    "batch4": Heat(4, 32, 1, 7, _RIVALS),
    "batch16": Heat(16, 32, 1, FEW_ROUNDS, _RIVALS),
    "context": Heat(1, 2048, 1, FEW_ROUNDS, _RIVALS),
}
_EQUAL = ("gptq", "q4_k_m", "gptq-5", "q4_k_m-plain", "gptq-budget")
QUALITY_HEATS = {"equal": Heat(1, 128, 3, 8, _EQUAL)}
EVERY_HEAT = HEATS | QUALITY_HEATS


def heat_of(name: str, heat: str) -> str:
    """The heat in which this entry runs the point of `heat`."""
    return "compiled" if heat == "short" and name in _COMPILING else heat
