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
