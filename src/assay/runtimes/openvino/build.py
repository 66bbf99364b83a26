"""The decoder as a stateful OpenVINO model.

The plugins find attention, rotary and norms by matching sub-graphs, so the order and the ranks
of the operators here matter. `kernels.py` shows which were found.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from assay.model.checkpoint import Checkpoint
from assay.model.decoder import decoder
from assay.model.outline import Linear
from assay.runtimes.openvino import interface
from assay.runtimes.openvino.attention import StatefulAttention
from assay.runtimes.openvino.constants import Matrix
from assay.runtimes.openvino.convert import convert_model
from assay.runtimes.openvino.nodes import floats, ints, parameter
from assay.runtimes.openvino.properties import weight_group_size
from assay.runtimes.openvino.spool import Spool
from assay.weights import Floats, QuantizedWeight


def write_openvino(
    checkpoint: Checkpoint, folder: Path, *, precision: str, traced: Path | None = None
) -> list[str]:
    """Return the names of the graph and weight files. `traced` is a traced model's ONNX graph."""
    fp16 = precision != "fp32"
    with Spool(folder) as spool:
        if traced:
            model = convert_model(traced, checkpoint, spool, fp16)
        else:
            model = build_model(checkpoint, spool, fp16)
        return save_model(model, folder, precision)


def build_model(checkpoint: Checkpoint, spool: Spool, fp16: bool, packs: bool = True) -> ov.Model:
    """Without `packs`, each matrix has a MatMul of its own."""
    builder = _StatefulOps(checkpoint, spool, fp16, packs)
    logits = decoder(builder, checkpoint.architecture)
    logits.output(0).set_names({"logits"})
    name = checkpoint.architecture.model_type
    return ov.Model([ops.result(logits)], builder.attention.assignments, builder.parameters, name)


def save_model(model: ov.Model, folder: Path, precision: str) -> list[str]:
    for key, value in interface.runtime_options(precision, weight_group_size(model)).items():
        model.set_rt_info(value, ["runtime_options", key])
    ov.save_model(model, folder / interface.MODEL, compress_to_fp16=False)
    return [interface.MODEL, interface.DATA]


class _StatefulOps:
    def __init__(self, checkpoint: Checkpoint, spool: Spool, fp16: bool, packs: bool) -> None:
        self._checkpoint, self._spool = checkpoint, spool
        self._model = checkpoint.architecture
        self._fp16, self._packs = fp16, packs
        self._tables: dict[Linear, list[Matrix]] = {}
        self.parameters: list[ov.Node] = []
        self._tokens = self._parameter("input_ids", [-1, -1], ov.Type.i64)
        padding = self._parameter("attention_mask", [-1, -1], ov.Type.i64)
        positions = self._parameter("position_ids", [-1, -1], ov.Type.i64)
        beams = self._parameter("beam_idx", [-1], ov.Type.i32)
        self.attention = StatefulAttention(self._model, self._tokens, padding, positions, beams)

    def embed(self, table: Linear) -> ov.Node:
        tokens = ops.convert(self._tokens, ov.Type.i32)
        first, *rest = self._table(table)
        if not rest:
            return first.rows(tokens)
        count = np.int32(first.outputs)
        common = first.rows(ops.minimum(tokens, count - np.int32(1)))
        rare = rest[0].rows(ops.maximum(ops.subtract(tokens, count), np.int32(0)))
        return ops.select(ops.less(ops.unsqueeze(tokens, ints(2)), count), common, rare)

    def norm(self, x: ov.Node, weight: str, rank: int = 3) -> ov.Node:
        def constant(values: object) -> ov.Node:
            return floats(np.array(values, ndmin=rank))

        mean = ops.reduce_mean(ops.power(x, constant(2)), ints([-1]), keep_dims=True)
        root = ops.sqrt(ops.add(mean, constant(self._model.norm_epsilon)))
        normed = ops.multiply(x, ops.divide(constant(1), root))
        gains = self._checkpoint.floats(weight) + self._model.family.norm_offset
        return ops.multiply(constant(gains), normed)

    def norm_heads(self, x: ov.Node, weight: str, heads: int) -> ov.Node:
        width = self._model.head_dim
        normed = self.norm(ops.reshape(x, ints([0, 0, heads, width]), True), weight, rank=4)
        return ops.reshape(normed, ints([0, 0, heads * width]), special_zero=True)

    def linear(self, x: ov.Node, *projections: Linear) -> Sequence[ov.Node]:
        first = projections[0]
        if first == self._model.head:
            parts = [piece.product(x) for piece in self._table(first)]
            return [ops.concat(parts, axis=2)] if len(parts) > 1 else parts
        if len(projections) == 2 or (len(projections) > 2 and not self._packs):
            # Apart, the gate's matmul takes in its activation and a prompt is spared a split.
            return [self.linear(x, linear)[0] for linear in projections]
        stacked = self._checkpoint.stacked([linear.weight for linear in projections])
        if len(stacked) > 1:
            return [self.linear(x, linear)[0] for linear in projections]
        ((names, weight),) = stacked.items()
        y = self._matrix(names[0], weight).product(x)
        if first.has_bias:
            y = ops.add(y, self._vector(*(linear.bias for linear in projections)))
        if len(projections) == 1:
            return [y]
        widths = ints([linear.outputs for linear in projections])
        return ops.variadic_split(y, ints(2), widths).outputs()

    def activation(self, x: ov.Node) -> ov.Node:
        return ops.gelu(x, "TANH") if self._model.activation == "gelu_tanh" else ops.swish(x)

    def add(self, a: ov.Node, b: ov.Node) -> ov.Node:
        return ops.add(a, b)

    def multiply(self, a: ov.Node, b: ov.Node) -> ov.Node:
        return ops.multiply(a, b)

    def scale(self, x: ov.Node, factor: float) -> ov.Node:
        return ops.multiply(x, floats([[[factor]]]))

    def tanh(self, x: ov.Node) -> ov.Node:
        return ops.tanh(x)

    def _parameter(self, name: str, shape: list[int], dtype: ov.Type) -> ov.Node:
        self.parameters.append(parameter(name, shape, dtype))
        return self.parameters[-1]

    def _table(self, table: Linear) -> list[Matrix]:
        """Its pieces. Those of a tied embedding have two users each."""
        if table not in self._tables:
            names = self._checkpoint.pieces(table.weight)
            self._tables[table] = [self._matrix(n, self._checkpoint.matrix(n)) for n in names]
        return self._tables[table]

    def _matrix(self, name: str, weight: Floats | QuantizedWeight) -> Matrix:
        return Matrix(name, weight, self._spool, self._fp16)

    def _vector(self, *names: str) -> ov.Node:
        return floats(np.concatenate([self._checkpoint.floats(name) for name in names])[None, None])
