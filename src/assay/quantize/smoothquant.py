"""SmoothQuant by NNCF: int8 weights, and int8 activations with scales that are fixed beforehand."""

from collections.abc import Sequence
from typing import Any

import nncf


def smooth_and_quantize(
    model: Any, samples: Sequence[dict[str, Any]], alpha: float, ignored: Sequence[str]
) -> Any:
    """`model` is ONNX or OpenVINO. Operators of the `ignored` types keep their float inputs."""
    return nncf.quantize(
        model,
        nncf.Dataset(samples),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER,
        ignored_scope=nncf.IgnoredScope(types=list(ignored), validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=alpha),
            disable_bias_correction=True,  # it would add biases that the model does not have
        ),
    )
