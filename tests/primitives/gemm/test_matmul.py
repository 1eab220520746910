"""`matmul`: NumPy's batching and broadcasting."""

import numpy as np
import pytest
from support import BOTH, EVERYWHERE, IMPLS, assert_exact, assert_same_bits, floats, ints, misaligned, wide

import brgemm
from brgemm import InvalidArgumentError, matmul

SHAPES = [
    ((19,), (19,)),
    ((5, 19), (19,)),
    ((19,), (19, 21)),
    ((5, 19), (19, 21)),
    ((3, 5, 19), (19, 21)),
    ((3, 5, 19), (19,)),
    ((19,), (3, 19, 21)),
    ((5, 19), (3, 19, 21)),
    ((3, 5, 19), (3, 19, 21)),
    ((2, 1, 5, 19), (3, 19, 21)),
    ((1, 5, 19), (1, 19, 21)),
    ((3, 1, 1), (3, 1, 1)),
    ((3, 5, 1), (3, 1, 21)),
    ((3, 5, 19), (3, 19, 1)),
]


@pytest.mark.parametrize("impl", [None, *IMPLS])
@pytest.mark.parametrize("target", BOTH)
def test_shapes(target, impl):
    for left, right in SHAPES:
        a, b = ints(*left), ints(*right)
        for layout in (np.array, np.asfortranarray, np.flip, misaligned):
            y = matmul(layout(a), layout(b), target=target, impl=impl)
            assert y.dtype == np.float32
            assert_exact(y, wide(layout(a)) @ wide(layout(b)), f"{left} @ {right}")


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_shapes_in_numpy(dtype):
    for left, right in SHAPES:
        a, b = ints(*left, dtype=dtype), ints(*right, dtype=dtype)
        y = matmul(a, b, target="numpy")
        assert y.dtype == dtype
        assert_exact(y, wide(a) @ wide(b))


@pytest.mark.parametrize("target", EVERYWHERE)
def test_empty_dimensions(target):
    for left, right in [
        ((0, 5, 3), (0, 3, 4)),
        ((2, 0, 3), (2, 3, 4)),
        ((2, 5, 0), (2, 0, 4)),
        ((2, 5, 3), (2, 3, 0)),
        ((0,), (0,)),
    ]:
        a, b = ints(*left), ints(*right)
        assert_exact(matmul(a, b, target=target), a @ b)


@pytest.mark.parametrize("target", BOTH)
def test_attention_views_on_threads(target, variant):
    name = variant(target, tiny=True)
    q, k, v = ints(2, 13, 3, 4, 16).transpose(2, 0, 3, 1, 4)  # from one fused projection
    scores = matmul(q, k.swapaxes(-1, -2), target=name, threads=3)
    assert_exact(scores, wide(q) @ wide(k).swapaxes(-1, -2))
    assert_exact(matmul(scores, v, target=name, threads=3), wide(scores) @ wide(v))
    a, b = floats(3, 13, 70), floats(3, 70, 75)
    assert_same_bits(matmul(a, b, target=name, threads=8), matmul(a, b, target=name, threads=1))


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize("target", EVERYWHERE)
def test_out(target, batch):
    a, b = ints(*batch, 9, 9), ints(*batch, 9, 9)
    for out in (np.empty_like(a), np.empty(a.shape, ">f4", "F"), a, b):
        expected = wide(a) @ wide(b)
        assert matmul(a, b, out=out, target=target) is out
        assert_exact(out, expected)


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize("target", ["spacemit-x60", *EVERYWHERE[1:]])
def test_other_types(target, batch):
    a, b = ints(*batch, 5, 19, dtype=np.uint8), ints(*batch, 19, 21, dtype=np.int8)
    assert matmul(a, b, target=target).dtype == np.int32
    assert_exact(matmul(a, b, target=target), wide(a) @ wide(b))

    a, b = 31 * ints(*batch, 5, 19, dtype=np.float16), 31 * ints(*batch, 19, 21, dtype=np.float16)
    exact, out = wide(a) @ wide(b), np.empty((*batch, 5, 21), np.float32)
    with np.errstate(over="ignore"):
        assert_exact(matmul(a, b, target=target), exact.astype(np.float16))
    assert_exact(matmul(a, b, target=target, out_dtype="float32"), exact)
    assert_exact(matmul(a, b, target=target, out=out), exact)  # as in inner_product


def test_it_is_called_as_numpys_is():
    v, a, b, out = ints(19), ints(3, 5, 19), ints(3, 19, 21), ints(3, 5, 21)
    assert (type(matmul(v, v)), matmul(v, v)) == (np.float32, v @ v)
    assert matmul(a, b, out) is out
    for right in (b, b[0]):
        assert_exact(matmul(a, right, activation="relu"), np.maximum(wide(a) @ wide(right), 0))


def test_a_stack_may_have_more_axes_than_the_driver_reads():
    a, b = ints(2, 1, 2, 1, 2, 3, 5), ints(2, 1, 2, 1, 5, 4)
    assert_exact(matmul(a, b), wide(a) @ wide(b))


def test_lists_and_tensors():
    assert matmul([[1, 2]], np.float32([[3], [4]])).dtype == np.float32
    torch = pytest.importorskip("torch")
    for shape in ((19,), (19, 21), (3, 19, 21)):
        for dtype in (torch.float32, torch.bfloat16):
            a, b = torch.tensor(ints(19), dtype=dtype), torch.tensor(ints(*shape), dtype=dtype)
            y = matmul(a, b)
            assert y.dtype == dtype
            assert_exact(y.double(), a.double() @ b.double())


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"b": ints(2, 5, 4)}, "b"),
        ({"b": ints(3, 4, 5)}, "batch"),
        ({"b": 2.0}, "b"),
        ({"a": np.float32(2)}, "a"),
        ({"a": "text"}, "a"),
        ({"out": ints(3, 5)}, "out"),
        ({"out": np.zeros((2, 3, 5))}, "out"),
        ({"out": np.zeros((2, 3, 5)), "b": ints(4, 5)}, "out"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_arguments(arguments, name):
    with pytest.raises(InvalidArgumentError, match=rf"\b{name}\b"):
        brgemm.matmul(**{"a": ints(2, 3, 4), "b": ints(2, 4, 5), **arguments})
