"""Checks a result against float64, within the documented error bounds."""

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.cli.case import Case
from brgemm.errors import ExecutionError
from brgemm.isa.elements import element
from brgemm.isa.formats import BLOCK_FORMATS
from brgemm.kernels.micro import activations
from brgemm.primitives.gemm import fallback
from brgemm.primitives.gemm.layer import InnerProduct
from brgemm.primitives.gemm.problem import Problem

# A type's rounding error: relative, and absolute near zero.
ROUNDING = {
    "float32": (2.0**-24, 2.0**-149),
    "float16": (2.0**-11, 2.0**-25),
    "bfloat16": (2.0**-8, 2.0**-133),
}
ACTIVATION_ERROR = 2e-6
STEEPEST = 1.13  # GELU's greatest slope, which no other named activation reaches


def check(case: Case, problem: Problem, result: Array) -> float:
    """The worst error as a fraction of its bound. Raises ExecutionError if any is beyond it."""
    with np.errstate(all="ignore"):
        expected, bound = _expected(case, problem)
        actual = wide(result).reshape(expected.shape)
        rounded = wide(arrays.cast(expected, result.dtype)) if problem.out in ROUNDING else expected
        # NaN must meet NaN, and infinity the same infinity, which may come from the result's narrow range.
        settled = np.where(np.isfinite(rounded), actual == expected, actual == rounded)
        settled |= np.isnan(actual) & np.isnan(expected)
        shares = np.where(settled, 0, abs(actual - expected) / bound)
    if (wrong := ~(shares <= 1)).any():
        row, column = np.argwhere(wrong)[0]
        raise ExecutionError(
            f"{wrong.sum()} of {wrong.size} elements differ from float64 by more than the bound: "
            f"[{row}, {column}] is {actual[row, column]:.9g}, not {expected[row, column]:.9g}"
        )
    return float(shares.max(initial=0))


def wide(array: object) -> Array:
    return arrays.cast(arrays.view("an array", array), np.dtype(np.float64))


def _weights(case: Case, problem: Problem) -> Array:
    """As the layer holds them: what quantising loses is not the kernel's error."""
    wei = case.wei.reshape(problem.oc, problem.ic)
    if case.quantize is None:
        return wide(wei)
    return wide(InnerProduct(wei, quantize=case.quantize, target="numpy").dequantize())


def _src(case: Case, problem: Problem) -> Array:
    """Likewise, after any rounding that was asked for."""
    src = case.src.reshape(problem.mb, problem.ic)
    if problem.compute:
        src = src if src.itemsize > 4 else arrays.cast(src, arrays.FLOAT32)
        src = fallback.rounded_src(src, BLOCK_FORMATS[problem.format].part)
    return wide(src)


def _expected(case: Case, problem: Problem) -> tuple[Array, Array]:
    src, wei = _src(case, problem), _weights(case, problem)
    bias = 0.0 if case.bias is None else wide(case.bias)
    scale = float(np.float32(case.settings.get("scale", 1)))
    y = (src @ wei.T + bias) * scale
    relative, absolute = ROUNDING["float32"]
    if element(problem.src).is_integer and element(problem.weights).is_integer and not problem.obstacle:
        bound = (problem.out not in ("int32", "int64")) * 3 * relative * abs(y)  # only scaling is inexact
    else:
        bound = 2 * (problem.ic + 1) * (relative * (abs(src) @ abs(wei).T + abs(bias)) + absolute) * scale

    name, first, second = activations.split(problem.activation)
    if name:
        y = activations.FUNCTIONS[name](y, first, second)
        slope = max(STEEPEST, abs(first) if name == "leaky_relu" else 0)
        # An infinite sum has an exact limit, and must not excuse any value through an infinite bound.
        bound = slope * np.where(np.isfinite(bound), bound, 0) + ACTIVATION_ERROR * np.maximum(1, abs(y))
    if element(problem.out).is_byte:
        limits = np.iinfo(np.dtype(problem.out))
        return y.clip(limits.min, limits.max), bound + 0.5
    if problem.out in ("float16", "bfloat16"):
        relative, absolute = ROUNDING[problem.out]
        bound = bound + relative * (abs(y) + bound) + absolute
    return y, bound
