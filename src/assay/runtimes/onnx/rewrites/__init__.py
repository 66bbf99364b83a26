"""Rewrites for ONNX Runtime. Each takes a graph and returns how often it fired."""

import onnx_ir as ir

from assay.runtimes.onnx.graph import tidy
from assay.runtimes.onnx.rewrites.attention import fuse_attention
from assay.runtimes.onnx.rewrites.gate_up import pack_gate_up
from assay.runtimes.onnx.rewrites.qkv import pack_qkv
from assay.runtimes.onnx.rewrites.silu import fuse_silu
from assay.runtimes.onnx.rewrites.skip_norm import fuse_skip_norm

REWRITES = {
    "grouped_query_attention": fuse_attention,
    "packed_qkv": pack_qkv,
    "skip_norm": fuse_skip_norm,
    "silu": fuse_silu,
    "packed_gate_up": pack_gate_up,
}


def optimize(model: ir.Model) -> dict[str, int]:
    """Rewrite a portable graph in place, and return each rewrite's count."""
    counts = {}
    for name, rewrite in REWRITES.items():
        counts[name] = rewrite(model.graph)
        tidy(model)
    return counts
