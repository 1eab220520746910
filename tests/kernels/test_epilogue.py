"""Activations, `mul` and `add`."""

import numpy as np
import pytest
from support import (
    ACTIVATIONS,
    CORES,
    EVERYWHERE,
    IMPLS,
    assert_exact,
    assert_within,
    floats,
    ints,
    operands,
    product,
    wide,
)

import brgemm
from brgemm import Clamp, InvalidArgumentError, LeakyRelu
from brgemm.kernels.micro import activations

INF = np.inf
LIMITS = {
    "sigmoid": [0, 1],
    "hardsigmoid": [0, 1],
    "tanh": [-1, 1],
    Clamp(-1.5, 6): [-1.5, 6],
    LeakyRelu(0.125): [-INF, INF],
}


def activate(x, activation, target):
    """The activation alone: x is the bias, beside a product of zero."""
    zeros = np.zeros((len(x), 1), x.dtype)
    impl = None if target == "numpy" else "packed"
    return brgemm.inner_product(zeros[:1], zeros, x, activation=activation, target=target, impl=impl)[0]


def finite_floats():
    every_binade = np.arange(0, 0x7F800000, 0x1F3D7, np.uint32).view(np.float32)
    cutoffs = np.float32([2**-7, 5.75, 6, 40, 43, 86, 87, 88])
    near = [np.nextafter(cutoffs, np.float32(0)), cutoffs, np.nextafter(cutoffs, np.float32(INF))]
    dense = np.linspace(0, 12, 20_000, dtype=np.float32)
    x = np.concatenate([every_binade, dense, *near, [np.finfo(np.float32).max]])
    return np.concatenate([x, -x])


def test_every_named_activation_has_a_reference():
    assert set(activations.NAMES) <= set(ACTIVATIONS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("target", EVERYWHERE)
def test_accuracy_over_the_whole_finite_range(target, activation):
    x = finite_floats()
    expected = ACTIVATIONS[activation](wide(x))
    assert_within(activate(x, activation, target), expected, 2e-6 * np.maximum(1, abs(expected)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize(
    ("target", "dtype"), [*((x, "f4") for x in ("rvv256", None, "numpy")), ("numpy", "f8")]
)
def test_nan_and_the_limits_at_infinity(target, dtype, activation):
    y = activate(np.array([np.nan, -np.nan, -INF, INF], dtype), activation, target or brgemm.host().name)
    assert np.isnan(y[:2]).all()
    assert_exact(y[2:], LIMITS.get(activation, [0, INF]))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_float64_keeps_its_precision(activation):
    x = np.linspace(-50, 50, 2001)
    assert_within(activate(x, activation, "numpy"), ACTIVATIONS[activation](x), 1e-13)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("relu", [0, 0, 2, INF]),
        (Clamp(0, INF), [0, 0, 2, INF]),
        (Clamp(-INF, 1), [-INF, -1, 1, 1]),
        (Clamp(1, 1), [1, 1, 1, 1]),
        (Clamp(-1e300, 1e300), [-INF, -1, 2, INF]),
        (LeakyRelu(0), [0, 0, 2, INF]),
        (LeakyRelu(1e-60), [0, 0, 2, INF]),
        (LeakyRelu(-3), [INF, 3, 2, INF]),
    ],
    ids=str,
)
@pytest.mark.parametrize("target", EVERYWHERE)
def test_unusual_parameters(target, activation, expected):
    y = activate(np.float32([np.nan, -INF, -1, 2, INF]), activation, target)
    assert np.isnan(y[0])
    assert_exact(y[1:], expected)


def test_parameters_do_not_multiply_the_kernels():
    src, wei, _ = operands(7, 67, 131)
    plain, low, high = (
        set(brgemm.explain(src, wei, target="rvv256", activation=x).job_plan.routines)
        for x in (None, Clamp(0, 1), Clamp(0, 6))
    )
    assert low == high
    assert len(low - plain) == 1


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("target", CORES)
def test_the_whole_epilogue_in_order(target, impl):
    src, wei, bias = operands(31, 67, 131)
    mul, add, options = ints(31, 131), ints(31, 131), {"target": target, "impl": impl}
    expected = product(src, wei, bias).clip(-9, 20) * mul + add
    y = brgemm.inner_product(src, wei, bias, activation=Clamp(-9, 20), mul=mul, add=add, **options)
    assert_exact(y, expected)
    layer = brgemm.InnerProduct(wei, bias, activation=Clamp(-9, 20), **options)
    assert_exact(layer(src, mul=mul, add=add), expected)


@pytest.mark.parametrize(
    "shape", [(), (1,), (21,), (3, 1), (3, 21), (2, 1, 21), (2, 1, 1), (2, 3, 21)], ids=str
)
@pytest.mark.parametrize("target", EVERYWHERE)
def test_mul_and_add_broadcast(target, shape):
    src, wei = ints(2, 3, 19), ints(21, 19)
    layer, plain = brgemm.InnerProduct(wei, target=target), product(src, wei)
    for dtype in (np.float32, np.float32, np.float16, np.int8):
        side = np.asarray(ints(*shape), dtype)
        for y, expected in ((layer(src, mul=side), plain * side), (layer(src, add=side), plain + side)):
            assert y.dtype == np.float32
            assert_exact(y, expected)
    assert_exact(layer(src, mul=0.5, add=2), plain / 2 + 2)
    assert_exact(layer(src), plain)


@pytest.mark.fallback
def test_a_float64_side_is_not_narrowed():
    src, wei, add = ints(3, 19), ints(21, 19), floats(21, dtype=np.float64)
    assert_exact(brgemm.inner_product(src, wei, add=add, target="rvv256"), product(src, wei) + add)


@pytest.mark.parametrize(
    ("kind", "arguments", "name"),
    [
        (Clamp, (2, 1), "lo"),
        (Clamp, (0, np.nan), "hi"),
        (Clamp, ("0", 1), "lo"),
        (Clamp, (0, 10**400), "hi"),
        (LeakyRelu, (INF,), "slope"),
        (LeakyRelu, (None,), "slope"),
    ],
)
def test_bad_parameters(kind, arguments, name):
    with pytest.raises(InvalidArgumentError, match=f"^{name} is"):
        kind(*arguments)
