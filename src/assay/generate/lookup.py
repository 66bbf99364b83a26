"""Prompt lookup: guess that the text goes on as it did after the same tokens before."""

from collections import defaultdict, deque
from collections.abc import Sequence

_LONGEST_KEY = 3  # tokens
_DRAFTS = (1, 2, 3, 5, 7)  # the lengths that are tried
# How often a guess is right after a match of 1, 2, ... tokens, until a text shows its own rates.
_USUAL = (0.15, 0.3, 0.45, 0.6, 0.7, 0.75, 0.8, 0.9)
_USUAL_WEIGHT = 4  # as so many guesses
_LEAST_GAIN = 1.05
_PATIENCE = 100  # steps until a draft's cost is measured again, for each step that it would waste


class Guesser:
    """Follows one text. It checks every guess, so it learns even while nothing is proposed."""

    def __init__(self, text: Sequence[int]) -> None:
        self._text = list(text)
        self._after = {
            tuple(text[end - length : end]): end
            for length in range(1, _LONGEST_KEY + 1)
            for end in range(length, len(text))
        }
        self._source = self._matched = 0  # the guess is the token at `source`
        self._right = [_USUAL_WEIGHT * rate for rate in _USUAL]
        self._tried = [float(_USUAL_WEIGHT)] * len(_USUAL)

    def add(self, token: int) -> None:
        text = self._text
        if self._matched:
            is_right, kind = text[self._source] == token, min(self._matched, len(_USUAL)) - 1
            self._right[kind] += is_right
            self._tried[kind] += 1
            self._source, self._matched = self._source + 1, (self._matched + 1) * is_right
        for length in range(1, _LONGEST_KEY + 1):
            self._after[tuple(text[-length:])] = len(text)
        text.append(token)
        for length in range(min(_LONGEST_KEY, len(text)), self._matched, -1):
            if source := self._after.get(tuple(text[-length:])):
                self._source, self._matched = source, length
                break

    def guess(self, most: int) -> tuple[list[int], list[float]]:
        """The next tokens, each with the chance that it and those before it are right."""
        tokens = self._text[self._source : self._source + most] if self._matched else []
        chances, chance = [], 1.0
        for at in range(len(tokens)):
            kind = min(self._matched + at, len(_USUAL)) - 1
            chances.append(chance := chance * self._right[kind] / self._tried[kind])
        return tokens, chances


class Drafter:
    """Proposes as much of a guess as pays on one session, by the times that its steps took."""

    def __init__(self) -> None:
        self._steps = 0
        self._plain_s = deque[float](maxlen=3)  # the least counts, since noise only adds time
        self._costs = defaultdict[int, deque[float]](lambda: deque(maxlen=3))  # in plain steps
        self._measured_at: dict[int, int] = {}

    def draft(self, guesser: Guesser, room: int) -> list[int]:
        tokens, chances = guesser.guess(max(min(room, _DRAFTS[-1]), 0) if self._plain_s else 0)
        best, most, cost = 0, _LEAST_GAIN, 1.0
        for length in (length for length in _DRAFTS if length <= len(tokens)):
            cost = (known := self._cost(length)) or cost
            if (gain := (1 + sum(chances[:length])) / cost) > most:
                best, most = length, gain
            if known is None:  # so a slow session wastes only its shortest draft
                break
        return tokens[:best]

    def took(self, length: int, seconds: float) -> None:
        """After a step with a draft of that length."""
        self._steps += 1
        if length:
            self._costs[length].append(seconds / min(self._plain_s))
            self._measured_at[length] = self._steps
        else:
            self._plain_s.append(seconds)

    def _cost(self, length: int) -> float | None:
        if length not in self._measured_at:
            return None
        cost = max(min(self._costs[length]), 1)
        is_recent = self._steps - self._measured_at[length] <= _PATIENCE * max(cost - 1, 0.5)
        return cost if is_recent else None
