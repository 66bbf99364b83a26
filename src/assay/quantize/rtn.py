"""Round to nearest."""

import numpy as np

from assay.quantize.grid import Scheme, fit_grid
from assay.weights import Floats, QuantizedWeight, in_groups


def rtn(weight: Floats, scheme: Scheme) -> QuantizedWeight:
    grid = fit_grid(weight, scheme)
    integers = in_groups(weight, scheme.group_size) / grid.scales[..., None]
    np.rint(integers, out=integers)
    integers += grid.zero_points[..., None]
    np.clip(integers, 0, scheme.top, out=integers)
    return grid.holding(integers.astype(np.uint8).reshape(len(weight), -1)[:, : weight.shape[1]])
