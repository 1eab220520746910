"""Pooling, resizing and padding, against NumPy in float64 and against PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import sliding_window_view
from support import (
    BOTH,
    EVERYWHERE,
    assert_exact,
    assert_same_bits,
    assert_within,
    floats,
    ints,
    misaligned,
    wide,
)

import brgemm
from brgemm.primitives.common.options import Options
from brgemm.primitives.images.operation import Resample
from brgemm.primitives.images.windows import Pool


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def windows(src, filler):
    """Of 3 x 2, at a stride of 2, with one pixel of padding."""
    padded = np.pad(wide(src), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=filler)
    return sliding_window_view(padded, (3, 2), axis=(2, 3))[:, :, ::2, ::2]


def assert_like(actual, expected, bound=0, note=""):
    actual, expected = wide(actual), wide(expected)
    assert_exact(np.isnan(actual), np.isnan(expected), note)
    assert_within(*(np.where(np.isnan(x), 0, x) for x in (actual, expected)), bound, note)


@pytest.mark.parametrize("target", ["spacemit-x60", *EVERYWHERE[1:]])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16, np.int8, np.uint8])
def test_each_type_in_each_layout(target, dtype):
    src = ints(2, 75, 5, 21, dtype=dtype)
    bound = 0.501 if src.itemsize == 1 else 2e-6 if src.itemsize == 4 else 2e-2
    for x in (src, channels_last(src)):
        assert_exact(brgemm.max_pool(x, (3, 2), 2, 1, target=target), windows(src, -np.inf).max((4, 5)))
        mean = brgemm.average_pool(x, (3, 2), 2, 1, target=target)
        assert_within(mean, windows(src, 0).mean((4, 5)), bound)
        assert (mean.dtype, np.argmin(mean.strides)) == (x.dtype, np.argmin(x.strides))
        padded = np.pad(wide(src), [(0, 0), (0, 0), (1, 0), (2, 3)], constant_values=100)
        assert_exact(brgemm.pad(x, ((1, 0), (2, 3)), value=100, target=target), padded)
    assert_within(brgemm.adaptive_pool(src, target=target), wide(src).mean((2, 3), keepdims=True), bound)


@pytest.mark.parametrize("target", ["rvv128", "rvv1024"])
def test_the_shortest_and_the_longest_vectors(target):
    src = ints(1, 131, 3, 67)
    for x in (src, channels_last(src)):
        assert_exact(brgemm.max_pool(x, (3, 2), 2, 1, target=target), windows(src, -np.inf).max((4, 5)))


@pytest.mark.parametrize("target", [None, "numpy"])
@pytest.mark.parametrize("axes", [1, 2])
def test_random_settings_give_pytorchs_results(axes, target):
    random = np.random.default_rng(axes)

    def draw(low, high):
        return tuple(random.integers(low, np.add(high, 1), axes).tolist())

    for turn in range(60):
        src = floats(2, 3, *draw(7, 14))
        src.flat[random.integers(src.size)] = np.nan
        x, tensor = channels_last(src) if turn % 2 else src, torch.from_numpy(src)

        def compare(ours, theirs, bound=0):
            assert_like(ours, theirs.numpy(), bound, f"turn {turn}:")  # noqa: B023

        kernel, stride, dilation, size = draw(1, 4), draw(1, 4), draw(1, 2), draw(1, 30)
        pooling = kernel, stride, draw(0, np.floor_divide(kernel, 2))
        ceil_mode, counted = random.integers(2, size=2).astype(bool).tolist()
        compare(
            brgemm.max_pool(x, *pooling, dilation, ceil_mode=ceil_mode, target=target),
            getattr(F, f"max_pool{axes}d")(tensor, *pooling, dilation, ceil_mode),
        )
        compare(
            brgemm.average_pool(x, *pooling, ceil_mode=ceil_mode, count_include_pad=counted, target=target),
            getattr(F, f"avg_pool{axes}d")(tensor, *pooling, ceil_mode, counted),
            1e-6,
        )
        for mode, name, bound in ("average", "avg", 1e-6), ("max", "max", 0):
            theirs = getattr(F, f"adaptive_{name}_pool{axes}d")(tensor, size)
            compare(brgemm.adaptive_pool(x, size, mode, target=target), theirs, bound)
        for sizing in (size, None), (None, tuple(np.divide(draw(6, 90), 30).tolist())):
            # Where a scale leaves a side the same or doubles it, PyTorch's own 2-D kernels disagree.
            ratios = np.divide(brgemm.resize(x, *sizing, target=target).shape[2:], src.shape[2:])
            disputed = axes == 2 and sizing[1] and np.isin(ratios, (1, 2)).any()
            for mode in ["nearest-exact"] if disputed else ["nearest-exact", "nearest"]:
                compare(brgemm.resize(x, *sizing, mode, target=target), F.interpolate(tensor, *sizing, mode))
            compare(
                brgemm.resize(x, *sizing, "linear", align_corners=counted, target=target),
                F.interpolate(tensor, *sizing, "bi" * (axes - 1) + "linear", counted),
                1e-5,
            )


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_padding_is_numpys(mode):
    for shape, padding in ((2, 3, 4, 5), [(9, 1), (0, 11)]), ((1, 1), [(2, 2), (0, 0)]), ((5,), [(3, 4)]):
        src = floats(*shape)
        expected = np.pad(src, [(0, 0)] * (src.ndim - len(padding)) + padding, mode)
        assert_same_bits(brgemm.pad(src, padding, mode), expected)
    assert_exact(brgemm.pad(src, [(-1, -2)], mode), src[1:-2])


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_maximum_keeps_or_passes_over_nan(target):
    row = np.float32([np.nan, 1, 2, np.nan, np.nan, np.nan, -np.inf, -np.inf, np.inf, 0])
    src = np.tile(row, (1, 3, 1))
    for x, (reduction, ufunc) in itertools.product(
        (src, channels_last(src)), [("max", np.maximum), ("fmax", np.fmax)]
    ):
        result = Resample(Options.check(target=target), (Pool(2, 2),), reduction).run((None, x))
        assert_like(result, ufunc(src[..., ::2], src[..., 1::2]))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_mean_of_bytes_is_requantized(target):
    src = channels_last(ints(1, 35, 5, 7, dtype=np.uint8))
    rules = tuple(Pool(kernel, 2, (1, 1), counts_padding=True) for kernel in (3, 2))
    operation = Resample(
        Options.check(target=target, out_zero_point=90), rules, "sum", scale=2.5, src_zero_point=140
    )
    expected = (windows(src, 140).mean((4, 5)) - 140) * 2.5 + 90
    assert_within(operation.run((None, src)), expected.clip(0, 255), 0.501)


@pytest.mark.parametrize("base", BOTH)
def test_threads_and_slices_change_no_bit(base, variant, short_slices):
    target = variant(base, tiny=True)
    for shape, size in ((2, 70, 5, 9), (7, 4)), ((1, 3, 300), (411,)), ((1, 200, 4, 4), (1, 1)):
        for src in floats(*shape), channels_last(floats(*shape)):
            one, many = (brgemm.adaptive_pool(src, size, target=target, threads=n) for n in (1, 3))
            assert_same_bits(one, many)
            assert_within(one, brgemm.adaptive_pool(src, size, target="numpy"), 1e-6)


def test_arrays_as_users_have_them():
    src = ints(2, 5, 6, 7)
    expected = windows(src, -np.inf).max((4, 5))
    backwards = src[::-1, ::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1, ::-1]
    for x in (
        src.copy("F"),
        backwards,
        misaligned(src),
        src.astype(">f4"),
        src.tolist(),
        torch.from_numpy(src),
    ) * 2:
        assert_exact(brgemm.max_pool(x, np.array([3, 2]), 2, 1), expected)
    wider = np.zeros((2, 9, 3, 4), "f")
    for out in wider[:, 2:7], channels_last(wider)[:, 2:7], wider.copy("F")[:, :5], src[:, :, :3, :4]:
        assert brgemm.max_pool(src, (3, 2), 2, 1, out=out) is out
        assert_exact(out, expected)
    assert_exact(brgemm.adaptive_pool(src, (6, 1), "max"), src.max(3, keepdims=True))
    assert brgemm.resize(src[:0], scale=2).shape == (0, 5, 12, 14)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: brgemm.max_pool(x, 5), "would give"),
        (lambda x: brgemm.max_pool(x, 2.0), "kernel"),
        (lambda x: brgemm.max_pool(x, (2, 2), (1,)), "spatial axes"),
        (lambda x: brgemm.max_pool(x[0, 0], 2), "spatial axes"),
        (lambda x: brgemm.max_pool(x[None], (2, 2)), "shape of src"),
        (lambda x: brgemm.max_pool(x.astype(int), 2), "type of src"),
        (lambda x: brgemm.average_pool(x, 2, padding=-1), "padding"),
        (brgemm.resize, "either"),
        (lambda x: brgemm.resize(x, scale=2**25), "would give"),
        (lambda x: brgemm.resize(x, 3, mode="cubic"), "mode"),
        (lambda x: brgemm.pad(x.astype("u1"), 1, value=-1), "value"),
        (lambda x: brgemm.pad(x, 1, out=x), "shape of out"),
    ],
)
def test_mistakes_are_named(call, words):
    brgemm.max_pool(src := ints(1, 2, 4, 4), 2)
    with pytest.raises(brgemm.InvalidArgumentError, match=words):
        call(src)
