"""Each matrix's precision and group size under a recipe's overrides and its size budget."""

import difflib
from collections.abc import Mapping
from fnmatch import fnmatchcase

from assay.config.base import KeyProblem
from assay.config.variant import BITS, GROUP_SIZES, MixedRecipe
from assay.errors import AssayError
from assay.model.families import HEAD
from assay.model.outline import Linear, Outline, bands, check_widths, dividing_group_size

# Four bits need small groups to keep their quality; eight do not, and large groups run faster.
_PREFERRED = {4: 32, 8: 128}
_SCALE_BITS, _VECTOR_BITS = 16, 32


def choose_group_size(outline: Outline, bits: int, requested: int | None) -> int:
    """A `requested` size may leave a short last group in each row, as an odd width always does."""
    return requested or max(dividing_group_size(outline, _PREFERRED[bits]), min(GROUP_SIZES))


def check_divides(
    method: str, name: str, outline: Outline, bits: int, requested: int | None
) -> None:
    """For a method that cannot write a short last group, and the model of that name."""
    size = choose_group_size(outline, bits, requested)
    if (dividing := dividing_group_size(outline, size)) != size:
        raise KeyProblem(
            "group_size",
            f"{method} needs one that divides every layer of {name}. "
            f"Use {dividing} or less, or leave group_size out.",
        )


def overridden(outline: Outline, recipe: MixedRecipe) -> dict[Linear, str]:
    """Where patterns meet, the one that matches fewer matrices wins."""
    names = {matrix.name.lower(): matrix for matrix in outline.matrices}
    names[HEAD] = outline.head  # its name even if it is tied
    matches = {}
    for pattern in recipe.overrides:
        forms = (pattern.lower(), f"*.{pattern.lower()}")
        matches[pattern] = {m for n, m in names.items() if any(fnmatchcase(n, f) for f in forms)}
        if not matches[pattern]:
            ends = {name.rsplit(".", 1)[-1] for name in names}
            near = difflib.get_close_matches(pattern, [*ends, *names], n=1, cutoff=0)
            raise AssayError(f"the override {pattern!r} matches no matrix. Did you mean {near[0]}?")
    winners: dict[Linear, str] = {}
    for pattern in sorted(matches, key=lambda pattern: len(matches[pattern])):
        for matrix in sorted(matches[pattern], key=lambda matrix: matrix.name):
            rival = winners.setdefault(matrix, pattern)
            is_tie = len(matches[rival]) == len(matches[pattern])
            if is_tie and recipe.overrides[rival] != recipe.overrides[pattern]:
                raise AssayError(
                    f"the overrides {rival!r} and {pattern!r} give {matrix.name} two precisions. "
                    "Narrow or remove one."
                )
    return {matrix: recipe.overrides[pattern] for matrix, pattern in winners.items()}


class Precisions:
    def __init__(self, outline: Outline, recipe: MixedRecipe) -> None:
        self._recipe, self._outline = recipe, outline
        if not recipe.takes_any_width:
            check_widths(outline)
        self.group_sizes = {
            name: choose_group_size(outline, bits, recipe.group_size) for name, bits in BITS.items()
        }
        if recipe.bits == 4:  # small groups are of no use to its matrices in 8 bits
            usual = choose_group_size(outline, 8, None)
            self.group_sizes["int8"] = max(self.group_sizes["int8"], usual)
        fixed = overridden(outline, recipe)
        self.free = [matrix for matrix in outline.matrices if matrix not in fixed]
        self.of = {m: fixed.get(m, f"int{recipe.bits}") for m in outline.matrices}
        if recipe.bits_per_weight is not None and self.bits_per_weight > recipe.bits_per_weight:
            raise AssayError(
                f"bits_per_weight {recipe.bits_per_weight:g} is less than the "
                f"{self.bits_per_weight + 0.005:.2f} that this recipe needs at the least. "
                "Raise it, or raise group_size."
            )

    @property
    def bits_per_weight(self) -> float:
        model = self._outline
        vectors = model.parameters - sum(m.outputs * m.inputs for m in model.matrices)
        if self._recipe.writes_factors:  # of each table, which may become two bands
            vectors += 2 * len(model.tables) * model.embedding.inputs
        matrices = sum(self._bits(*pair) for pair in self.of.items())
        return (vectors * _VECTOR_BITS + matrices) / model.parameters

    def spend_budget(self, losses: Mapping[Linear, float]) -> None:
        """Give 8 bits to the matrices that lose the most at 4, per bit that it costs.

        In `of`, a table gives way to its `bands` if they end up with different precisions.
        """
        assert self._recipe.bits_per_weight is not None
        left = (self._recipe.bits_per_weight - self.bits_per_weight) * self._outline.parameters
        tables = [table for table in self._outline.tables if table in self.free]
        choices = [m for m in self.free if m not in tables] + [b for t in tables for b in bands(t)]
        costs = {m: self._bits(m, "int8") - self._bits(m, "int4") for m in choices}
        for matrix in sorted(choices, key=lambda m: losses[m] / costs[m], reverse=True):
            fits = costs[matrix] <= left
            self.of[matrix] = "int8" if fits else "int4"
            left -= costs[matrix] * fits
        for table in tables:
            common, rare = bands(table)
            if self.of[common] == self.of[rare]:
                self.of[table] = self.of.pop(common)
                del self.of[rare]
            else:
                del self.of[table]
                self.of[rare] = self.of.pop(rare)  # after the common ones

    def _bits(self, matrix: Linear, precision: str) -> int:
        """A short last group counts in full, since ONNX Runtime pads it."""
        if precision not in BITS:
            return matrix.outputs * matrix.inputs * 16
        bits, size = BITS[precision], self.group_sizes[precision]
        per_group = size * bits + _SCALE_BITS + (0 if self._recipe.symmetric else bits)
        return matrix.outputs * -(-matrix.inputs // size) * per_group
