"""Quantized matrices in ONNX Runtime's own operators."""

from typing import BinaryIO

import onnx_ir as ir

from assay.config import GROUP_SIZES
from assay.runtimes.onnx.data_file import DataFile
from assay.runtimes.onnx.graph import VENDOR
from assay.weights import QuantizedWeight, pack

_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level; the only one that is fast on a CPU
_CUDA_GROUP = 128  # the largest that its 4-bit product takes


def in_cuda_groups(weight: QuantizedWeight) -> QuantizedWeight:
    """The same values, with repeated scales if CUDA needs smaller groups."""
    return weight.regrouped(min(weight.group_size, _CUDA_GROUP)) if weight.bits == 4 else weight


class NBits(DataFile):
    def __init__(self, graph: ir.Graph, file: BinaryIO, for_cuda: bool = False) -> None:
        super().__init__(graph, file)
        self._for_cuda, self._tables = for_cuda, set[str]()

    def rows(self, name: str, table: QuantizedWeight, tokens: ir.Value) -> ir.Value:
        """Before any product with the same table."""
        self._tables.add(name)
        table = self._fitted(name, table)
        blocks, scales, zero_points = self._quantized(name, table)
        rows = self.op(
            "GatherBlockQuantized",
            self.op("Reshape", blocks, self.constant([table.shape[0], -1])),
            tokens,
            scales,
            zero_points,
            domain=VENDOR,
            bits=table.bits,
            block_size=table.group_size,
            gather_axis=0,
            quantize_axis=1,
        )
        return self.slice(rows, 0, table.shape[1]) if table.shape[1] % table.group_size else rows

    def product(self, x: ir.Value, name: str, weight: QuantizedWeight) -> ir.Value:
        weight = self._fitted(name, weight)
        return self.op(
            "MatMulNBits",
            x,
            *self._quantized(name, weight),
            domain=VENDOR,
            N=weight.shape[0],
            K=weight.shape[1],
            bits=weight.bits,
            block_size=weight.group_size,
            accuracy_level=_INT8_ACTIVATIONS,
        )

    def _fitted(self, name: str, weight: QuantizedWeight) -> QuantizedWeight:
        """For CUDA, whose 4-bit lookup also misreads an odd row of zero points."""
        if not self._for_cuda:
            return weight
        weight = in_cuda_groups(weight)
        is_paired = name in self._tables and weight.bits == 4 and weight.zero_points is not None
        while is_paired and weight.scales.shape[1] % 2 and weight.group_size > min(GROUP_SIZES):
            weight = weight.regrouped(weight.group_size // 2)
        return weight

    def _quantized(
        self, name: str, weight: QuantizedWeight
    ) -> tuple[ir.Value, ir.Value, ir.Value | None]:
        blocks = self.store(name, weight.blocks)
        # The scales are exact in fp16, and the runtime folds this Cast on loading.
        scales = self.cast(self.store(f"{name}.scales", weight.scales), ir.DataType.FLOAT)
        if weight.zero_points is None:
            return blocks, scales, None
        zero_points = self.store(f"{name}.zero_points", pack(weight.zero_points, weight.bits))
        return blocks, scales, zero_points
