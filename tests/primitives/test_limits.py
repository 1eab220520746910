"""Sums that int32 cannot hold, and arrays that cost nothing to make and too much to copy."""

import numpy as np
import pytest
from support import EVERYWHERE, assert_exact

import brgemm
from brgemm import (
    Convolution,
    Descriptor,
    InnerProduct,
    InvalidArgumentError,
    QuantizedWeights,
    inner_product,
)

INT32_MAX = 2**31 - 1
SRC, WEI = np.full((2, 3), -128, np.int8), np.full((4, 3), -128, np.int8)
SUM = 3 * 128 * 128


def overflows():
    return pytest.raises(InvalidArgumentError, match="int32 can overflow")


def biases(value):
    return np.array([0, 1, value, -1], np.int32)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_bias_gives_the_exact_sum_or_a_refusal(target):
    calls = [
        lambda bias, **more: inner_product(SRC, WEI, bias, target=target, **more),
        lambda bias, **more: InnerProduct(WEI, bias, target=target, **more)(SRC),
        lambda bias, **more: InnerProduct(WEI, target=target, **more).variant(
            bias=bias, threads=1, activation=None
        )(SRC),
    ]
    for call in calls:
        assert_exact(call(biases(INT32_MAX - SUM))[:, 2], [INT32_MAX] * 2)
        assert_exact(call(biases(3 * 128 * 127 - 2**31))[:, 2], [3 * 128 * 255 - 2**31] * 2)
        for value in (INT32_MAX - SUM + 1, INT32_MAX, -INT32_MAX - 1):
            for more in ({}, {"scale": 1e-9}):
                with overflows():
                    call(biases(value), **more)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_repeated_call_still_looks_at_its_bias(target):
    bias, out = biases(5), np.zeros((2, 4), np.int32)
    for _ in range(3):
        inner_product(SRC, WEI, bias, out=out, target=target)
    bias[2] = INT32_MAX
    with overflows():
        inner_product(SRC, WEI, bias, out=out, target=target)
    assert_exact(out[0], SUM + biases(5))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_calls_own_zero_point_counts_beside_the_bias(target):
    layer = InnerProduct(WEI, biases(INT32_MAX - 3 * 128 * 129), target=target)
    for _ in range(3):
        assert layer(SRC, src_zero_point=np.int8(1)).max() == INT32_MAX
    with overflows():
        layer(SRC, src_zero_point=np.int8(2))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_kernel_counts_its_bias_and_what_c_holds(target):
    kernel = brgemm.kernel(Descriptor(2, 4, 3, dtype="int8", beta=1, bias=True), target)
    a, b, c = SRC[None], WEI.T[None].copy(), np.full((2, 4), INT32_MAX - 3 * (SUM + 5), np.int32)
    for _ in range(3):
        kernel(a, b, c, bias=biases(5))
    with overflows():
        kernel(a, b, c, bias=biases(5))
    assert c.max() == INT32_MAX
    with overflows():
        kernel(a, b, 0 * c, bias=biases(INT32_MAX))


def repeated(*shape, dtype="float32"):
    return np.broadcast_to(np.ones((), dtype), shape)


N = 2**17
ROWS = np.broadcast_to(np.ones(N, np.float32), (N, N))
HUGE = {
    "levels": lambda: QuantizedWeights(repeated(N, N, dtype="int8"), 1.0),
    "levels in rows": lambda: QuantizedWeights(np.broadcast_to(np.ones(N, np.uint8), (N, N)), 1.0, bits=4),
    "empty levels": lambda: QuantizedWeights(np.empty((N * N, 0), np.int8), 1.0),
    "scales": lambda: QuantizedWeights(WEI, repeated(N, N)),
    "gguf": lambda: QuantizedWeights.from_gguf(repeated(N, 18 * N, dtype="uint8"), "Q4_0"),
    "layer": lambda: InnerProduct(ROWS),
    "layer of 4-D weights": lambda: InnerProduct(repeated(N, 2, 2, N)),
    "quantize": lambda: InnerProduct(repeated(N, N), quantize="int4"),
    "scale": lambda: InnerProduct(WEI, scale=repeated(N, N)),
    "zero point": lambda: InnerProduct(WEI, wei_zero_point=repeated(N, N, dtype="int8")),
    "convolution": lambda: Convolution(repeated(N, N, 1)),
    "one-off weights": lambda: inner_product(ROWS[0], repeated(N, N)),
    "src": lambda: inner_product(repeated(N, N), ROWS[:1]),
    "src in another byte order": lambda: inner_product(repeated(N, N, dtype=">f4"), ROWS[:1]),
    "src that has to be flattened": lambda: inner_product(
        np.broadcast_to(ROWS[:2].copy(), (N, 2, N)), ROWS[:1]
    ),
    "matmul": lambda: brgemm.matmul(ROWS[None, :1], repeated(1, N, N)),
    "kernel": lambda: brgemm.kernel(Descriptor(1, N, N))(ROWS[None, :1], ROWS[None], np.zeros((1, N), "f")),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_array_of_repeats_is_not_copied(name):
    with pytest.raises(InvalidArgumentError, match=f"repeats its memory is copied up to {2**30} elements"):
        HUGE[name]()


def test_a_smaller_one_is():
    assert_exact(InnerProduct(repeated(40, 70))(repeated(3, 70)), np.full((3, 40), 70))
