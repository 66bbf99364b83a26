"""One module per engine, with an `Engine` class and, for a peer, a `build` function.

A module runs in its peer's own environment, so only `ours` may import the `assay` package.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

Rows = list[list[int]]


@dataclass(frozen=True)
class Setup:
    folder: Path
    threads: int
    batch: int
    capacity: int  # the most tokens that a row will hold
    options: dict[str, Any]


@dataclass(frozen=True)
class Generated:
    first_token_s: float  # from token ids in to the first token chosen
    decode_s: float  # all the tokens after the first
    tokens: Rows
