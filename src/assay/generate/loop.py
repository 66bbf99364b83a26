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


class PrefixCache:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._rows: list[list[int]] = []

    def clear(self) -> None:
        self._rows = []

    def start(self, rows: Rows) -> tuple[Logits, int]:
        """Each row's last logits, and how many tokens were cached already. A batch has none."""
        kept = 0
        if len(rows) == len(self._rows) == 1:
            row, held = rows[0][:-1], self._rows[0]  # the last token is fed for its logits
            differences = (n for n, (a, b) in enumerate(zip(row, held, strict=False)) if a != b)
            kept = next(differences, min(len(row), len(held)))
            if kept < len(held) and not self.session.can_truncate:
                kept = 0
        self._rows = []
        self.session.truncate(kept)
        self._rows = [list(row[:kept]) for row in rows]
        return self.extend([row[kept:] for row in rows]), kept

    def extend(self, rows: Rows) -> Logits:
        # If the call is cut short, nobody knows what the cache holds.
        held, self._rows = self._rows, []
        logits = self.session.feed(rows)
        for own, row in zip(held, rows, strict=True):
            own += row
        self._rows = held
        return logits
