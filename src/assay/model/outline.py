"""What the stages know of any model, however its graph is made: its tensors and its cache."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar

PARTS = ("key", "value")
Caches = dict[tuple[int, str], tuple[int, int]]  # by layer and part: the heads, and their width
States = dict[tuple[int, str], tuple[int, ...]]  # likewise: the shape for one row


@dataclass(frozen=True)
class Linear:
    name: str  # the module's path
    outputs: int
    inputs: int
    has_bias: bool = False

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"

    @property
    def bias(self) -> str:
        return f"{self.name}.bias"


@dataclass(frozen=True)
class Outline(ABC):
    exporter: ClassVar[str]  # as manifests and the report name it

    model_type: str
    vocabulary: int
    context: int
    embedding: Linear
    head: Linear  # the embedding itself when they are tied

    @property
    @abstractmethod
    def by_layer(self) -> list[list[Linear]]:
        """The matrices other than the tables."""

    @property
    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a checkpoint must hold."""

    @property
    @abstractmethod
    def caches(self) -> Caches: ...

    @property
    @abstractmethod
    def window(self) -> int | None:
        """Of the layers that have one."""

    @property
    def states(self) -> States:
        """What recurrent layers keep. A graph that has any takes one token at a time."""
        return {}

    @property
    def attends_only(self) -> bool:
        """Whether each layer keeps keys and values of its own, and nothing else."""
        return True

    @property
    def rotary_thresholds(self) -> tuple[int, ...]:
        return ()

    @property
    def tied(self) -> bool:
        return self.head == self.embedding

    @property
    def tables(self) -> list[Linear]:
        return [self.embedding] if self.tied else [self.embedding, self.head]

    @property
    def parts(self) -> list[list[Linear]]:
        """The matrices of each layer, then the embedding, then the head if it is another."""
        return self.by_layer + [[table] for table in self.tables]

    @property
    def matrices(self) -> list[Linear]:
        """Everything that gets quantized, a tied embedding once."""
        return [matrix for part in self.parts for matrix in part]

    @property
    def vectors(self) -> list[str]:
        """All other tensors: norms and biases, and in a traced model routers and positions."""
        matrices = {matrix.weight for matrix in self.matrices}
        return [name for name in self.shapes if name not in matrices]

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def cached(self, length: int) -> int:
        """How many values all layers together keep for a row of so many tokens."""
        per_token = sum(map(math.prod, self.caches.values()))
        return length * per_token + sum(map(math.prod, self.states.values()))

    @property
    def widest(self) -> int:
        """The most values that a layer's matrix takes or gives for one token."""
        return max((max(m.inputs, m.outputs) for part in self.by_layer for m in part), default=0)


# The embedding or the head as two matrices, so that each may have its own precision.
#
# A tokenizer numbers its tokens roughly from the most common to the rarest. The first eighth of the
# rows then makes most of what quantizing the whole table loses.

_COMMON_SHARE = 8


def bands(table: Linear) -> dict[Linear, slice]:
    """The common tokens' rows and the rare ones'."""
    common = -(-table.outputs // _COMMON_SHARE)
    return {
        Linear(f"{table.name}.common", common, table.inputs): slice(common),
        Linear(f"{table.name}.rare", table.outputs - common, table.inputs): slice(common, None),
    }


def pieces(matrix: Linear, whole: Container[Linear]) -> dict[Linear, slice]:
    """The matrix itself if it is among the `whole` ones, and otherwise its bands."""
    return {matrix: slice(None)} if matrix in whole else bands(matrix)
