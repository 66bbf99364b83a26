"""The matrices of GPTQ and AWQ checkpoints, with their integers unchanged.

A matrix `name` is `name.qweight`, `name.qzeros`, `name.scales` and, in GPTQ, `name.g_idx`: each
input's group. Integers lie in 32-bit words, lowest bits first.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from assay.config import GROUP_SIZES
from assay.errors import AssayError
from assay.model.outline import Linear
from assay.sources.quantization_config import Packing
from assay.sources.tensors import Tensors
from assay.weights import Bytes, QuantizedWeight, pack, to_fp16, unpack

SUFFIXES = ("qweight", "qzeros", "scales", "g_idx")

_WORD = 32
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight columns is
_FASTEST_GROUP = 128


class PackedMatrix:
    def __init__(self, tensors: Tensors, linear: Linear, packing: Packing, rows: slice) -> None:
        """It stands for these `rows` of the stored `linear`."""
        self._tensors, self._linear, self._packing, self._rows = tensors, linear, packing, rows
        self._where = f"{tensors.folder}: {linear.name}"
        name, outputs, inputs = linear.name, linear.outputs, linear.inputs
        # gptqmodel can give single matrices other bits and groups than the settings state.
        words = np.prod(tensors.shapes[f"{name}.qweight"], dtype=np.int64)
        bits, odd = divmod(int(words) * _WORD, outputs * inputs)
        self._bits = packing.bits if odd or tensors.dtypes[f"{name}.qweight"] != "I32" else bits
        packing.check_bits(self._bits, self._where)
        self._groups = (*tensors.shapes.get(f"{name}.scales", ()), 1)[0]
        per_word = _WORD // self._bits
        across = -(-outputs // per_word)
        shape = (inputs, across) if packing.layout == "gemm" else (inputs // per_word, outputs)
        tensors.require(f"{name}.qweight", shape, ("I32",))
        tensors.require(f"{name}.scales", (self._groups, outputs))
        tensors.require(f"{name}.qzeros", (self._groups, across), ("I32",))
        if f"{name}.g_idx" in tensors:
            tensors.require(f"{name}.g_idx", (inputs,), ("I32", "I64"))

    def read(self) -> QuantizedWeight:
        words = self._part("qweight")
        integers = (
            self._fields(words).T if self._packing.layout == "gemm" else self._fields(words.T)
        )
        owners, permutation = self._owners(), None
        if (np.diff(owners) < 0).any():
            permutation = np.argsort(owners, kind="stable").astype(np.int32)
            owners, integers = owners[permutation], integers[:, permutation]
        groups = owners[:: self._group_size(owners)]
        zero_points = np.ascontiguousarray(self._zero_points()[groups].T)
        scales = to_fp16(f"{self._where}.scales", self._part("scales")[groups].T)
        return QuantizedWeight(
            packed=np.ascontiguousarray(pack(integers, self._bits)),
            scales=np.ascontiguousarray(scales),
            zero_points=None if (zero_points == 2 ** (self._bits - 1)).all() else zero_points,
            bits=self._bits,
            permutation=permutation,
        ).rows(self._rows)

    def check_values(self) -> None:
        """What the small tensors show to be wrong, without reading the weights."""
        self._group_size(np.sort(self._owners()))
        # auto-gptq writes zeros for a bias that the layer does not have.
        is_extra = not self._linear.has_bias and self._linear.bias in self._tensors
        if is_extra and self._part("bias").any():
            raise AssayError(
                f"{self._where} has a bias, but config.json gives it none. "
                "Use the config that belongs to these weights."
            )

    def wrapped_zero_points(self) -> int:
        """auto-gptq stores a zero point of 0 as -1, which overwrites the rest of its word."""
        if self._packing.layout != "gptq" or self._packing.by_gptqmodel:
            return 0
        return int((self._zero_points()[:, self._rows] == 0).sum())

    def _part(self, suffix: str) -> NDArray[Any]:
        return self._tensors[f"{self._linear.name}.{suffix}"]

    def _fields(self, words: NDArray[Any]) -> Bytes:
        """Unpack the last axis."""
        fields = unpack(np.ascontiguousarray(words).view(np.uint8), self._bits)
        if self._packing.layout == "gemm":
            return fields.reshape(len(words), -1, 8)[..., _AWQ_NIBBLES].reshape(len(words), -1)
        return fields

    def _zero_points(self) -> Bytes:
        """`[groups, outputs]`. The first GPTQ format stores them less one."""
        words, top = self._part("qzeros").view(np.uint32), 2**self._bits - 1
        if self._packing.layout != "gptq":
            fields = self._fields(words)
        elif self._packing.by_gptqmodel:  # it subtracts from whole words, so a 0 borrows
            fields = self._fields(words + np.uint32((2**_WORD - 1) // top))
        else:
            fields = (self._fields(words) + np.uint8(1)) & top
        return fields[:, : self._linear.outputs]

    def _owners(self) -> NDArray[np.int64]:
        """Each input's group."""
        inputs, size = self._linear.inputs, self._packing.group_size
        if f"{self._linear.name}.g_idx" in self._tensors:
            owners = self._part("g_idx").astype(np.int64)
        else:
            owners = np.arange(inputs) // (inputs if size == -1 else size)
        if (owners.min(), owners.max()) != (0, self._groups - 1):
            raise AssayError(
                f"{self._where} has scales for {self._groups} groups, but its inputs are in groups "
                f"{owners.min()} to {owners.max()}. Check group_size, or download it again."
            )
        return owners

    def _group_size(self, owners: NDArray[np.int64]) -> int:
        """One that the kernels take. A larger group becomes several with the same scale."""
        boundaries = np.flatnonzero(np.diff(owners)) + 1
        if not len(boundaries):
            return _FASTEST_GROUP
        for size in sorted(GROUP_SIZES, reverse=True):
            if not (boundaries % size).any():
                return size
        raise AssayError(
            f"{self._where} has groups that are no multiple of {min(GROUP_SIZES)} inputs, which "
            "the int8 and int4 kernels need. Use the model's float original."
        )


def as_gptq(name: str, weight: QuantizedWeight, less_one: bool) -> dict[str, NDArray[Any]]:
    """The tensors of one matrix. `less_one` is the first format, which has no zero point of 0."""
    outputs, inputs = weight.shape
    if outputs % (_WORD // weight.bits):
        raise AssayError(f"the {outputs} outputs of {name} fill no whole words. Use another model.")
    zero_points = weight.zero_points
    if zero_points is None:
        zero_points = np.full(weight.scales.shape, 2 ** (weight.bits - 1), np.uint8)
    zeros = pack(zero_points.T - np.uint8(less_one), weight.bits)
    return {
        f"{name}.qweight": np.ascontiguousarray(weight.packed).view(np.int32).T,
        f"{name}.qzeros": np.ascontiguousarray(zeros).view(np.int32),
        f"{name}.scales": weight.scales.T,
        f"{name}.g_idx": np.arange(inputs, dtype=np.int32) // weight.group_size,
    }
