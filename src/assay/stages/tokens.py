"""The stored form of a text, and of the reference logits on it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

TOKENS = "tokens.npy"  # [samples, length]
LOGITS = "logits.npy"  # [samples, length, vocabulary]


def read_tokens(texts: Path) -> NDArray[np.int64]:
    return np.load(texts / TOKENS)
