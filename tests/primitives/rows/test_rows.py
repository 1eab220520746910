"""Norms, softmax, lone activations and element-wise arithmetic, against float64."""

import numpy as np
import pytest
from support import (
    ACTIVATIONS,
    BOTH,
    X86,
    assert_same_bits,
    assert_within,
    floats,
    misaligned,
    needs_kernels,
    wide,
)

import brgemm
from brgemm import arrays
from brgemm.isa.targets import TARGETS
from brgemm.kernels.drivers.rows import RUN, RowDriver
from brgemm.primitives.rows import operation as rows
from brgemm.primitives.rows.operation import Rows

SHAPES = [(1,), (3, 7), (2, 1, 32), (2, 3, 33), (3, RUN + 5), (1, 2, 1, 2, 1, 2, 9)]


def norm(x, weight=1, bias=0, *, centred, eps=1e-5):
    x = wide(x) - centred * wide(x).mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * wide(weight) + wide(bias)


def softmax(x):
    with np.errstate(invalid="ignore"):
        weights = np.exp(wide(x) - wide(x).max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("target", [*BOTH, "rvv128", "rvv1024"])
@pytest.mark.parametrize("operation", ["layer_norm", "rms_norm"])
def test_norms(operation, target):
    plain = Rows(operation, eps=1e-5, target=target)
    shifted = Rows(operation, eps=1e-5, weight_offset=1, target=target)
    centred = operation == "layer_norm"
    for shape in SHAPES * 2:
        x, weight, bias = floats(*shape), floats(shape[-1]), floats(shape[-1])
        assert_within(plain(x), norm(x, centred=centred), 1e-5)
        assert_within(plain(x, weight, bias), norm(x, weight, bias, centred=centred), 1e-5)
        assert_within(plain(x, None, bias), norm(x, 1, bias, centred=centred), 1e-5)
        assert_within(shifted(x, weight), norm(x, weight + 1, centred=centred), 1e-5)


@pytest.mark.parametrize("target", BOTH)
def test_a_large_mean_does_not_swamp_the_variance(target):
    x = floats(4, 100) + 1e4
    assert_within(Rows("layer_norm", eps=1e-5, target=target)(x), norm(x, centred=True), 5e-3)


@pytest.mark.parametrize("target", BOTH)
def test_softmax(target):
    operation = Rows("softmax", target=target)
    for shape in SHAPES:
        for x in (floats(*shape) * 5, floats(*shape) * 1e4, floats(*shape) - 1e3):
            assert_within(operation(x), softmax(x), 1e-6)
    x = floats(5, 37)
    x[0, 5:], x[1], x[2], x[3, 36], x[4, 3] = -np.inf, np.finfo(np.float32).min, -np.inf, np.nan, np.inf
    assert_within(operation(x)[:2], softmax(x[:2]), 1e-6)
    assert np.isnan(operation(x)[2:]).all()


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations(activation, target):
    operation = Rows(activation, target=target)
    for shape in [(), *SHAPES]:
        x = np.asarray(floats(*shape) * 4, np.float32)
        assert_within(operation(x), ACTIVATIONS[activation](wide(x)), 5e-6)


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize(("name", "reference"), [("add", np.add), ("multiply", np.multiply)])
def test_arithmetic_is_exact(name, reference, target):
    operation = Rows(name, target=target)
    for shape in SHAPES * 2:
        for other in (floats(*shape), np.asarray(floats())):
            x = floats(*shape)
            assert_same_bits(operation(x, other), reference(x, other))


@pytest.mark.parametrize("target", BOTH)
def test_scale_rows(target):
    operation = Rows("scale_rows", target=target)
    for shape in SHAPES[1:] * 2:
        x, scale, shift = floats(*shape), floats(shape[-2]), floats(shape[-2])
        assert_within(operation(x, scale, shift), wide(x) * scale[:, None] + shift[:, None], 2e-6)


@pytest.mark.parametrize("target", ["spacemit-x60", *X86])
@pytest.mark.parametrize(("type", "error"), [("float16", 2**-11), ("bfloat16", 2**-8)])
def test_16_bit_types_are_rounded_once(type, error, target):
    def widened(x):
        return wide(arrays.cast(x, np.dtype(np.float32)))

    x, weight, number = (
        arrays.cast(np.asarray(floats(*s)), arrays.dtype_of(type)) for s in ((3, 45), (45,), ())
    )
    for result, expected in [
        (
            Rows("rms_norm", eps=1e-5, target=target)(x, weight),
            norm(widened(x), widened(weight), centred=False),
        ),
        (Rows("multiply", target=target)(x, number), widened(x) * widened(number)),
    ]:
        assert result.dtype == x.dtype
        assert_within(widened(result), expected, abs(expected) * error + 1e-6)


@needs_kernels
def test_any_layout_and_out():
    operation, x = Rows("rms_norm", eps=1e-5), floats(6, 6)
    operation(x)
    for view in (x.T, x[::2], x[:, 1:], x[::-1], misaligned(x), np.broadcast_to(x[0], (6, 6)), x[:0]):
        assert_same_bits(operation(view), operation(view.copy()))
    expected, padded = operation(x), np.full(38, np.nan, np.float32)
    for out in (padded[1:-1].reshape(6, 6), np.empty_like(x).T, x):
        assert operation(x, out=out) is out
        assert_same_bits(out.copy(), expected)
    assert np.isnan(padded[[0, -1]]).all()


@needs_kernels
def test_one_shortcut_serves_rows_that_grow(monkeypatch):
    operation = Rows("softmax")
    operation(floats(1, 4, 16))
    monkeypatch.setattr(Rows, "_check", None)
    for keys in range(17, 32):
        x = floats(1, 4, keys)
        assert_within(operation(x, out=np.empty_like(x)), softmax(x), 1e-6)
        assert_within(operation(x), softmax(x), 1e-6)


@pytest.mark.parametrize("base", BOTH)
@pytest.mark.parametrize("operation", ["layer_norm", "gelu"])
def test_bits_depend_on_neither_threads_nor_slices(operation, base, variant, short_slices):
    target, x = variant(base, tiny=True), floats(1001, 301)
    results = [Rows(operation, eps=1e-5, threads=threads, target=target)(x) for threads in (1, 3)]
    assert_same_bits(*results)
    assert_within(
        results[0], norm(x, centred=True) if operation == "layer_norm" else ACTIVATIONS["gelu"](x), 1e-5
    )


def test_bad_operands_are_refused():
    x = floats(2, 4)
    for operation, operands, message in [
        ("relu", (wide(x),), "type of src"),
        ("relu", (x, x), "shape of other"),
        ("add", (x,), "shape of other"),
        ("add", (x, x[0]), "shape of other"),
        ("layer_norm", (x, x[0], x[0, :3]), "shape of bias"),
        ("rms_norm", (x, x[0].astype(np.float16)), "type of other"),
        ("softmax", (x, None, None, x.T), "shape of out"),
    ]:
        with pytest.raises(brgemm.InvalidArgumentError, match=message):
            Rows(operation)(*operands)
    with pytest.raises(brgemm.UnsupportedError):
        Rows("relu", target="numpy")(x)


def test_a_bundle_lists_every_driver():
    assert RowDriver("softmax", "bfloat16") in rows.routines(TARGETS["rvv256"])
    assert not rows.routines(TARGETS["numpy"])
