"""Teacher-forced comparison with the reference logits, on each way of feeding a session."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from assay.measure.divergence import Divergence
from assay.progress import note, track
from assay.session import Logits, Session

_ROWS = 4  # samples on the cached path, and rows in the ragged batch
_CACHED_STEPS = 24
_RAGGED_STEPS = 12


@dataclass(frozen=True)
class _Pass:
    """A batch of prompts that is then continued one token at a time."""

    prompts: list[tuple[int, int]]  # each row's sample and prompt length
    steps: int

    def positions(self, step: int) -> list[tuple[int, int]]:
        return [(sample, length - 1 + step) for sample, length in self.prompts]


def measure_parity(
    session: Session, tokens: NDArray[np.int64], reference: Logits
) -> dict[str, Any]:
    """`tokens` is `[samples, length]` and `reference` is `[samples, length, vocabulary]`."""
    rows: list[list[int]] = tokens.tolist()
    passes = _passes(*tokens.shape)
    revisited = {
        position
        for batch in (*passes["cached"], *passes["ragged"])
        for step in range(batch.steps + 1)
        for position in batch.positions(step)
    }

    prompt = Divergence()
    own: dict[tuple[int, int], Logits] = {}
    for sample, row in track(list(enumerate(rows)), "prompt path"):
        session.reset()
        for at, logits in enumerate(session.feed_all([row])[0]):
            prompt.add(reference[sample, at], logits, row[at + 1] if at + 1 < len(row) else None)
            if (sample, at) in revisited:
                own[sample, at] = logits.copy()
    paths = {"prompt": prompt.figures()}

    for name, batches in passes.items():
        note(f"{name} path")
        from_reference, from_own = Divergence(), Divergence()
        for batch in batches:
            for (sample, at), logits in _run(session, rows, batch):
                from_reference.add(reference[sample, at], logits, rows[sample][at + 1])
                from_own.add(own[sample, at], logits)
        # A fault in the cache or the padding can be small beside what int4 loses anyway. Against
        # the variant's own prompt path it stands alone.
        paths[name] = from_reference.figures() | {"path_kl": from_own.figures()["kl_mean"]}

    figures = {
        **{key: value for key, value in paths["prompt"].items() if key != "positions"},
        "max_logit_diff": max(path["max_logit_diff"] for path in paths.values()),
        "kl_cached": paths["cached"]["kl_mean"],
        "kl_ragged": paths["ragged"]["kl_mean"],
        "path_kl": max(paths[name]["path_kl"] for name in passes),
    }
    return {"figures": figures, "paths": paths}


def _passes(samples: int, length: int) -> dict[str, list[_Pass]]:
    cached_steps, ragged_steps = min(_CACHED_STEPS, length // 2), min(_RAGGED_STEPS, length // 2)
    # The longest rows end one token before the text does, and the shortest is nearly all padding.
    cached = np.linspace(length - 1 - cached_steps, 1, _ROWS).astype(int).tolist()
    ragged = np.linspace(2, length - 1 - ragged_steps, _ROWS).astype(int).tolist()
    return {
        "cached": [_Pass([(row % samples, n)], cached_steps) for row, n in enumerate(cached)],
        "ragged": [_Pass([(row % samples, n) for row, n in enumerate(ragged)], ragged_steps)],
    }


def _run(
    session: Session, rows: list[list[int]], batch: _Pass
) -> Iterator[tuple[tuple[int, int], Logits]]:
    session.reset()
    for step in range(batch.steps + 1):
        positions = batch.positions(step)
        fed = [rows[sample][at if step else 0 : at + 1] for sample, at in positions]
        yield from zip(positions, session.feed(fed), strict=True)
