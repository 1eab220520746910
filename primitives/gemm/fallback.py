"""The NumPy implementation, for machines and types that have no kernel."""

from dataclasses import replace
from typing import Any

import numpy as np

from brgemm.arrays import Array, cast, rounded
from brgemm.integers import round_up
from brgemm.isa.capabilities import TABLE, has_integer_sums
from brgemm.isa.elements import element, sums_of
from brgemm.isa.formats import BLOCK_FORMATS
from brgemm.isa.vector import SRC_PEAK
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.epilogue import post_ops
from brgemm.kernels.moves.rounding import BOOST, TINY
from brgemm.primitives.gemm.checks import ProductCall
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.weights import codec
from brgemm.primitives.weights.stored import Weights

WIDEST_PIECE = 256  # channels
LONGEST_IN_FLOAT64 = 2**23  # products of int16 whose sum it holds exactly. Unlike int64, it has a BLAS


def rounded_src(src: Array, steps: int) -> Array:
    """The values that `compute="int8"` multiplies, for floats that are rounded `steps` at a time."""
    parts = codec.padded(src, steps).reshape(-1, steps)
    number = parts.real.dtype.type
    with np.errstate(all="ignore"):
        peak = abs(parts).max(axis=1, keepdims=True)
        boost = np.where(peak < TINY, number(BOOST), number(1))
        levels = np.rint(parts * boost * (SRC_PEAK / np.where(peak == 0, number(1), peak * boost)))
        values: Array = levels * (peak * number(1 / SRC_PEAK) + (peak - peak))
    return values.reshape(len(src), round_up(src.shape[1], steps))[:, : src.shape[1]]


def _sums(problem: Problem, src: Array, weights: Weights, working: np.dtype[Any]) -> Array:
    """src times the weights. Any that need unpacking or converting go a few channels at a time."""
    exact = element(problem.src).is_integer and (problem.src, problem.weights) in TABLE
    factors = np.dtype("float64" if problem.ic <= LONGEST_IN_FLOAT64 else "int64") if exact else working
    src = cast(src, factors)
    if weights.src_zero_point:
        src = src - weights.src_zero_point
    if problem.compute:
        src = rounded_src(src, BLOCK_FORMATS[weights.format].part)

    as_they_lie = weights.data.ndim == 2 and weights.format == factors.name and weights.zero_point is None
    sums = np.empty((problem.mb, problem.oc), sums_of(problem.src) if exact else working)
    # A piece as large as src is still bounded, and keeps BLAS busy.
    pieces = codec.chunks(problem.oc, problem.ic, multiple=max(1, min(problem.mb, WIDEST_PIECE)))
    for chunk in [slice(None)] if as_they_lie else pieces:
        wei = cast(weights.matrix(chunk), factors)
        if weights.zero_point is not None:
            wei = wei - weights.zero_point[chunk, None]
        if weights.scale is not None and not has_integer_sums(problem.weights):
            wei = wei * weights.scale[chunk, None]  # now, since sums of bare levels could overflow
        sums[:, chunk] = src @ wei.T
    return sums


def compute(call: ProductCall, result: Array) -> None:
    """`result` is a matrix, or a stack of them."""
    problem = call.problem
    src, mul, add, _, wei, bias, scale, *_ = call.inputs
    assert src is not None
    assert wei is not None
    out = element(problem.out)
    working = np.dtype(np.float32 if out.is_float or out.is_byte else problem.out)
    mul, add = (None if x is None else cast(x, working) for x in (mul, add))
    scale = scale if has_integer_sums(problem.weights) else None
    activation = activations.split(problem.activation)
    for at in np.ndindex(result.shape[:-2]):
        y = _sums(problem, src[at], replace(call.weights, data=wei[at]), working)
        y = cast(y if bias is None else y + bias, working)
        y = post_ops(y, activation, scale=scale, mul=mul, add=add)
        result[at] = rounded(y, problem.out, problem.out_zero_point)
