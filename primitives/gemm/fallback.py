"""The NumPy implementation, for machines and types that have no kernel."""

import numpy as np

from brgemm.arrays import Array, cast, rounded
from brgemm.isa.capabilities import TABLE, has_integer_sums
from brgemm.isa.elements import element
from brgemm.kernels import activations
from brgemm.primitives.gemm.checks import Call


def compute(call: Call) -> Array:
    problem, weights = call.problem, call.weights
    out = element(problem.out)
    working = np.dtype(np.float32 if out.is_float or out.is_byte else problem.out)
    y: Array
    with np.errstate(all="ignore"):
        if element(problem.src).is_integer and (problem.src, problem.weights) in TABLE:
            # float64 holds these sums exactly, and has a BLAS behind it.
            wei = weights.matrix().astype(np.float64)
            wei -= 0 if weights.zero_point is None else weights.zero_point[:, None]
            y = ((call.src.astype(np.float64) - weights.src_zero_point) @ wei.T).astype(np.int32)
        else:
            wei = cast(weights.matrix(), working)
            y = (
                cast(call.src, working)
                @ (wei if weights.zero_point is None else wei - weights.zero_point[:, None]).T
            )

        # An integer bias belongs to the sums, and a quantised layer's to the scaled result.
        bias, scale = (0 if weights.bias is None else weights.bias), weights.scale
        if scale is None:
            y = y if weights.bias is None else y + bias
        elif has_integer_sums(problem.weights):
            y = cast(y + bias, working) * scale
        else:
            y = y * scale + bias

        name, *parameters = activations.split(problem.activation)
        y = activations.FUNCTIONS[name](cast(y, working), *parameters)
        y = y if call.mul is None else y * cast(call.mul, working)
        y = y if call.add is None else y + cast(call.add, working)
        return rounded(y, problem.out, problem.out_zero_point)
