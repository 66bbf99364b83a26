"""The token loop."""

from collections.abc import Callable, Iterator

from assay.session import Logits, Rows, Session

Chooser = Callable[[Logits], list[int]]  # [batch, vocabulary] → one token per row


def greedy(logits: Logits) -> list[int]:
    return logits.argmax(axis=1).tolist()


def generate(session: Session, prompts: Rows, choose: Chooser = greedy) -> Iterator[list[int]]:
    """Append `prompts` to the cache, then yield one token per row for as long as asked.

    A token is fed only when the next one is asked for.
    """
    tokens = choose(session.feed(prompts))
    while True:
        yield tokens
        tokens = choose(session.feed([[token] for token in tokens]))
