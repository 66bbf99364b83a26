"""How far one set of logits is from another."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from assay.errors import AssayError
from assay.session import Logits


class Divergence:
    """Collects figures position by position, so that no set of logits is held whole."""

    def __init__(self) -> None:
        self._kl: list[float] = []
        self._agrees: list[bool] = []
        self._extra_loss: list[float] = []
        self._max_logit_diff = 0.0

    def add(self, expected: Logits, actual: Logits, next_token: int | None = None) -> None:
        """One position. `next_token` is what the text goes on with, if it goes on."""
        if actual.shape != expected.shape:
            raise AssayError(
                f"the variant gives {actual.size} logits, and the model {expected.size}. "
                "Name the model that it was made from in the variant's models."
            )
        if not np.isfinite(actual).all():
            raise AssayError(
                "the variant's logits are not finite. If it has fp16 activations, they "
                "overflowed: set activations: fp32."
            )
        log_p, log_q = _log_softmax(expected), _log_softmax(actual)
        self._kl.append(max(float((np.exp(log_p) * (log_p - log_q)).sum()), 0.0))
        self._agrees.append(bool(expected.argmax() == actual.argmax()))
        self._max_logit_diff = max(self._max_logit_diff, float(np.abs(expected - actual).max()))
        if next_token is not None:
            self._extra_loss.append(float(log_p[next_token] - log_q[next_token]))

    def figures(self) -> dict[str, Any]:
        figures = {
            "positions": len(self._kl),
            "kl_mean": float(np.mean(self._kl)),
            "kl_p99": float(np.percentile(self._kl, 99)),
            "top1_agreement": float(np.mean(self._agrees)),
            "max_logit_diff": self._max_logit_diff,
        }
        if self._extra_loss:
            # A broken model's ratio can pass the largest float.
            figures["perplexity_ratio"] = math.exp(min(float(np.mean(self._extra_loss)), 700))
        return figures


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64)  # fp32's rounding would be most of an fp32 variant's KL
    shifted -= shifted.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
