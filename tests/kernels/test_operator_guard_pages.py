"""RVV convolutions, attention and public kernels touch no byte outside their operands and their scratch."""

import numpy as np
import pytest
from support import assert_exact, assert_within, floats, ints
from test_guard_pages import guard_pages, typed, wide  # noqa: F401  (a fixture that every test uses)

import brgemm

TARGET = "spacemit-x60"
TYPES = ["float32", "float16"]


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("lay", [np.asarray, channels_last])
def test_convolution(type, lay):
    for ic, oc, kernel, options in [
        (32, 32, 3, {"padding": 1}),
        (3, 35, 3, {"padding": 2, "stride": 2}),
        (19, 5, 2, {"dilation": 4, "stride": 3}),
        (19, 35, 1, {}),
    ]:
        src, wei, bias = lay(typed(type, 1, ic, 11, 7)), ints(oc, ic, kernel, kernel), ints(oc)
        plain = brgemm.Convolution(wei, bias, **options, target="numpy")
        add = np.ones_like(plain(src))
        conv = brgemm.Convolution(wei, bias, **options, target=TARGET, threads=1)
        assert_exact(conv(src, add=add), plain(src, add=add))


@pytest.mark.parametrize("type", ["float32", "uint8"])
@pytest.mark.parametrize("lay", [np.asarray, channels_last])
def test_depthwise_and_integer_convolution(type, lay):
    for ic, oc, groups, stride in [
        (19, 19, 19, 1),
        (32, 32, 32, 1),
        (16, 16, 16, 2),
        (38, 57, 19, 2),
        (3, 35, 1, 2),
    ]:
        src = lay(ints(1, ic, 5, 7, dtype=type))
        wei = ints(oc, ic // groups, 3, 3, dtype=np.int8 if type == "uint8" else type)
        options = {"padding": 1, "stride": stride, "groups": groups, "threads": 1}
        results = [brgemm.Convolution(wei, **options, target=name)(src) for name in (TARGET, "numpy")]
        assert_exact(*results)


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("order", "CF")
def test_attention(type, order):
    for heads, queries, keys, depth in [(2, 1, 32, 32), (2, 3, 37, 21), (1, 7, 37, 21), (2, 13, 229, 5)]:
        shapes = (heads, queries), (1, keys), (1, keys)
        q, k, v = (floats(*shape, depth, dtype=type).copy(order) for shape in shapes)
        mask = (floats(queries, keys) > -1).copy(order)
        result = brgemm.attention(q, k, v, mask, target=TARGET, threads=1)
        assert_within(result, brgemm.attention(q, k, v, mask, target="numpy"), 2e-3)


@pytest.mark.parametrize("depth", [21, 32])
def test_a_cache_that_is_filled_to_its_last_byte(depth):
    caches = {target: brgemm.KVCache(1, depth, 64) for target in (TARGET, "numpy")}
    for tokens in (1, 62, 1):
        q, k, v = (floats(heads, tokens, depth) for heads in (2, 1, 1))
        mask = floats(tokens, 64) > -1
        results = [
            brgemm.attention(q, k, v, mask, cache=caches[name], target=name, threads=1) for name in caches
        ]
        assert_within(*results, 1e-5)


@pytest.mark.parametrize("type", [*TYPES, "int8"])
def test_a_public_kernel(type):
    for n, k in [(32, 32), (35, 21)]:
        a, b, c = typed(type, 2, 3, k), typed(type, 2, k, n), ints(3, n)
        expected = (wide(a) @ wide(b)).sum(axis=0) + 2 * c
        kernel = brgemm.kernel(brgemm.Descriptor(3, n, k, beta=2, dtype=type, out_dtype="float32"), TARGET)
        assert_exact(kernel(a, b, c), expected)


@pytest.mark.parametrize("options", [{}, {"impl": "dot"}, {"quantize": "int4"}])
def test_lookup(options):
    layer, indices = brgemm.InnerProduct(floats(35, 37), target=TARGET, **options), np.int8([0, 34])
    assert_exact(layer.lookup(indices), layer.dequantize()[indices])


@pytest.mark.parametrize("type", ["float32", "int8"])
@pytest.mark.parametrize("lay", [np.asarray, channels_last])
def test_images(type, lay):
    src = lay(typed(type, 1, 35, 5, 11))
    for function, *settings in (brgemm.max_pool, 3, 2, 1), (brgemm.pad, 2), (brgemm.adaptive_pool, 1, "max"):
        assert_exact(
            function(src, *settings, target=TARGET, threads=1), function(src, *settings, target="numpy")
        )
