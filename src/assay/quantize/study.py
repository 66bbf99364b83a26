"""Everything that a recipe needs from the gradients, in one pass."""

import numpy as np
from numpy.typing import NDArray

from assay.model.checkpoint import Checkpoint
from assay.model.outline import Linear
from assay.quantize.gradients import Gradients, spread_sample
from assay.quantize.grid import Scheme
from assay.quantize.sensitivity import Sensitivity
from assay.quantize.survey import Survey

_TOKENS_FOR_SURVEY, _TOKENS_FOR_LOSSES = 2048, 4096


def study(
    checkpoint: Checkpoint,
    tokens: NDArray[np.int64],
    for_gptq: bool,
    scheme: Scheme | None,
    device: str = "cpu",
) -> tuple[Survey | None, dict[Linear, float]]:
    """A survey if it is `for_gptq`, and with a `scheme` the KL that each matrix would add."""
    survey = Survey(checkpoint.architecture) if for_gptq else None
    sensitivity = Sensitivity(checkpoint, scheme, survey) if scheme else None
    readers = [reader for reader in (survey, sensitivity) if reader]
    rows = spread_sample(tokens, _TOKENS_FOR_LOSSES if scheme else _TOKENS_FOR_SURVEY)
    gradients = Gradients(checkpoint, rows, device)
    for flow in gradients.layers():
        for reader in readers:
            reader.see(flow)
    for reader in readers:
        reader.finish(gradients)
    return survey, dict(sensitivity.losses) if sensitivity else {}
