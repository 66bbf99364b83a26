"""Teacher-forced comparison with the reference logits, on each way of feeding a session."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from assay import artifact
from assay.config import Settings
from assay.errors import AssayError
from assay.measure.trial import conditions
from assay.progress import note, track
from assay.records import ParityFigures, ParityRecord, ReferenceManifest
from assay.runtimes import open_session
from assay.session import Logits, Session, SessionSettings
from assay.sources.samples import LOGITS, read_tokens

_ROWS = 4  # samples on the cached path, and rows in the ragged batch
_CACHED_STEPS = 24
_RAGGED_STEPS = 12


def check_parity(
    variant: Path, reference: Path, device: str, threads: int, chosen: Settings, output: Path
) -> None:
    artifact.verify(variant)
    artifact.verify(reference)
    tokens = read_tokens(reference)
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch) if chosen.model_cache else None
        settings = SessionSettings(device, threads, tokens.shape[1], chosen, cache)
        if cache:
            open_session(variant, settings)  # so that the model from the cache is the one checked
        session = open_session(variant, settings)
    figures, paths = measure_parity(session, tokens, np.load(reference / LOGITS, mmap_mode="r"))
    ParityRecord(
        **artifact.origin(variant),
        text=ReferenceManifest.read(reference).settings,
        figures=figures,
        paths=paths,
        kernels=session.kernels(),
        **dict(conditions(variant, device, threads, session.describe())),
    ).write(output)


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
                "the variant's logits are not finite. If it has fp16 activations or an fp16 cache, "
                "they overflowed: set activations: fp32, or leave kernels out."
            )
        log_p, log_q = _log_softmax(expected), _log_softmax(actual)
        self._kl.append(max(float((np.exp(log_p) * (log_p - log_q)).sum()), 0.0))
        self._agrees.append(bool(expected.argmax() == actual.argmax()))
        self._max_logit_diff = max(self._max_logit_diff, float(np.abs(expected - actual).max()))
        if next_token is not None:
            self._extra_loss.append(float(log_p[next_token] - log_q[next_token]))

    def figures(self) -> dict[str, float]:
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


@dataclass(frozen=True)
class _Pass:
    """A batch of prompts that is then continued one token at a time."""

    prompts: list[tuple[int, int]]  # each row's sample and prompt length
    steps: int

    def positions(self, step: int) -> list[tuple[int, int]]:
        return [(sample, length - 1 + step) for sample, length in self.prompts]


def measure_parity(
    session: Session, tokens: NDArray[np.int64], reference: Logits
) -> tuple[ParityFigures, dict[str, dict[str, float]]]:
    """The figures of the whole, and of each path.

    `tokens` is `[samples, length]` and `reference` is `[samples, length, vocabulary]`.
    """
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
    return ParityFigures(**figures), paths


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
