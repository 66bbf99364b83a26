"""GPTQ (Frantar et al., 2022) with activation order and static groups.

Inputs are rounded one at a time, the most active first, and each one's error is made up for by
those still to come. The grid is fixed beforehand in the original order, so the result needs no
permutation at run time.
"""

import numpy as np
import torch

from assay.errors import AssayError
from assay.quantize.grid import Grid, Scheme, fit_grid
from assay.weights import Floats, QuantizedWeight

_DAMPING = 0.01  # of the Hessian's mean diagonal
_BLOCK = 128  # inputs whose errors reach the later ones in one matrix product
_OUTPUTS_PER_PASS = 8192  # outputs are independent; this bounds the copies made of a large head


def gptq(weight: Floats, hessian: Floats, scheme: Scheme) -> QuantizedWeight:
    """Quantize `[outputs, inputs]`, given `hessian`, the sum of `x xᵀ` over its inputs `x`."""
    if not np.isfinite(hessian).all():
        raise AssayError("the model's activations are not finite. Replace it, or use method rtn.")
    damping = _DAMPING * float(np.diagonal(hessian).mean()) or 1.0
    activity = np.diagonal(hessian) + np.float32(damping)
    order = np.argsort(-activity, kind="stable")
    spread = _error_spread(hessian[np.ix_(order, order)], damping)
    parts = []
    for start in range(0, len(weight), _OUTPUTS_PER_PASS):
        rows = weight[start : start + _OUTPUTS_PER_PASS]
        parts.append(_round_in_order(rows, fit_grid(rows, scheme, activity), order, spread))
    return QuantizedWeight.stack(parts)


def _error_spread(hessian: Floats, damping: float) -> torch.Tensor:
    """Row `i` says how much of input `i`'s rounding error each later input takes up.

    That is the upper Cholesky factor of the inverse Hessian, with a unit diagonal. Factoring the
    reversed matrix gives it with one factorization instead of two and an inverse.
    """
    reverse = torch.from_numpy(hessian).flip(0, 1).double()
    reverse.diagonal().add_(damping)
    upper = torch.linalg.cholesky(reverse).flip(0, 1)
    identity = torch.eye(len(upper), dtype=upper.dtype)
    factor = torch.linalg.solve_triangular(upper, identity, upper=True)
    return (factor / factor.diagonal()[:, None]).float().contiguous()


def _round_in_order(
    weight: Floats, grid: Grid, order: np.typing.NDArray[np.intp], spread: torch.Tensor
) -> QuantizedWeight:
    # Everything is [inputs or groups, outputs] here, so that each step reads contiguous memory.
    pending = torch.from_numpy(np.ascontiguousarray(weight.T[order]))
    scales = torch.from_numpy(grid.scales.T.copy())
    zero_points = torch.from_numpy(grid.zero_points.T.copy())
    integers = torch.empty(pending.shape, dtype=torch.uint8)
    for start in range(0, len(order), _BLOCK):
        stop = min(start + _BLOCK, len(order))
        errors = torch.empty_like(pending[start:stop])
        for step, column in enumerate(order[start:stop].tolist()):
            at, group = start + step, column // grid.scheme.group_size
            wanted = torch.addmv(pending[at], errors[:step].T, spread[start:at, at], alpha=-1)
            chosen = (wanted / scales[group]).round_().add_(zero_points[group])
            integers[column] = chosen.clamp_(0, grid.scheme.top)
            errors[step] = wanted - (chosen - zero_points[group]) * scales[group]
        pending[stop:].addmm_(spread[start:stop, stop:].T, errors, alpha=-1)
    return grid.holding(np.ascontiguousarray(integers.numpy().T))
