import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from assay.weights import QuantizedWeight, pack, unpack


@given(st.lists(st.integers(0, 15), min_size=1, max_size=9), st.sampled_from([4, 8]))
def test_unpack_undoes_pack(values, bits):
    integers = np.array([values], np.uint8)
    assert unpack(pack(integers, bits), bits)[0, : len(values)].tolist() == values


def test_the_stored_layout():
    packed, scales = np.array([[0x1F, 0x80]], np.uint8), np.array([[2, -0.5]], np.float16)
    assert QuantizedWeight(packed, scales, None, 4).dequantize().tolist() == [[14, -14, 4, 0]]
    asymmetric = QuantizedWeight(packed, scales, np.array([[1, 2]], np.uint8), 4)
    assert asymmetric.dequantize().tolist() == [[28, 0, 1, -3]]
    with pytest.raises(ValueError, match="same bits, groups and symmetry"):
        QuantizedWeight.stack([asymmetric, QuantizedWeight(packed, scales, None, 4)])


@given(st.integers(1, 40), st.sampled_from([16, 32, 64, 128, 256]), st.sampled_from([4, 8]))
def test_a_short_last_group(sixteens, group_size, bits):
    random, inputs = np.random.default_rng(0), sixteens * 16
    integers = random.integers(2**bits, size=(3, inputs), dtype=np.uint8)
    scales = random.normal(size=(3, -(-inputs // group_size))).astype(np.float16)
    zero_points = random.integers(2**bits, size=scales.shape, dtype=np.uint8)
    weight = QuantizedWeight(pack(integers, bits), scales, zero_points, bits)
    owners = np.arange(inputs) // group_size
    expected = (integers.astype(np.float32) - zero_points[:, owners]) * scales[:, owners]
    assert np.array_equal(weight.dequantize(), expected)
    divided = weight.with_dividing_groups()
    assert inputs % divided.group_size == 0
    assert np.array_equal(divided.dequantize(), expected)
