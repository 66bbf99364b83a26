"""How likely a model finds the continuations of a text. What two texts start with is fed once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from assay.generate.loop import keep_prefix
from assay.generate.sampling import highest
from assay.session import Logits, Session

Tokens = list[int]

_CHUNK = 256  # positions whose logits are held at once
_MOST_STEPS = 3  # tokens of a usual continuation, up to which they are fed one by one


class Likelihood(NamedTuple):
    log: float
    is_greedy: bool  # whether each token was the likeliest


def _of(token: int, logits: Logits) -> Likelihood:
    return Likelihood(float(logits[token]) - _log_total(logits), int(logits.argmax()) == token)


def _log_total(logits: Logits) -> float:
    top = highest(logits)
    return float(top) + float(np.log(np.exp(logits - top).sum(dtype=np.float64)))


@contextmanager
def scoring(session: Session, lengths: Sequence[int]) -> Iterator["Scorer"]:
    """For continuations of these `lengths`.

    Short ones need only the last logits of each call. For long ones every call asks for all
    positions, because a runtime may load another graph each time that this changes. A
    recurrent model always steps: transformers may ignore its state when given several tokens.
    """
    session.reset()
    is_long = sum(lengths) > _MOST_STEPS * len(lengths)
    before, session.speculates = session.speculates, is_long and session.can_truncate
    try:
        yield Scorer(session)
    finally:
        session.speculates = before


class Scorer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._cached: list[Tokens] = []

    def likelihoods(self, context: Tokens, continuations: Sequence[Tokens]) -> list[Likelihood]:
        first = self._next(context)
        return [self._finish(context, one, _of(one[0], first)) for one in continuations]

    def likeliest(self, context: Tokens, choices: Sequence[Tokens]) -> int:
        """The first of equals. A choice is not followed if its first token alone rules it out."""
        first, alike = self._next(context), defaultdict(list)
        for index, choice in enumerate(choices):
            alike[choice[0]].append(index)
        total, logs = _log_total(first), np.full(len(choices), -np.inf)
        for token in sorted(alike, key=lambda token: -first[token]):
            start = Likelihood(float(first[token]) - total, False)
            if start.log < logs.max():
                break
            group = [choices[index] for index in alike[token]]
            whole = [self._finish(context, choice, start).log for choice in group]
            logs[alike[token]] = _exclusive(group, whole)
        return int(logs.argmax())

    def _next(self, context: Tokens) -> Logits:
        (logits,) = self._after(context[:-1], context[-1:])
        return logits.copy()

    def _finish(self, context: Tokens, tokens: Tokens, first: Likelihood) -> Likelihood:
        later = zip(tokens[1:], self._after(context, tokens[:-1]), strict=True)
        parts = [first, *(_of(token, logits) for token, logits in later)]
        return Likelihood(sum(part.log for part in parts), all(part.is_greedy for part in parts))

    def _after(self, known: Tokens, more: Tokens) -> Iterator[Logits]:
        """The logits after each token of `more`, which follows `known`."""
        if not more:
            return
        session, row = self._session, known + more
        cached, self._cached = self._cached, []  # unknown, if this call is cut short
        if not session.can_truncate and cached != [known]:
            cached = []
        kept = keep_prefix(session, cached, [row[: len(known) + 1]])
        if session.speculates:
            for start in range(kept, len(row), _CHUNK):
                logits = session.feed_all([row[start : start + _CHUNK]])[0]
                yield from logits[max(len(known) - start, 0) :]
        else:
            yield session.feed([row[kept : len(known) + 1]])[0]
            yield from (session.feed([[token]])[0] for token in more[1:])
        self._cached = [row]


def _exclusive(choices: Sequence[Tokens], logs: Sequence[float]) -> list[float]:
    """The likelihood of "1" includes that of "10", which could then never win."""
    own: dict[tuple[int, ...], float] = {}
    for choice, log in sorted(zip(choices, logs, strict=True), key=lambda pair: -len(pair[0])):
        start = tuple(choice)
        longer = [n for one, n in own.items() if one != start and one[: len(start)] == start]
        rest = 1 - sum(np.exp(n - log) for n in longer)
        own.setdefault(start, log + float(np.log(rest)) if rest > 0 else -np.inf)
    return [own[tuple(choice)] for choice in choices]
