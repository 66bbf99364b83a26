"""Quantized matrices in standard operators: DequantizeLinear before a MatMul.

They are stored as `[inputs, outputs]`, the only form that runtimes fuse into an integer kernel.
Symmetric ones are signed and have no zero points.
"""

import numpy as np
import onnx_ir as ir

from assay.runtimes.onnx.data_file import DataFile
from assay.runtimes.onnx.nbits import in_cuda_groups
from assay.weights import Bytes, QuantizedWeight, pack, unpack

_TYPES = {
    (4, False): ir.DataType.UINT4,
    (4, True): ir.DataType.INT4,
    (8, False): ir.DataType.UINT8,
    (8, True): ir.DataType.INT8,
}


class Qdq(DataFile):
    def product(self, x: ir.Value, name: str, weight: QuantizedWeight) -> ir.Value:
        weight = in_cuda_groups(weight)  # ONNX Runtime fuses these operators into MatMulNBits
        (outputs, inputs), dtype = weight.shape, _TYPES[weight.bits, weight.zero_points is None]
        integers, scales, zero_points = self._stored(name, weight)
        width = _width(weight)
        if zero_points is not None:
            zero_points = self.view(zero_points, dtype, (weight.scales.shape[1], width))
        matrix = self.op(
            "DequantizeLinear",
            self.view(integers, dtype, (inputs, width)),
            self.cast(scales, ir.DataType.FLOAT),  # exact in fp16; a runtime folds it on loading
            zero_points,
            axis=0,
            block_size=weight.group_size,
        )
        product = self.op("MatMul", x, matrix)
        return product if width == outputs else self.slice(product, 0, outputs)

    def rows(self, name: str, table: QuantizedWeight, tokens: ir.Value) -> ir.Value:
        """Gather takes no 4-bit type, so it reads bytes, which a tied head shares."""
        integers, scales, zero_points = self._stored(name, table := in_cuda_groups(table))
        tokens = self.cast(tokens, ir.DataType.INT32)
        groups = self.constant(np.arange(table.shape[1]) // table.group_size, np.int32)
        values = self._integers(integers, tokens, table.bits)
        if zero_points is None:
            half, whole = (self.constant(2**n, np.int32) for n in (table.bits - 1, table.bits))
            values, zeros = self.op("Mod", self.op("Add", values, half), whole), half
        else:
            zeros = self._integers(zero_points, tokens, table.bits)
            zeros = self.op("Gather", zeros, groups, axis=-1)
        scales = self.cast(self._columns(scales, tokens), ir.DataType.FLOAT)
        steps = self.cast(self.op("Sub", values, zeros), ir.DataType.FLOAT)
        return self.op("Mul", steps, self.op("Gather", scales, groups, axis=-1))

    def _columns(self, matrix: ir.Value, indices: ir.Value) -> ir.Value:
        """`[batch, length, the matrix's rows]`."""
        return self.op("Transpose", self.op("Gather", matrix, indices, axis=1), perm=[1, 2, 0])

    def _integers(self, packed: ir.Value, tokens: ir.Value, bits: int) -> ir.Value:
        if bits == 8:
            return self.cast(self._columns(packed, tokens), ir.DataType.INT32)
        two, sixteen = self.constant(2, np.int32), self.constant(16, np.int32)
        pairs = self.cast(self._columns(packed, self.op("Div", tokens, two)), ir.DataType.INT32)
        halves = self.op("Unsqueeze", self.op("Mod", tokens, two), self.constant([2]))
        shifts = self.op("Gather", self.constant([1, 16], np.int32), halves)
        return self.op("Mod", self.op("Div", pairs, shifts), sixteen)

    def _stored(
        self, name: str, weight: QuantizedWeight
    ) -> tuple[ir.Value, ir.Value, ir.Value | None]:
        """The integers and the zero points as bytes, and the scales between them."""
        padding = [(0, 0), (0, _width(weight) - weight.shape[0])]

        def transposed(integers: Bytes) -> Bytes:
            return pack(np.pad(integers.T, padding), weight.bits)

        if f"{name}.bytes" not in self.graph.initializers:
            integers = unpack(weight.packed, weight.bits)
            if weight.zero_points is None:
                integers = integers ^ np.uint8(2 ** (weight.bits - 1))  # to two's complement
            self.store(f"{name}.bytes", transposed(integers))
        scales = self.store(f"{name}.scales", np.pad(weight.scales.T, padding))
        zero_points = None
        if weight.zero_points is not None:
            zero_points = self.store(f"{name}.zero_points", transposed(weight.zero_points))
        return self.graph.initializers[f"{name}.bytes"], scales, zero_points


def _width(weight: QuantizedWeight) -> int:
    """Its outputs, and one more if a row of nibbles would otherwise end within a byte."""
    return weight.shape[0] + weight.shape[0] % (8 // weight.bits)
