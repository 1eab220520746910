"""int16 src, whose sums are exact in int64. test_types.py has its rows' other tests."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import EVERYWHERE, IMPLS, ints

import brgemm
from brgemm import Descriptor, InnerProduct, InvalidArgumentError, inner_product
from brgemm.isa.targets import TARGETS

WEIGHTS = ["int8", "int16"]
INT64 = np.iinfo(np.int64)


def extremes(rows, ic, type):
    """A row of the least value, one of the greatest, and then anything."""
    limits = np.iinfo(type)
    values = np.random.default_rng(rows).integers(limits.min, limits.max, (rows, ic), type, endpoint=True)
    values[0], values[1] = limits.min, limits.max
    return values


def exact(src, wei):
    return src.astype(np.int64) @ wei.astype(np.int64).T


@pytest.mark.parametrize("target", [*EVERYWHERE, "sifive-p670"])
@pytest.mark.parametrize("type", WEIGHTS)
def test_the_extremes(type, target):
    """IC spans several blocks, and the bias is past what float64 holds."""
    ic, oc = 1031, (TARGETS[target].panel or 8) + 3
    src, wei, bias = extremes(4, ic, "int16"), extremes(oc, ic, type), np.arange(oc) + 2**60
    expected = exact(src, wei) + bias
    layer = InnerProduct(wei, bias, target=target)
    results = [layer(src), layer(src), pickle.loads(pickle.dumps(layer))(src)]
    for impl in [None] if target == "numpy" else IMPLS:
        results.append(inner_product(src, wei, bias, target=target, impl=impl))
    results.append(brgemm.matmul(src[None], wei.T[None], target=target)[0] + bias)
    results.append(brgemm.program(layer)(src))
    kernel = brgemm.kernel(Descriptor(4, oc, ic, bias=True, dtype="int16", b_dtype=type), target)
    results.append(kernel(src[None], wei.T[None], np.empty_like(expected), bias=bias))
    for y in results:
        assert_array_equal(y, expected, strict=True)
    assert (layer.explain(src).impl == "numpy") == (target == "numpy")


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_layer_takes_both_widths_of_src(target):
    src, wei, bias = extremes(4, 70, "int16"), extremes(9, 70, "int8"), ints(9, dtype=np.int32)
    for zeros in (np.zeros(9, np.int8), ints(9, dtype=np.int8)):
        layer = InnerProduct(wei, bias, wei_zero_point=zeros, target=target)
        for x in (src, src.astype(np.int8), src):
            sums = exact(x, wei - zeros[:, None].astype(int)) + bias
            assert_array_equal(layer(x), sums)
            assert_array_equal(layer(x, scale=0.5), sums.astype(np.float32) / 2, strict=True)


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.parametrize("type", WEIGHTS)
def test_a_bias_may_reach_the_end_of_int64_but_not_pass_it(type, target):
    src, wei = extremes(2, 3, "int16"), extremes(2, 3, type)
    bias = np.array([INT64.max - exact(src, wei)[0, 0], 0])
    for harmless in (0 * bias, 0 * bias, bias):
        assert_array_equal(inner_product(src, wei, harmless, target=target), exact(src, wei) + harmless)
    for past in (bias + 1, np.array([0, INT64.min])):
        with pytest.raises(InvalidArgumentError, match="int64 can overflow"):
            inner_product(src, wei, past, target=target)


def test_what_is_only_for_bytes():
    src, wei = extremes(2, 3, "int16"), extremes(2, 3, "int16")
    for name in ("src_zero_point", "wei_zero_point", "out_zero_point"):
        with pytest.raises(InvalidArgumentError, match="only for int8 and uint8"):
            inner_product(src, wei, scale=1, **{name: 1})
    with pytest.raises(InvalidArgumentError, match="fit int32"):
        InnerProduct(wei.astype(np.int8), [2**31, 0])(src.astype(np.int8))
    with pytest.raises(InvalidArgumentError, match="fit int32"):
        brgemm.Convolution(wei.astype(np.int8)[..., None], [2**31, 0])
