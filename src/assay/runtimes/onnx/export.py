"""The portable graph: standard operators only, with the weights as named inputs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from assay import __version__
from assay.model.architecture import Architecture, Linear
from assay.model.decoder import decoder
from assay.runtimes.onnx import interface
from assay.runtimes.onnx.graph import Builder

OPSET = 23  # the first with Attention, RotaryEmbedding and RMSNormalization
IR_VERSION = 11

BATCH, LENGTH = "batch_size", "sequence_length"
PAST, TOTAL = "past_sequence_length", "total_sequence_length"


def export(architecture: Architecture) -> ir.Model:
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name=architecture.model_type)
    ops = _PortableOps(graph, architecture)
    logits = decoder(ops, architecture)
    graph.outputs.insert(
        0, _declare(logits, interface.LOGITS, [BATCH, LENGTH, architecture.vocabulary])
    )
    graph.inputs.extend(ops.weights.values())
    return ir.Model(
        graph, ir_version=IR_VERSION, producer_name="llm-assay", producer_version=__version__
    )


def _declare(
    value: ir.Value, name: str, shape: Sequence[int | str], dtype: ir.DataType = ir.DataType.FLOAT
) -> ir.Value:
    value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
    return value


class _PortableOps(Builder):
    def __init__(self, graph: ir.Graph, architecture: Architecture) -> None:
        super().__init__(graph)
        self._architecture = architecture
        self.weights = {
            name: _declare(ir.Value(), name, shape) for name, shape in architecture.shapes.items()
        }
        self._tokens = self._input(interface.INPUT_IDS, [BATCH, LENGTH], ir.DataType.INT64)
        padding = self._input(interface.ATTENTION_MASK, [BATCH, TOTAL], ir.DataType.INT64)
        self._positions = self._input(interface.POSITION_IDS, [BATCH, LENGTH], ir.DataType.INT64)
        self._mask = self._visible(padding)
        self._cos, self._sin = self._rotary_tables()

    def embed(self, table: Linear) -> ir.Value:
        return self.op("Gather", self.weights[table.weight], self._tokens)

    def norm(self, x: ir.Value, weight: str) -> ir.Value:
        epsilon = self._architecture.norm_epsilon
        return self.op("RMSNormalization", x, self.weights[weight], axis=-1, epsilon=epsilon)

    def linear(self, x: ir.Value, *projections: Linear) -> list[ir.Value]:
        results = []
        for linear in projections:
            y = self.op("MatMul", x, self.op("Transpose", self.weights[linear.weight]))
            results.append(self.add(y, self.weights[linear.bias]) if linear.has_bias else y)
        return results

    def attention(self, query: ir.Value, key: ir.Value, value: ir.Value, layer: int) -> ir.Value:
        model = self._architecture
        past = [
            self._input(interface.past(layer, part), [BATCH, model.kv_heads, PAST, model.head_dim])
            for part in ("key", "value")
        ]
        query, key = self._rotate(query, model.heads), self._rotate(key, model.kv_heads)
        attended, *present = self.node(
            "Attention",
            [query, key, value, self._mask, *past],
            outputs=3,
            q_num_heads=model.heads,
            kv_num_heads=model.kv_heads,
            scale=model.head_dim**-0.5,
        )
        for part, cache in zip(("key", "value"), present, strict=True):
            shape: list[int | str] = [BATCH, model.kv_heads, TOTAL, model.head_dim]
            self.graph.outputs.append(_declare(cache, interface.present(layer, part), shape))
        return attended

    def activation(self, x: ir.Value) -> ir.Value:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.op("Add", a, b)

    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.op("Mul", a, b)

    def _input(
        self, name: str, shape: Sequence[int | str], dtype: ir.DataType = ir.DataType.FLOAT
    ) -> ir.Value:
        self.graph.inputs.append(_declare(ir.Value(), name, shape, dtype))
        return self.graph.inputs[-1]

    def _rotate(self, x: ir.Value, heads: int) -> ir.Value:
        return self.op("RotaryEmbedding", x, self._cos, self._sin, self._positions, num_heads=heads)

    def _rotary_tables(self) -> tuple[ir.Value, ir.Value]:
        """`[context, head_dim / 2]` each. A runtime folds them on loading, so none is stored."""
        bounds = (self.constant(n, np.float32) for n in (0, self._architecture.context, 1))
        positions = self.op("Unsqueeze", self.op("Range", *bounds), self.constant([1]))
        frequencies = self.constant(self._architecture.inverse_frequencies, np.float32)
        angles = self.op("Mul", positions, frequencies)
        return self.op("Cos", angles), self.op("Sin", angles)

    def _visible(self, padding: ir.Value) -> ir.Value:
        """`[batch, 1, length, total]`: which columns each new token may attend to."""
        one = self.constant(1)
        total = self.op("Gather", self.op("Shape", padding), one)
        length = self.op("Gather", self.op("Shape", self._tokens), one)
        columns = self.op("Range", self.constant(0), total, one)
        own = self.op("Range", self.op("Sub", total, length), total, one)
        own = self.op("Unsqueeze", own, self.constant([1]))
        real = self.op("Unsqueeze", self.cast(padding, ir.DataType.BOOL), self.constant([1, 2]))
        earlier = self.op("And", self.op("Less", columns, own), real)
        # Padding attends to itself, because a row with nothing visible has no softmax.
        return self.op("Or", earlier, self.op("Equal", columns, own))
