"""The one token loop. Timing, the built-in texts and users' answers all go through it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from assay.errors import AssayError
from assay.generate.lookup import Drafter, Guesser

if TYPE_CHECKING:  # a benchmark's job imports this module, and no numpy
    from assay.session import Logits, Rows, Session

# On top of a cache, some runtimes take a batch's prompts one by one, which fewer do not repay.
_LEAST_SHARED = 16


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


def shared_length(rows: Rows) -> int:
    """Of the start that all `rows` have."""
    columns = enumerate(zip(*rows, strict=False))
    return next((n for n, tokens in columns if len(set(tokens)) > 1), min(map(len, rows)))


def keep_prefix(session: Session, cached: Rows, rows: Rows) -> int:
    """Cut a cache that holds `cached` to what all those and `rows` start with; return its length.

    A session cannot copy one row's cache to another, so a batch of another size keeps nothing.
    """
    kept = 0
    if len(rows) == len(cached):
        # The last token is fed for its logits.
        kept = shared_length([*cached, *(row[:-1] for row in rows)])
        is_cut = kept < max(session.lengths, default=0)
        if (is_cut and not session.can_truncate) or (len(rows) > 1 and kept < _LEAST_SHARED):
            kept = 0
    session.truncate(kept)
    return kept
