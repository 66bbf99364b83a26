"""Quantize the float model with NNCF."""

from pathlib import Path
from typing import Any

import nncf
import numpy as np
from numpy.typing import NDArray

from assay.checkpoint import Checkpoint
from assay.config import Transform
from assay.runtimes.openvino.build.constants import Spool
from assay.runtimes.openvino.build.decoder import build_model, save_model
from assay.runtimes.smoothquant import smooth_and_quantize

LIBRARIES = ("openvino", "nncf")


def write_transformed(
    checkpoint: Checkpoint, transform: Transform, tokens: NDArray[np.int64] | None, folder: Path
) -> list[str]:
    """Return the names of the graph and weight files."""
    samples = [] if tokens is None else [_inputs(row[None]) for row in tokens]
    with Spool(folder) as spool:
        if transform.method == "smoothquant":
            model = build_model(checkpoint, spool, fp16=False, packs=False)
            ignored = ["ScaledDotProductAttention"]
            model = smooth_and_quantize(model, samples, transform.alpha, ignored)
        else:
            # From fp16 weights NNCF makes fp16 scales, as it does for optimum-intel.
            model = build_model(checkpoint, spool, fp16=True, packs=False)
            model = _compress(model, transform, samples)
        return save_model(model, folder, f"int{transform.bits}")


def _compress(model: Any, transform: Transform, samples: list[dict[str, Any]]) -> Any:
    symmetry = "sym" if transform.symmetric else "asym"
    mode = nncf.CompressWeightsMode(f"int{transform.bits}_{symmetry}")
    if transform.bits == 8:
        return nncf.compress_weights(model, mode=mode)
    return nncf.compress_weights(
        model,
        mode=mode,
        group_size=transform.group_size,
        ratio=transform.ratio,
        all_layers=transform.embedding,
        awq=transform.awq,
        scale_estimation=transform.scale_estimation,
        **({"dataset": nncf.Dataset(samples), "subset_size": len(samples)} if samples else {}),
    )


def _inputs(tokens: NDArray[np.int64]) -> dict[str, Any]:
    return {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "position_ids": np.arange(tokens.shape[1])[None],
        "beam_idx": np.zeros(1, np.int32),
    }
