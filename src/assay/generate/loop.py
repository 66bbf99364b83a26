"""The one token loop. Timing, the built-in texts and users' answers all go through it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from assay.errors import AssayError
from assay.generate.lookup import Drafter, Guesser

if TYPE_CHECKING:  # a benchmark's job imports this module, and no numpy
    from assay.session import Logits, Rows, Session


def greedy(logits: Logits) -> list[int]:
    return logits.argmax(axis=1).tolist()


def drafter_for(session: Session) -> Drafter | None:
    """If the session, which is still empty, has the setting `speculate`."""
    if session.speculates and not session.can_truncate:
        raise AssayError("speculate needs a model that can forget its last tokens. Leave it out.")
    return Drafter() if session.speculates else None


def generate(
    session: Session,
    prompts: Rows,
    choose: Callable[[Logits], list[int]] = greedy,
    drafter: Drafter | None = None,
    cached: Sequence[int] = (),
) -> Iterator[list[int]]:
    """Append `prompts` to the cache, then yield one token per row for as long as asked.

    `choose` is given `[batch, vocabulary]`. A token is fed only when the next one is asked for.
    With a `drafter`, a single row speculates from its `cached` tokens and its prompt. The cache may
    then be ahead of the tokens that were yielded.
    """
    tokens = choose(session.feed(prompts))
    if drafter and len(prompts) == 1:
        yield from _speculate(session, Guesser([*cached, *prompts[0]]), drafter, tokens[0], choose)
    while True:
        yield tokens
        tokens = choose(session.feed([[token] for token in tokens]))


def _speculate(
    session: Session,
    guesser: Guesser,
    drafter: Drafter,
    token: int,
    choose: Callable[[Logits], list[int]],
) -> Iterator[list[int]]:
    """A draft only supplies logits early. Each token is still chosen from its own, in order."""
    while True:
        yield [token]
        guesser.add(token)
        held = session.lengths[0] + 1
        draft = drafter.draft(guesser, room=session.span - held)
        start = time.perf_counter()
        logits = session.feed_all([[token, *draft]])[0] if draft else session.feed([[token]])
        seconds, right = time.perf_counter() - start, 0
        while (token := choose(logits[right : right + 1])[0]) in draft[right : right + 1]:
            yield [token]
            guesser.add(token)
            right += 1
        start = time.perf_counter()
        if right < len(draft):
            session.truncate(held + right)
        drafter.took(len(draft), seconds + time.perf_counter() - start)


def keep_prefix(session: Session, cached: Sequence[int], rows: Rows) -> int:
    """Cut a cache that holds the one row `cached` to what `rows` start with, and return its length.

    A batch keeps nothing.
    """
    kept = 0
    if len(rows) == 1:
        row = rows[0][:-1]  # the last token is fed for its logits
        differences = (n for n, (a, b) in enumerate(zip(row, cached, strict=False)) if a != b)
        kept = next(differences, min(len(row), len(cached)))
        if kept < len(cached) and not session.can_truncate:
            kept = 0
    session.truncate(kept)
    return kept
