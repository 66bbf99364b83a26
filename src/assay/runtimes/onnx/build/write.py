"""A graph and a checkpoint → the files of an ONNX variant."""

from functools import partial
from pathlib import Path

import onnx_ir as ir

from assay.artifact import GENAI_CONFIG
from assay.checkpoint import Checkpoint
from assay.config import Variant
from assay.model.architecture import Architecture
from assay.model.outline import Outline
from assay.runtimes.onnx import interface
from assay.runtimes.onnx.build.bind import NBits, Qdq, bind_weights
from assay.runtimes.onnx.build.fp16 import narrow_activations
from assay.runtimes.onnx.build.genai import genai_config
from assay.runtimes.onnx.build.graph import nodes
from assay.runtimes.onnx.build.positions import save_pair
from assay.runtimes.onnx.build.static_graph import export_static, save_static
from assay.runtimes.onnx.build.tensor_parallel import Shard, shard_graph
from assay.sources import write_json


def write_onnx(
    graph: Path, checkpoint: Checkpoint, source: Path, folder: Path, variant: Variant
) -> list[str]:
    """Return the names of the graph and weight files.

    Static variants and shards have graphs of their own.
    """
    if variant.ranks > 1:
        shards = (Shard(checkpoint, rank, variant.ranks) for rank in range(variant.ranks))
        return [
            name
            for n, shard in enumerate(shards)
            for name in _write_shard(shard, n, folder, variant)
        ]
    static = variant.static
    model = export_static(checkpoint.architecture, static.context) if static else ir.load(graph)
    if variant.portable and not isinstance(checkpoint.outline, Architecture):
        from assay.runtimes.onnx.build.traced_rewrites import settle

        settle(model)
    _bind(model, checkpoint, folder / interface.DATA, variant)
    if static:
        return [*save_static(model, static.window, folder), interface.DATA]
    return save_graphs(model, checkpoint.outline, source, folder)


def _bind(model: ir.Model, checkpoint: Checkpoint, data: Path, variant: Variant) -> None:
    is_narrow = variant.resolved_activations == "fp16"
    packer = Qdq if variant.is_standard else partial(NBits, for_cuda=is_narrow)
    bind_weights(model, checkpoint, data, fp16=variant.precision != "fp32", packer=packer)
    if is_narrow:
        narrow_activations(model)


def _write_shard(shard: Shard, rank: int, folder: Path, variant: Variant) -> list[str]:
    files = (interface.MODEL, interface.LAST_LOGITS_MODEL, interface.DATA)
    whole, last, data = (folder / interface.of_rank(file, rank) for file in files)
    model = shard_graph(shard.architecture)
    _bind(model, shard, data, variant)
    save_pair(model, whole, last)
    return [whole.name, last.name, data.name]


def save_graphs(model: ir.Model, outline: Outline, source: Path, folder: Path) -> list[str]:
    """Of a model whose weights are in the folder's data file already."""
    whole, last = folder / interface.MODEL, folder / interface.LAST_LOGITS_MODEL
    save_pair(model, whole, last, is_traced=not isinstance(outline, Architecture))
    if isinstance(outline, Architecture):
        is_fused = bool(nodes(model.graph, "GroupQueryAttention"))
        write_json(folder / GENAI_CONFIG, genai_config(outline, source, is_fused))
    return [interface.MODEL, interface.LAST_LOGITS_MODEL, interface.DATA]
