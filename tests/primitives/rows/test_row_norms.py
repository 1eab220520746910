"""Norms, softmax and rotary embedding, against float64."""

import numpy as np
import pytest
from support import (
    BOTH,
    EVERYWHERE,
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
from brgemm.primitives.rows.walking import Walking

SHAPES = [(1,), (3, 7), (2, 1, 32), (2, 3, 33), (3, 517), (2, 2, 1, 2, 2, 2, 2, 9), (0, 4), (4, 0)]


def norm(x, weight=1, bias=0, *, centred, eps=1e-5):
    columns = max(1, x.shape[-1])
    x = wide(x) - centred * wide(x).sum(-1, keepdims=True) / columns
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / columns + eps) * wide(weight) + wide(bias)


def softmax(x):
    with np.errstate(invalid="ignore"):
        weights = np.exp(wide(x) - wide(x).max(-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)


def rope(x, cos, sin, start, interleaved):
    turn = (wide(cos) + 1j * wide(sin))[start : start + x.shape[-2]]
    pair = np.arange(turn.shape[1])
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    y = wide(x)
    turned = (y[..., real] + 1j * y[..., imaginary]) * turn
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y


@pytest.mark.parametrize("target", [*EVERYWHERE, "rvv1024"])
def test_norms(target):
    for shape in SHAPES * 2:  # the second call takes the shortcut
        x, weight, bias = floats(*shape), floats(shape[-1]), floats(shape[-1])
        assert_within(brgemm.layer_norm(x, target=target), norm(x, centred=True), 1e-5)
        assert_within(
            brgemm.layer_norm(x, weight, bias, target=target), norm(x, weight, bias, centred=True), 1e-5
        )
        assert_within(
            brgemm.layer_norm(x, None, bias, 1, target=target), norm(x, 1, bias, centred=True, eps=1), 1e-5
        )
        assert_within(
            brgemm.rms_norm(x, weight, target=target), norm(x, weight, centred=False, eps=1e-6), 1e-5
        )


@pytest.mark.parametrize("target", EVERYWHERE)
def test_a_large_mean_does_not_swamp_the_variance(target):
    x = floats(4, 100) + 1e4
    assert_within(brgemm.layer_norm(x, target=target), norm(x, centred=True), 5e-3)
    constant = np.repeat(np.float32([[0.1], [12345.678], [-3e38]]), 333, axis=1)
    assert not brgemm.layer_norm(constant, eps=1e-12, target=target).any()


@pytest.mark.parametrize("target", EVERYWHERE)
def test_softmax(target):
    for shape in SHAPES:
        for x in (floats(*shape) * 5, floats(*shape) * 1e4, floats(*shape) - 1e3):
            assert_within(brgemm.softmax(x, target=target), softmax(x), 1e-6)
    x = floats(5, 37)
    x[0, 5:], x[1], x[2], x[3, 36], x[4, 3] = -np.inf, np.finfo(np.float32).min, -np.inf, np.nan, np.inf
    y = brgemm.softmax(x, target=target)
    assert_within(y[:2], softmax(x[:2]), 1e-6)
    assert np.isnan(y[2:]).all()


@pytest.mark.parametrize("target", EVERYWHERE)
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_reads_heads_as_a_product_leaves_them(interleaved, target):
    for tokens, depth, pairs in [(1, 64, 32), (5, 64, 32), (3, 47, 19), (2, 9, 1), (0, 8, 4)]:
        x = floats(tokens, 3, depth).transpose(1, 0, 2)
        cos, sin = floats(2, 9, pairs)
        for start in (0, np.int32(2), 9 - tokens):
            y = brgemm.rope(x, cos, sin, start, interleaved=interleaved, target=target)
            assert_within(y, rope(x, cos, sin, start, interleaved), 2e-6)


def test_rope_starts_at_a_caches_length_and_stays_in_its_tables():
    class Cache:
        def position(self, tokens, limit, what):
            assert (tokens, limit) == (2, 9)
            return np.array([self.length])

    x, (cos, sin), cache, out = floats(3, 2, 8), floats(2, 9, 4), Cache(), np.zeros((3, 2, 8), "f")
    for cache.length in (0, 7):
        assert_within(brgemm.rope(x, cos, sin, cache, out=out), rope(x, cos, sin, cache.length, False), 2e-6)
    before, cache.length = out.copy(), 8
    for start in (8, -1, 2**63, 1.0, True, cache):
        with pytest.raises(brgemm.InvalidArgumentError, match="start"):
            brgemm.rope(x, cos, sin, start, out=out)
    assert_same_bits(out, before)


@pytest.mark.parametrize("target", ["spacemit-x60", *X86])
@pytest.mark.parametrize(("type", "error"), [("float16", 2**-11), ("bfloat16", 2**-8)])
def test_16_bit_types_are_rounded_once(type, error, target):
    x, weight, (cos, sin) = arrays.cast(floats(3, 45), arrays.dtype_of(type)), floats(45), floats(2, 3, 21)
    exact = arrays.cast(x, arrays.FLOAT32)
    for result, expected in [
        (brgemm.rms_norm(x, weight, 1e-5, target=target), norm(exact, weight, centred=False)),
        (brgemm.softmax(x, target=target), softmax(exact)),
        (brgemm.rope(x, cos, wide(sin), interleaved=True, target=target), rope(exact, cos, sin, 0, True)),
    ]:
        assert result.dtype == x.dtype
        assert_within(arrays.cast(result, arrays.FLOAT32), expected, abs(expected) * error + 1e-6)


@needs_kernels
def test_any_layout_and_out():
    x = floats(6, 6)
    views = x.T, x[::2], x[:, 1:], x[::-1], misaligned(x), np.broadcast_to(x[0], (6, 6)), x.astype(">f4")
    for view in (*views, x.reshape(2, 3, 6).swapaxes(0, 1)):
        assert_same_bits(brgemm.rms_norm(view), brgemm.rms_norm(np.array(view, "f", order="C")))
    expected, padded = brgemm.rms_norm(x), np.full((6, 8), np.nan, np.float32)
    for out in (padded[:, 1:-1], np.empty_like(x).T, x[::-1]):
        assert brgemm.rms_norm(x, out=out) is out
        assert_same_bits(out.copy(), expected)
    assert np.isnan(padded[:, [0, -1]]).all()


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    x, weight = torch.from_numpy(floats(3, 8)), torch.from_numpy(floats(8))
    for _ in range(2):
        torch.testing.assert_close(brgemm.layer_norm(x, weight), torch.layer_norm(x, [8], weight))
        torch.testing.assert_close(brgemm.softmax(x.bfloat16()), x.bfloat16().softmax(-1))


@needs_kernels
def test_one_shortcut_serves_a_class_of_lengths(monkeypatch):
    cos, sin = floats(2, 40, 4)
    brgemm.softmax(floats(1, 25, 4, 16))
    brgemm.rope(floats(25, 3, 8).swapaxes(0, 1), cos, sin)
    monkeypatch.setattr(Walking, "run", None)
    for tokens in range(25, 33):
        x, q = floats(1, tokens, 4, 16), floats(tokens, 3, 8).swapaxes(0, 1)
        assert_within(brgemm.softmax(x, out=np.empty_like(x)), softmax(x), 1e-6)
        assert_within(brgemm.rope(q, cos, sin, 33 - tokens), rope(q, cos, sin, 33 - tokens, False), 2e-6)


@pytest.mark.parametrize("base", BOTH)
def test_bits_depend_on_neither_threads_nor_slices(base, variant, short_slices):
    target, x = variant(base, tiny=True), floats(301, 301)
    results = [brgemm.layer_norm(x, threads=threads, target=target) for threads in (1, 3)]
    assert_same_bits(*results)
    assert_within(results[0], norm(x, centred=True), 1e-5)


def test_bad_operands_are_refused():
    x = floats(2, 4)
    for call, message in [
        (lambda: brgemm.softmax(x.astype(int)), "type of x"),
        (lambda: brgemm.softmax(x[0, 0]), "shape of x"),
        (lambda: brgemm.softmax(x, out=x.T), "shape of out"),
        (lambda: brgemm.softmax(x, out=wide(x)), "type of out"),
        (lambda: brgemm.layer_norm(x, x[0], x[0, :3]), "shape of bias"),
        (lambda: brgemm.rms_norm(x, eps=-1), "eps"),
        (lambda: brgemm.rope(x[0], x, x), "shape of x"),
        (lambda: brgemm.rope(x, x, x), "shape of cos"),
        (lambda: brgemm.rope(x, x[:, :2], x[:, :1]), "shape of sin"),
        (lambda: brgemm.activate(x, "swish"), "activation"),
    ]:
        with pytest.raises(brgemm.InvalidArgumentError, match=message):
            call()
