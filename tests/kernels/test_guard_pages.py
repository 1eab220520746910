"""No RVV kernel touches a byte outside its operands, each of which lies against a dead page under QEMU."""

import mmap
from contextlib import contextmanager

import numpy as np
import pytest
from support import IMPLS, assert_exact, floats, ints, product

import brgemm
from brgemm import InnerProduct, inner_product
from brgemm.arrays import cast, dtype_of, extent
from brgemm.integers import round_up
from brgemm.isa.capabilities import QUANTIZED, TABLE
from brgemm.isa.targets import PAGE
from brgemm.runtime import emulator, guest

MPROTECT = 226
# Whole runs of the unrolled loop, where a pipelined load would overrun; then every kind of remainder.
SHAPES = [(7, 32, 32), (2, 37, 35)]
PLAIN_ROWS = [row for row in TABLE.values() if row.weights not in QUANTIZED.values()]


@pytest.fixture(params=[True, False], ids=["at the end", "at the start"], autouse=True)
def guard_pages(request, monkeypatch):
    guards, mapped = [], emulator.Emulator.mapped

    def place(arrays):
        offsets, guards[:] = [], [0]
        for array in arrays:
            low, high = extent(array) if array is not None and array.size else (0, 0)
            start, end = guards[-1] + PAGE, guards[-1] + PAGE + round_up(high - low, PAGE)
            offsets.append(end - high if request.param else start - low)
            guards.append(end)
        return offsets, guards[-1] + PAGE

    def protect(machine, access):
        for offset in guards:
            assert machine.call(guest.SYSCALL, MPROTECT, machine._worker.base + offset, PAGE, access) == 0

    @contextmanager
    def guarded(machine, arrays):
        with mapped(machine, arrays) as addresses:
            protect(machine, 0)
            yield addresses
            protect(machine, mmap.PROT_READ | mmap.PROT_WRITE)

    monkeypatch.setattr(emulator, "_side_by_side", place)
    monkeypatch.setattr(emulator.Emulator, "mapped", guarded)


def typed(name, *shape):
    return ints(*shape, dtype=name) if "int" in name else cast(ints(*shape), dtype_of(name))


def wide(array):
    return cast(array, np.dtype(np.float64))


def test_a_byte_too_far_is_seen(monkeypatch, request):
    short = (
        (lambda x: (0, x.nbytes - 4))
        if request.node.callspec.params["guard_pages"]
        else lambda x: (4, x.nbytes)
    )
    src = ints(1, 32)
    monkeypatch.setitem(
        globals(), "extent", lambda x, real=extent: short(x) if x.shape == src.shape else real(x)
    )
    with pytest.raises(brgemm.ExecutionError):
        inner_product(src, ints(5, 32), target="rvv256")


@pytest.mark.parametrize("row", PLAIN_ROWS, ids=lambda row: f"{row.src}-{row.weights}")
@pytest.mark.parametrize("target", ["spacemit-x60", "spacemit-x100"])
def test_plain_types(target, row):
    for mb, ic, oc in SHAPES:
        src, wei, bias = typed(row.src, mb, ic), typed(row.weights, oc, ic), ints(oc, dtype=row.accumulator)
        expected, options = (
            product(wide(src), wide(wei), bias),
            {"target": target, "out_dtype": row.accumulator, "threads": 1},
        )
        assert_exact(InnerProduct(wei, bias, impl="packed", **options)(src), expected)
        for impl in IMPLS:
            assert_exact(inner_product(src, wei, bias, impl=impl, **options), expected, impl)


@pytest.mark.parametrize("out", ["float32", "float16", "bfloat16", "int8"])
def test_the_epilogue(out):
    type = "float32" if out == "int8" else out
    src, wei, side = typed(out, 3, 1), typed(out, 35, 1), typed(type, 3, 35)
    scale = np.ones(35, np.float32) if out == "int8" else None
    y = inner_product(src, wei, mul=side, add=side, scale=scale, out_dtype=out, target="spacemit-x60")
    expected = (product(wide(src), wide(wei)) + 1) * wide(side)
    assert_exact(wide(y), expected.clip(-128, 127))


@pytest.mark.parametrize("compute", [None, "int8"])
@pytest.mark.parametrize("quantize", QUANTIZED)
@pytest.mark.parametrize("src_type", ["float32", "float16", "bfloat16"])
def test_quantised_weights(src_type, quantize, compute):
    for mb, ic, oc in [(1, 64, 32), *SHAPES]:
        src, wei = (cast(floats(rows, ic), dtype_of(src_type)) for rows in (mb, oc))
        layer = InnerProduct(
            wei, quantize=quantize, compute=compute, target="spacemit-x60", out_dtype="float32", threads=1
        )
        expected = product(wide(src), layer.dequantize())
        assert np.linalg.norm(layer(src) - expected) <= 0.01 * np.linalg.norm(expected)
