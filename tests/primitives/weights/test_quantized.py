"""8-bit operands with their zero points and scales, and layers that quantise their weights."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import BOTH, EVERYWHERE, IMPLS, X86, assert_exact, assert_within, floats, ints, product, wide

from brgemm import InnerProduct, InvalidArgumentError, inner_product
from brgemm.primitives.weights import codec, quantize

BYTES = [np.int8, np.uint8]


@pytest.mark.parametrize("target", EVERYWHERE)
def test_extreme_products_do_not_saturate(target):
    src, wei = np.full((2, 64), 255, np.uint8), np.full((3, 64), -128, np.int8)
    for impl in [None] if target == "numpy" else IMPLS:
        y = inner_product(src, wei, target=target, impl=impl)
        assert y.dtype == np.int32
        assert_exact(y, np.full((2, 3), -2088960))


@pytest.mark.parametrize(("a", "b"), list(itertools.product(BYTES, BYTES)))
@pytest.mark.parametrize("target", EVERYWHERE)
def test_zero_points(target, a, b, variant):
    name = variant(target, tiny=True)
    src, wei, bias = ints(13, 203, dtype=a), ints(75, 203, dtype=b), ints(75, dtype=np.int32) * 2**24 + 1
    high, low = np.iinfo(a).max, np.iinfo(b).max
    for src_zero, wei_zero in ((high, None), (None, low), (a(3), ints(75, dtype=b))):
        options = {"src_zero_point": src_zero, "wei_zero_point": wei_zero, "target": name, "threads": 2}
        shift = 0 if wei_zero is None else wide(wei_zero).reshape(-1, 1)
        expected = product(wide(src) - (src_zero or 0), wide(wei) - shift, bias)
        layer = InnerProduct(wei, bias, **options)
        for rows in (slice(None), slice(1)):
            for weights in (wei, np.asfortranarray(wei)):
                assert_exact(inner_product(src[rows], weights, bias, **options), expected[rows])
            assert_exact([layer(src[rows]), layer(src[rows])], [expected[rows]] * 2)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_scales(target):
    src, wei, bias = ints(13, 70, dtype=np.uint8), ints(75, 70, dtype=np.int8), ints(75, dtype=np.int32) * 999
    sums = product(src, wei, bias).astype(np.float32)
    for scale in (np.float32(0.001), floats(75) / 1000):
        y = inner_product(src, wei, bias, scale=scale, target=target)
        assert y.dtype == np.float32
        assert_exact(y, sums * scale)
        for dtype, zero in ((np.int8, -5), (np.uint8, 131)):
            y = inner_product(
                src, wei, bias, scale=scale, out_dtype=dtype, out_zero_point=zero, target=target
            )
            assert y.dtype == dtype
            assert_exact(y, (np.rint(sums * scale) + zero).clip(np.iinfo(dtype).min, np.iinfo(dtype).max))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_call_may_bring_its_own_scale_and_zero_point(target):
    src, wei = ints(13, 70, dtype=np.uint8), ints(75, 70, dtype=np.int8)
    layer = InnerProduct(wei, scale=0.5, src_zero_point=7, target=target)
    for scale, zero in ((None, None), (2, 0), (4, 200), (None, 100), (None, None)):
        expected = product(wide(src) - (7 if zero is None else zero), wei) * (scale or 0.5)
        assert_exact(layer(src, scale=scale, src_zero_point=zero), expected)


@pytest.mark.parametrize("target", EVERYWHERE)
def test_requantising_rounds_half_to_even_and_saturates(target):
    zeros, sums = np.zeros((7, 1), np.int8), np.int32([1, 3, 5, -3, 100000, -(2**31), 2**31 - 1])
    options = {"scale": 0.5, "out_dtype": "int8", "target": target}
    assert_exact(inner_product(zeros[0], zeros, sums, **options), [0, 2, 2, -2, 127, -128, 127])
    y = inner_product(zeros[0], zeros, sums, out_zero_point=1, **options)
    assert_exact(y, [1, 3, 3, -1, 127, -128, 127])  # the zero point comes after the rounding


@pytest.mark.parametrize("target", EVERYWHERE)
def test_the_longest_sum_is_exact_and_a_longer_one_is_refused(target):
    src = np.full((1, 33026), 255, np.uint8)
    assert_exact(inner_product(src[:, 1:], src[:, 1:], target=target), [[33025 * 255**2]])
    with pytest.raises(InvalidArgumentError, match=r"IC is 33026.*33025"):
        inner_product(src, src, target=target)


@pytest.mark.parametrize(
    "changes",
    [
        *({"src_zero_point": value} for value in (-1, 256, 0.5, [1, 2], "1")),
        *({"wei_zero_point": value} for value in (128, 1.0, [1, 2], [[1, 2, 3]] * 2)),
        *({"scale": value} for value in (np.nan, np.inf, 1e39, 1j, [1.0, 2.0], "1")),
        {"out_zero_point": 1},
        {"out_zero_point": 1, "scale": 1},
        {"out_zero_point": -1, "scale": 1, "out_dtype": "uint8"},
        {"out_dtype": "int8"},
        {"out_dtype": "int32", "scale": 1},
        {"out": np.zeros((2, 3), np.int8)},
        {"bias": [0, 0, 2**31]},
        {"activation": "relu"},
        {"add": 1.0},
    ],
    ids=lambda changes: str(changes)[:60],
)
def test_a_bad_parameter_is_named(changes):
    with pytest.raises(InvalidArgumentError, match=next(iter(changes))):
        inner_product(ints(2, 4, dtype=np.uint8), ints(3, 4, dtype=np.int8), **changes)


def stored_weights(layer, ic):
    return layer(np.eye(ic, dtype=np.float32)).T


@pytest.mark.parametrize("ic", [1, 31, 32, 33, 64, 65, 203])
@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("target", BOTH)
def test_quantised_weights_are_within_half_a_step(target, kind, ic):
    wei = floats(37, ic) * np.exp(5 * floats(37, 1)) * np.exp2(np.arange(ic, dtype=np.float32) // 32)
    wei[3], wei[4], wei[5] = 0, abs(wei[4]), -abs(wei[5])
    group, steps = (ic, 127) if kind == "int8" else (32, 7)
    peaks = np.maximum.reduceat(abs(wei), range(0, ic, group), axis=1).repeat(group, axis=1)[:, :ic]
    layer = InnerProduct(wei, quantize=kind, target=target)
    stored, src = stored_weights(layer, ic), floats(1, ic)
    assert layer.explain(src).impl == "packed"
    assert_within(stored, wei, 0.505 * peaks / steps)
    assert_exact(stored, stored_weights(InnerProduct(wei, quantize=kind, target="numpy"), ic))
    assert_within(layer(src), product(src, stored), 2 * (ic + 1) * 2.0**-24 * product(abs(src), abs(stored)))


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("target", ["rvv128", "spacemit-x60", "spacemit-a100", *X86])
def test_generated_code_gives_numpys_levels(target, kind, variant, short_slices, monkeypatch):
    wei = floats(150, 75) * np.exp2(ints(150, 1) * 20)
    half = floats(11, 75, dtype=np.float16)[::-1]
    wei[:9] = ints(9, 75) * 2 + 0.5  # ties, at a scale of 1
    wei[:9, ::32], wei[9], wei[10, 32:] = 127 if kind == "int8" else -8, 0, 1e-42
    sources = [wei, wei.astype(bfloat16), np.asfortranarray(wei), half]
    expected = [InnerProduct(x, quantize=kind, target="numpy").dequantize() for x in sources]
    monkeypatch.setattr(quantize, "_in_numpy", None)
    monkeypatch.setattr(codec, "CHUNK", 1)
    options = {"quantize": kind, "target": variant(target, tiny=True), "threads": 3}
    for x, levels, compute in zip(sources, expected, ["int8", None] * 2, strict=True):
        assert_exact(InnerProduct(x, compute=compute, **options).dequantize(), levels)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("target", EVERYWHERE)
def test_any_float_weights_can_be_quantised(target, kind):
    wei, bias, src = ints(37, 2, 35), ints(37), ints(3, 2, 35)
    expected = InnerProduct(wei, bias, quantize=kind, target=target)(src)
    for dtype in (np.float16, bfloat16, np.float64, ">f4"):
        y = InnerProduct(wei.astype(dtype, "F"), bias.astype(dtype), quantize=kind, target=target)(src)
        assert y.dtype == np.float32
        assert_exact(y, expected)
    for oc, ic in ((0, 5), (3, 0)):
        y = InnerProduct(ints(oc, ic), bias[:oc], quantize=kind, target=target)(ints(2, ic))
        assert_exact(y, [bias[:oc]] * 2)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize(
    ("value", "fault"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e300, "range"), (1e-44, "range")]
)
def test_weights_that_cannot_be_quantised_are_refused_by_name(value, fault, kind):
    wei = np.zeros((600, 1000))
    wei[555, 7] = value
    for source in [wei] if value == 1e300 else [wei, wei.astype(np.float32)]:
        with pytest.raises(InvalidArgumentError, match=f"wei .* channel 555 .*{fault}"):
            InnerProduct(source, quantize=kind)


@pytest.mark.parametrize(("dtype", "kind"), [(np.float32, "int2"), (np.float32, True), (np.int8, "int4")])
def test_a_bad_request_to_quantise(dtype, kind):
    with pytest.raises(InvalidArgumentError, match="quantize"):
        InnerProduct(ints(3, 4, dtype=dtype), quantize=kind)


@pytest.mark.parametrize(
    ("dtype", "kind", "share"),
    [("f4", None, 1), ("f2", None, 0.52), (bfloat16, None, 0.52), ("f4", "int8", 0.27), ("f4", "int4", 0.15)],
)
@pytest.mark.parametrize("target", ["spacemit-x60", *EVERYWHERE[1:]])
def test_nbytes(target, dtype, kind, share):
    layer = InnerProduct(ints(256, 1024, dtype=dtype), quantize=kind, target=target)
    assert 0.8 * share <= layer.nbytes / (4 * 256 * 1024) <= share
