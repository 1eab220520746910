"""The checks that keep a layer's integer sums exact."""

from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError, integer, invalid
from brgemm.isa.capabilities import TABLE
from brgemm.isa.elements import element, limits, longest_exact_sum, sums_of
from brgemm.primitives.common.options import Options
from brgemm.primitives.weights import codec
from brgemm.primitives.weights.stored import Weights


def check_integers(
    src: str, weights: Weights, options: Options, result: str, epilogue: dict[str, Any]
) -> None:
    kind = arrays.dtype_of(result).kind
    exact = kind in "biu" and not element(result).is_byte
    for name, value in epilogue.items():
        if value is not None and (exact or (kind == "c" and name == "activation")):
            raise InvalidArgumentError(
                f"{name}= needs a float result, not {result}; integer operands get one with scale="
            )
    for name, value, type in (
        ("out_zero_point", options.out_zero_point, result),
        ("src_zero_point", weights.src_zero_point, src),
    ):
        if value and not element(type).is_byte:
            raise invalid(name, value, f"is only for int8 and uint8, not {type}")
        if value:
            integer(name, value, *limits(type))
    if element(src).is_integer and (src, weights.type) in TABLE:
        zeros = weights.zero_point
        extremes = [0] if zeros is None else [int(zeros.min()), int(zeros.max())]
        factors = (src, [weights.src_zero_point]), (weights.type, extremes)
        if weights.ic > (most := longest_exact_sum(*factors)):
            raise invalid(
                "IC",
                weights.ic,
                f"{sums_of(src)} can overflow beyond {most} with these types and zero points",
            )
        if weights.ic > longest_exact_sum(*factors, start=arrays.integer_peak(weights.bias)):
            _check_bias(src, weights)


def _check_bias(src: str, weights: Weights) -> None:
    """Refuse a bias that some src would make overflow, with the weights that its channel has."""
    assert weights.bias is not None
    lowest, highest = (end - weights.src_zero_point for end in limits(src))
    least, most = limits(sums_of(src))
    for chunk in codec.chunks(weights.oc, weights.ic):
        wei = weights.matrix(chunk).astype(np.int64)
        if weights.zero_point is not None:
            wei -= weights.zero_point[chunk, None]
        above, below = wei.clip(0, None).sum(axis=1), wei.clip(None, 0).sum(axis=1)
        rise, fall = highest * above + lowest * below, lowest * above + highest * below
        if (wraps := (weights.bias[chunk] > most - rise) | (weights.bias[chunk] < least - fall)).any():
            channel = chunk.start + int(wraps.argmax())
            rule = f"{sums_of(src)} can overflow when that channel's products are added to it"
            raise invalid(f"bias[{channel}]", int(weights.bias[channel]), rule)


def never_overflows(ic: int, bias: Array | None) -> bool:
    """Whether 8-bit sums fit int32 whatever the types and zero points, so that a call needs no check."""
    widest = "uint8", [0]  # no zero point makes a factor larger
    return ic <= longest_exact_sum(widest, widest, start=arrays.integer_peak(bias))
