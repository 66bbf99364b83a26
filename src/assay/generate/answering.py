"""Answers, token by token, until each has a reason to end."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from assay.generate import Options
from assay.generate.loop import PrefixCache
from assay.generate.sampling import choose
from assay.generate.streaming import Characters, StopWords
from assay.session import Logits

Finish = Literal["end", "stop", "length", "context", "interrupted"]
OnText = Callable[[str], object]


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]  # with the end token, or those of the stop word
    finish: Finish
    prompt_tokens: int
    cached_tokens: int  # of the prompt, which did not have to be fed
    first_token_ms: float
    decode_tokens_per_s: float | None  # None for an answer of one token
    rolled: bool  # a static cache was full, so the model lost sight of some of the text


class Draft:
    """An answer while it is being written. `number` gives it a random stream of its own."""

    def __init__(
        self,
        prompt: Sequence[int],
        options: Options,
        ends: Collection[int],
        characters: Characters,
        number: int,
        on_text: OnText | None,
    ) -> None:
        self.prompt, self.tokens = list(prompt), list[int]()
        self.finish: Finish | None = None
        self._options, self._ends, self._on_text = options, ends, on_text
        self._characters, self._stop_words = characters, StopWords(options.stop)
        self._random = np.random.default_rng(
            None if options.seed is None else [options.seed, number]
        )
        self._text = ""
        self._fed = len(prompt), 0
        self._start = self._first = self._last = 0.0

    @property
    def row(self) -> list[int]:
        return self.prompt + self.tokens

    def begin(self, start: float, cached: int) -> None:
        if not self.tokens:
            self._start, self._fed = start, (len(self.prompt), cached)

    def take(self, logits: Logits) -> None:
        token = choose(logits, self.row, self._options, self._random)
        self._last = time.perf_counter()
        self._first = self._first or self._last
        self.tokens.append(token)
        if token in self._ends:
            self.finish = "end"
            return
        self._show(self._stop_words.add(self._characters.add(token)))
        if self._stop_words.found:
            self.finish = "stop"
        elif len(self.tokens) == self._options.max_new_tokens:
            self.finish = "length"

    def close(self, span: int) -> Answer:
        """`span` is the session's."""
        assert self.finish is not None
        self._show(self._stop_words.add(self._characters.rest()) + self._stop_words.rest())
        later = len(self.tokens) - 1
        rate = later / (self._last - self._first) if later else None
        first_ms = (self._first - self._start) * 1000
        return Answer(
            self._text,
            self.tokens,
            self.finish,
            *self._fed,
            first_ms,
            rate,
            len(self.row) - 1 > span,
        )

    def _show(self, piece: str) -> None:
        self._text += piece
        if piece and self._on_text:
            self._on_text(piece)


def write(
    cache: PrefixCache, drafts: Sequence[Draft], room: int, halts: Callable[[], bool] = bool
) -> None:
    """Until every draft has a `finish`. No row is fed more than `room` tokens."""
    while batch := [draft for draft in drafts if not draft.finish]:
        start = time.perf_counter()
        logits, cached = cache.start([draft.row for draft in batch])
        for draft in batch:
            draft.begin(start, cached)
        while True:
            for draft, own in zip(batch, logits, strict=True):
                if not draft.finish:
                    draft.take(own)
                if not draft.finish and halts():
                    draft.finish = "interrupted"
                if not draft.finish and len(draft.prompt) + len(draft.tokens) > room:
                    draft.finish = "context"
            # Finished rows are fed along. Once one of them is full, the others start again.
            if all(draft.finish for draft in batch) or max(cache.session.lengths) >= room:
                break
            logits = cache.extend([draft.tokens[-1:] for draft in batch])
