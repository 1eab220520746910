"""Arithmetic, activations and copies, on operands that lie in every way."""

from functools import partial

import numpy as np
import pytest
from support import ACTIVATIONS, BOTH, EVERYWHERE, X86, assert_same_bits, assert_within, floats, wide

import brgemm
from brgemm import arrays
from brgemm.isa.targets import TARGETS
from brgemm.primitives.common.options import Options
from brgemm.primitives.rows import inventory
from brgemm.primitives.rows.arithmetic import Activate, Arithmetic
from brgemm.primitives.rows.copy import Copy
from brgemm.primitives.rows.functions import combine, copy

UFUNCS = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide}


def random_shape(random):
    shape = random.choice([1, 2, 3], random.integers(0, 8))
    for axis in random.permutation(len(shape))[:2]:
        shape[axis] = random.choice([1, 3, 8, 16, 33, 70])
    return tuple(map(int, shape))


def scattered(random, shape, dtype=np.float32):
    """A view whose axes lie in any order, some with gaps or backwards; and the array that holds it."""
    order = random.permutation(len(shape)) if random.random() < 0.5 else np.arange(len(shape))
    steps = random.choice([1, 1, 1, 1, 1, 1, -1, 2], len(shape))
    sizes = [shape[axis] * abs(steps[axis]) + (random.random() < 0.2) for axis in order]
    whole = np.asarray(random.uniform(1, 100, sizes)).astype(dtype)
    view = whole.transpose(np.argsort(order))[*(slice(None, None, step) for step in steps), ...]
    return view[*map(slice, shape), ...], whole


def assert_writes_only(out, whole, expected, run):
    before = whole.copy()
    out[...] = expected
    after = whole.copy()
    for _ in range(2):  # the second call takes the shortcut
        whole[...] = before
        assert run(out=out) is out
        assert whole.tobytes() == after.tobytes(), (out.shape, out.strides)


@pytest.mark.parametrize("base", BOTH)
def test_arithmetic_is_exact_with_any_strides(base, variant, short_slices):
    random, target = np.random.default_rng(0), variant(base, tiny=True)
    for name, ufunc in [*UFUNCS.items()] * 12:
        shape = random_shape(random)
        part = tuple(size if random.random() < 0.7 else 1 for size in shape)[random.integers(3) :]
        left, right = (scattered(random, sizes)[0] for sizes in (shape, part)[:: random.choice([1, -1])])
        run = partial(combine, name, left, right, threads=random.choice([1, 3]), target=target)
        assert_same_bits(run(), ufunc(left, right))
        assert_writes_only(*scattered(random, shape), ufunc(left, right), run)


@pytest.mark.parametrize("target", [*BOTH, "rvv1024"])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_copies_with_any_strides(dtype, target):
    random = np.random.default_rng(1)
    for _ in range(25):
        src, _ = scattered(random, random_shape(random), dtype)
        assert_writes_only(*scattered(random, src.shape, dtype), src, partial(copy, src, target=target))
    for channels in (3, 8, 33, 200):
        src = random.uniform(0, 99, (2, channels, 9, 15)).astype(dtype)
        last = copy(src.transpose(0, 2, 3, 1), target=target)
        assert last.flags.c_contiguous
        assert_same_bits(last, src.transpose(0, 2, 3, 1))
        assert_same_bits(copy(last.transpose(0, 3, 1, 2), target=target), src)
    for batch, heads in ((1, 6), (1, 5), (2, 12), (1, 13)):
        src = random.uniform(0, 99, (batch, 37, heads, 64)).astype(dtype).swapaxes(1, 2)
        assert_same_bits(copy(src, target=target), src)


@pytest.mark.parametrize("target", ["spacemit-x60", *X86, "numpy"])
def test_float_types_convert_and_are_promoted(target):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    types = np.float32, np.float16, ml_dtypes.bfloat16
    x, y = floats(2, 5, 37)
    x[0, :4] = np.inf, -0.0, 1e-7, 6e4
    for first in types:
        a = x.astype(first)
        with np.errstate(over="ignore"):
            assert_same_bits(combine("multiply", a, 3, target=target), a * first(3))
            for second in types:
                b = y.astype(second)[:, ::-1]
                assert_same_bits(copy(a.T, second, target=target), a.T.astype(np.float32).astype(second))
                exact = a.astype(np.float32) * b.astype(np.float32)
                assert_same_bits(
                    combine("multiply", a, b, target=target), exact.astype(first if first is second else "f")
                )


@pytest.mark.fallback
def test_other_types_go_to_numpy():
    a, b = np.arange(6).reshape(2, 3), np.float32([1, 2, 4])
    for left, right in [(a, a + 1), (a, b), (wide(a), b), (a.astype(np.int8), 2)]:
        assert_same_bits(combine("divide", left, right), left / right)
    with pytest.raises(brgemm.InvalidArgumentError, match="broadcast"):
        combine("add", a, a.T)
    with pytest.raises(brgemm.UnsupportedError, match="int64"):
        combine("add", a, a, impl="jit")


@pytest.mark.parametrize("target", EVERYWHERE)
def test_activations(target):
    references = {**ACTIVATIONS, brgemm.HardSigmoid(0.25, 0.375): lambda x: np.clip(x / 4 + 0.375, 0, 1)}
    x = floats(3, 77) * 4
    for activation, reference in references.items():
        assert_within(brgemm.activate(x, activation, target=target), reference(wide(x)), 5e-6)
    for view in (x[0, 0], x.T, x[:, ::2], x[:0]):
        assert_within(brgemm.activate(view, "silu", target=target), references["silu"](wide(view)), 5e-6)


def test_a_result_lies_as_its_input():
    x = floats(2, 5, 6, 3).transpose(0, 3, 1, 2)
    assert brgemm.activate(x, "relu").strides == x.strides
    assert combine("add", floats(3, 1, 1), x).strides == x.strides


@pytest.mark.parametrize("target", ["rvv128", "spacemit-x60", "avx2"])
def test_a_bundle_lists_every_driver(target):
    options, listed = Options(TARGETS[target], target), inventory.routines(TARGETS[target])
    random = np.random.default_rng(2)
    for _ in range(60):
        x, _ = scattered(random, random_shape(random), random.choice(["f4", "u2"]))
        x = x.view(arrays.BFLOAT16) if x.itemsize == 2 else x
        for operation, inputs in [
            (Arithmetic(options, "add"), (x, x)),
            (Activate(options), [x]),
            (Copy(options), [x]),
        ]:
            assert operation.planned(operation.check(None, *inputs)).work.driver in listed
    assert not inventory.routines(TARGETS["numpy"])
