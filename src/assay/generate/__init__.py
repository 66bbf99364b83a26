"""Producing tokens, against `Session`. Here is what users set, and what they get."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from assay.errors import AssayError

Finish = Literal["end", "stop", "length", "context", "interrupted"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Greedy unless `temperature` is above 0, or is left out beside `top_k` or `top_p`."""

    max_new_tokens: int = 512
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    end_tokens: Sequence[int] = ()

    def __post_init__(self) -> None:
        for name in ("stop", "end_tokens"):
            object.__setattr__(self, name, _several(getattr(self, name)))
        temperature = 0 if self.temperature is None else _number(self.temperature)
        top_p = 1 if self.top_p is None else _number(self.top_p)
        penalty = _number(self.repetition_penalty)
        rules = {
            "max_new_tokens": (is_whole(self.max_new_tokens, 1), "a whole number from 1"),
            "temperature": (0 <= temperature < math.inf, "a number from 0"),
            "top_k": (self.top_k is None or is_whole(self.top_k, 1), "a whole number from 1"),
            "top_p": (0 < top_p <= 1, "a number above 0, up to 1"),
            "repetition_penalty": (0 < penalty < math.inf, "a number above 0"),
            "seed": (self.seed is None or is_whole(self.seed, 0), "a whole number from 0"),
            "stop": (
                all(isinstance(word, str) and word for word in self.stop),
                "text that is not empty",
            ),
            "end_tokens": (all(is_whole(token, 0) for token in self.end_tokens), "token ids"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise AssayError(f"{name} is {getattr(self, name)!r}. Use {wanted}.")

    @property
    def is_greedy(self) -> bool:
        if self.temperature is None:
            return self.top_k is None and self.top_p is None
        return self.temperature == 0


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


def _several(given: object) -> tuple[object, ...]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return tuple(given)
    return () if given is None else (given,)


def _number(value: object) -> float:
    """NaN, which is in no range, for anything else."""
    return float(value) if isinstance(value, Real) else math.nan


def is_whole(value: object, least: int) -> bool:
    return isinstance(value, Integral) and int(value) >= least
