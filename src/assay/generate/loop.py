"""The one token loop. Timing, the built-in texts and users' answers all go through it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a benchmark's job imports this module, and no numpy
    from assay.session import Logits, Rows, Session


def greedy(logits: Logits) -> list[int]:
    return logits.argmax(axis=1).tolist()


def generate(
    session: Session, prompts: Rows, choose: Callable[[Logits], list[int]] = greedy
) -> Iterator[list[int]]:
    """Append `prompts` to the cache, then yield one token per row for as long as asked.

    `choose` is given `[batch, vocabulary]`. A token is fed only when the next one is asked for.
    """
    tokens = choose(session.feed(prompts))
    while True:
        yield tokens
        tokens = choose(session.feed([[token] for token in tokens]))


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
