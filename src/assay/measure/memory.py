"""How much memory a session takes."""

from pathlib import Path

from assay.artifact import read_manifest
from assay.config import Point, Settings, Variant
from assay.model import read_outline
from assay.model.outline import Outline

BYTES = {"fp32": 4.0, "bf16": 2.0, "fp16": 2.0, "int8": 1.0, "int4": 0.5}
_MOST_SAMPLES, _SAMPLING_CACHE_BYTES = 32, 400_000_000


def session_bytes(
    variant: Variant, outline: Outline, batch: int, length: int, chosen: Settings
) -> float:
    """The least that a session takes: its weights and its cache."""
    cached = BYTES[chosen.cache_precision or variant.resolved_activations]
    return outline.parameters * BYTES[variant.precision] + batch * outline.cached(length) * cached


def least_bytes(variant: Path, point: Point, chosen: Settings) -> float:
    """The weights, the cache, and the widest activations of a prompt.

    An estimate above the truth would skip points that fit.
    """
    manifest, model = read_manifest(variant), read_outline(variant)
    runtime, precision = manifest["settings"]["runtime"], manifest["settings"]["precision"]
    weights = manifest["size_bytes"]
    activations = manifest["settings"].get("activations", "fp16")  # another tool's are not known
    if runtime == "pytorch":
        weights = model.parameters * BYTES[precision]
        computed = cached = BYTES[precision]
    elif runtime == "openvino" and "static" not in manifest["settings"]:
        computed = BYTES[chosen.inference_precision or activations]
        usual = "fp32" if precision == "fp32" else "fp16"
        kinds = [chosen.cache_precision or usual, *chosen.cache_halves.values()]
        cached = BYTES["int8"] if "graph" in manifest else min(BYTES[kind] for kind in kinds)
    else:  # it feeds a prompt in chunks
        computed = 0
        cached = BYTES[activations]
    if not model.tied:  # most of its rows are never read
        weights *= 1 - model.embedding.outputs * model.embedding.inputs / model.parameters
    cache = point.batch * model.cached(point.sequence + point.new_tokens - 1) * cached
    computed *= not model.states
    return weights + cache + model.widest * point.batch * point.sequence * computed


def sampling_batch(model: Outline, length: int) -> int:
    """How many built-in samples are written at once.

    A step reads all the weights, so a large model needs rows to share them. Its cache may take a
    quarter of their size in int8.
    """
    room = max(_SAMPLING_CACHE_BYTES, model.parameters // 4)
    return min(max(room // (4 * model.cached(length)), 1), _MOST_SAMPLES)
