"""Drawing tokens from logits, by transformers' rules and in its order."""

from collections import deque
from collections.abc import Collection, Sequence

import numpy as np

from assay.errors import AssayError
from assay.generate import Options
from assay.generate.loop import generate
from assay.progress import track
from assay.session import Logits, Rows, Session


def choose(
    logits: Logits, seen: Sequence[int], options: Options, random: np.random.Generator
) -> int:
    """`seen` is the row so far, with its prompt."""
    highest(logits)
    scores = processed(logits, seen, options)
    return int(scores.argmax()) if options.is_greedy else sample(scores, random)


def processed(logits: Logits, seen: Sequence[int], options: Options) -> Logits:
    """Up to a constant. A token that may not be drawn has minus infinity."""
    scores, penalty = logits, options.repetition_penalty
    if penalty != 1:
        scores, repeated = logits.copy(), np.array(seen)
        own = logits[repeated]
        scores[repeated] = np.where(own < 0, own * penalty, own / penalty)
    if options.is_greedy:
        return scores
    with np.errstate(over="ignore"):  # at a temperature near zero, all but the best fall away
        scaled = (scores - scores.max()) / np.float64(options.temperature or 1)
        scores = scaled.astype(np.float32)
    if options.top_k is not None and options.top_k < len(scores):
        scores[scores < np.partition(scores, -options.top_k)[-options.top_k]] = -np.inf
    if options.top_p is not None and options.top_p < 1:
        rising = np.sort(scores)
        mass = np.exp(rising).cumsum(dtype=np.float64)
        dropped = np.searchsorted(mass, (1 - options.top_p) * mass[-1], side="right")
        scores[scores < rising[min(int(dropped), len(rising) - 1)]] = -np.inf
    return scores


def highest(logits: Logits) -> np.float32:
    if not np.isfinite(found := logits.max()):
        raise AssayError(
            "the model's logits are not finite. Check its weights, or try a variant in fp32."
        )
    return found


def sample(logits: Logits, random: np.random.Generator) -> int:
    """One token, at temperature 1."""
    cumulative = np.exp(logits - highest(logits)).cumsum(dtype=np.float64)
    return int(np.searchsorted(cumulative, random.random() * cumulative[-1], side="right"))


def write_samples(
    session: Session, prompts: Rows, ends: Collection[int], numbers: Sequence[int], length: int
) -> list[list[int]]:
    """One row of `length` tokens per number. The number picks the row's prompt and its seed.

    A row that reaches an end token goes on with another prompt, as documents do in training.
    """
    rows = [_SampleRow(prompts, ends, number) for number in numbers]

    def take(logits: Logits) -> list[int]:
        return [row.next(own) for row, own in zip(rows, logits, strict=True)]

    session.reset()
    first = [row.given.popleft() for row in rows]
    steps = generate(session, [[token] for token in first], take)
    columns = [first, *(next(steps) for _ in track(range(length - 1), "tokens per row"))]
    return [list(row) for row in zip(*columns, strict=True)]


class _SampleRow:
    def __init__(self, prompts: Rows, ends: Collection[int], number: int) -> None:
        self._prompts = prompts
        self._ends = ends
        self._random = np.random.default_rng([number, *prompts[number % len(prompts)]])
        self.given = deque(prompts[number % len(prompts)])

    def next(self, logits: Logits) -> int:
        if self.given:
            return self.given.popleft()
        token = sample(logits, self._random)
        if token in self._ends:
            self.given.extend(self._prompts[int(self._random.integers(len(self._prompts)))])
        return token
