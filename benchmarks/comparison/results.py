"""One model's measurements, and ratios with their intervals."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, Self

from assay import layout
from assay.model.configuration import read_architecture
from assay.records import Record
from comparison.build_cost import COST
from comparison.entries import EVERY, HEATS, NEW_TOKENS, heat_of
from comparison.heats import HEAT
from comparison.quality import QUALITY

DECODE, FIRST = "decode_s", "first_token_s"


@dataclass(frozen=True)
class Estimate:
    """A median, and an interval that holds the true one nine times in ten or more.

    The interval is the sign test's, so it assumes nothing about the shape of the noise. Under five
    samples it is their range.
    """

    middle: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        ordered, count = sorted(samples), len(samples)
        outside = 0
        while sum(math.comb(count, k) for k in range(outside + 2)) <= 0.05 * 2**count:
            outside += 1
        return cls(median(ordered), ordered[outside], ordered[-1 - outside])

    def __format__(self, style: str) -> str:
        return f"{self.middle:{style}} ({self.low:{style}}–{self.high:{style}})"  # noqa: RUF001


class Results:
    def __init__(self, model: str, heats: Iterable[str] = HEATS) -> None:
        self.model = model
        self.heats = {
            name: Record.read(Path(HEAT.format(model=model, heat=name))).model_dump()
            for name in heats
        }

    @cached_property
    def costs(self) -> list[dict[str, Any]]:
        return Record.read(Path(COST.format(model=self.model))).model_dump()["rounds"]

    def quality(self, name: str) -> dict[str, Any]:
        entry = EVERY[name].scored_as or name
        return Record.read(Path(QUALITY.format(model=self.model, entry=entry))).model_dump()

    def samples(self, heat: str, name: str, value: Callable[[Any], float]) -> list[float]:
        rounds = self.heats[heat_of(name, heat)]["rounds"]
        return [value(turns[name]) for turns in rounds if name in turns]

    def rates(self, heat: str, name: str) -> list[float]:
        tokens = HEATS[heat].batch * (NEW_TOKENS - 1)
        return self.samples(heat, name, lambda turn: tokens / turn[DECODE])

    def first_token_ms(self, heat: str, name: str) -> list[float]:
        return self.samples(heat, name, lambda turn: turn[FIRST] * 1000)

    def peak_memory_mb(self, heat: str, name: str) -> float:
        return max(self.samples(heat, name, lambda turn: turn["peak_memory_mb"]))

    def lead(self, heat: str, clock: str, ours: str, peers: Sequence[str]) -> Estimate:
        """How many times as fast as the fastest of `peers`, with each ratio from one round."""
        ratios = [
            [
                turns[peer][clock] / turns[ours][clock]
                for turns in self.heats[heat_of(peer, heat)]["rounds"]
                if {ours, peer} <= set(turns)
            ]
            for peer in peers
        ]
        return Estimate.of(min(ratios, key=median))

    def limits(self, name: str) -> list[float]:
        """Tokens per second in each round, if reading the weights and an fp32 cache were all."""
        model = read_architecture(Path(layout.SOURCE.format(model=self.model)))
        tokens = HEATS["short"].sequence + NEW_TOKENS / 2
        cache = 2 * len(model.layers) * model.kv_heads * model.head_dim * tokens * 4
        read = self.quality(name)["size_mb"] * 1e6 + cache
        return [rate * 1e9 / read for rate in self.heats["short"]["bandwidth_gb_per_s"]]
