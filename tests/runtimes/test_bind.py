"""Any quantized matrix, in each of ONNX Runtime's two forms, computes with its own values."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st

from assay.runtimes.onnx.build.bind import NBits, Qdq
from assay.runtimes.onnx.build.export import declare
from assay.runtimes.onnx.build.graph import nodes, save
from assay.weights import QuantizedWeight, pack


@st.composite
def matrices(draw):
    outputs, inputs = draw(st.integers(1, 9)), 16 * draw(st.integers(1, 12))
    bits, size = draw(st.sampled_from([4, 8])), draw(st.sampled_from([16, 32, 64, 128, 256]))
    random, groups = np.random.default_rng(draw(st.integers(0, 99))), (outputs, -(-inputs // size))
    integers = random.integers(2**bits, size=(outputs, inputs), dtype=np.uint8)
    zero_points = (
        random.integers(2**bits, size=groups, dtype=np.uint8) if draw(st.booleans()) else None
    )
    scales = random.normal(size=groups).astype(np.float16)
    return QuantizedWeight(pack(integers, bits), scales, zero_points, bits)


@pytest.mark.parametrize("form", [NBits, partial(NBits, for_cuda=True), Qdq], ids=range(3))
@given(matrices())
def test_products_and_looked_up_rows(form, weight):
    outputs, inputs = weight.shape
    x = declare(ir.Value(), "x", [inputs, inputs])
    tokens = declare(ir.Value(), "tokens", [1, outputs], ir.DataType.INT64)
    graph = ir.Graph([x, tokens], [], nodes=[], opset_imports={"": 21}, name="g")
    options = ort.SessionOptions()
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    with tempfile.TemporaryDirectory() as scratch:
        with Path(scratch, "data").open("wb") as file:
            packer = form(graph, file)
            rows = packer.rows("w", weight, tokens)
            graph.outputs.append(declare(packer.product(x, "w", weight), "y", [inputs, outputs]))
            graph.outputs.append(declare(rows, "rows", [1, outputs, inputs]))
        for node in nodes(graph, "MatMulNBits"):
            del node.attributes["accuracy_level"]
        save(ir.Model(graph, ir_version=10), Path(scratch, "model.onnx"))
        feed = {"x": np.eye(inputs, dtype=np.float32), "tokens": np.arange(outputs)[None]}
        product, looked_up = ort.InferenceSession(Path(scratch, "model.onnx"), options).run(
            None, feed
        )
    for found in (product.T, looked_up[0]):
        np.testing.assert_allclose(found, weight.dequantize(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("inputs", "groups", "size"), [(576, 9, 32), (576, 5, 32), (512, 2, 128)])
def test_groups_that_cudas_kernels_take(inputs, groups, size, tmp_path):
    ones = np.ones((2, groups), np.uint8)
    weight = QuantizedWeight(np.ones((2, inputs // 2), np.uint8), ones.astype(np.float16), ones, 4)
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 21}, name="g")
    with (tmp_path / "data").open("wb") as file:
        NBits(graph, file, for_cuda=True).rows("w", weight, ir.Value(name="tokens"))
    assert nodes(graph, "GatherBlockQuantized")[0].attributes.get_int("block_size") == size


@pytest.mark.parametrize("keys", [{"portable": True}, {"static": {"context": 64, "window": 8}}])
def test_standard_graphs_have_no_group_that_cudas_4_bit_product_refuses(builds, keys):
    """ONNX Runtime fuses DequantizeLinear and MatMul into that product on loading."""
    folder = builds.variant("onnxruntime", "int4", group_size=256, **keys)
    for path in folder.glob("*.onnx"):
        found = nodes(ir.load(path).graph, "DequantizeLinear")
        assert {node.attributes.get_int("block_size") for node in found} == {128}
