"""Seeded random programs, against the same function run operation by operation, and against float64."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
from support import ACTIVATIONS, BOTH, assert_within, floats, product, reseed, wide

import brgemm


def _norm(x, centred):
    x = x - x.mean(-1, keepdims=True) * centred
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5)


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


FLOAT64 = SimpleNamespace(
    activate=lambda x, name: ACTIVATIONS[name](x),
    layer_norm=lambda x, eps: _norm(x, True),
    rms_norm=lambda x, eps: _norm(x, False),
    softmax=_softmax,
    inner_product=product,
    matmul=np.matmul,
    InnerProduct=lambda wei, bias: lambda x: product(x, wei, bias),
)


def random_function(seed, library):
    """The same seed gives the same function of two arrays, on brgemm or on FLOAT64."""

    def function(*arguments):
        pick, values = random.Random(seed), list(arguments)
        reseed(seed)
        for _ in range(14):
            x = values[-1] if pick.random() < 0.7 else pick.choice(values)
            alike = [y for y in values if y.shape == x.shape]
            values.append(pick.choice(MOVES)(x, alike, pick, library))
        return [values[-1], *pick.choices(values, k=pick.randrange(3))]

    return function


def multiply(x, alike, pick, library):
    oc = pick.choice([x.shape[-1], 1, 6, 20])
    wei, bias = floats(oc, x.shape[-1]) / x.shape[-1], pick.choice([None, floats(oc)])
    if (way := pick.randrange(3)) == 0:
        return library.InnerProduct(wei, bias)(x)
    return library.inner_product(x, wei, bias) if way == 1 else library.matmul(x, wei.T)


def combine(x, alike, pick, library):
    other = pick.choice([*alike, floats(x.shape[-1]), floats(*x.shape[:-1], 1), floats(*x.shape), 0.5])
    operation = pick.choice([np.add, np.add, np.multiply, np.subtract])
    return operation(x, other) if pick.random() < 0.5 else operation(other, x)


def activate(x, alike, pick, library):
    return library.activate(x, pick.choice(["relu", "tanh"]))


def normalise(x, alike, pick, library):
    name = pick.choice(["layer_norm", "rms_norm", "softmax"])
    return library.softmax(x) if name == "softmax" else getattr(library, name)(x, eps=0.5)


def view(x, alike, pick, library):
    axis, size = pick.randrange(x.ndim), math.prod(x.shape)
    if (way := pick.randrange(3)) == 0:
        return x.transpose(pick.sample(range(x.ndim), x.ndim))
    if way == 1:
        part = pick.choice([slice(None, None, -1), slice(None, None, 2), slice(x.shape[axis] // 2, None)])
        return x[(*[slice(None)] * axis, part)]
    first = pick.choice([d for d in range(1, 9) if size % d == 0])
    second = pick.choice([d for d in range(1, 9) if size // first % d == 0])
    return x.reshape(pick.choice([(first, -1), (first, second, -1)]))


def join(x, alike, pick, library):
    return np.concatenate(
        [pick.choice(alike), x, *pick.choices(alike, k=pick.randrange(2))], pick.randrange(x.ndim)
    )


MOVES = [multiply, multiply, combine, combine, combine, activate, normalise, view, view, view, join]


@pytest.mark.parametrize("target", BOTH)
def test_random_graphs(target, monkeypatch):
    monkeypatch.setenv("BRGEMM_TARGET", target)
    for seed in range(6 if target.startswith("rvv") else 60):
        arguments = floats(2, 3, 8), floats(8, 3, 2).T
        function = random_function(seed, brgemm)
        run = brgemm.program(function)
        results = run(*arguments)
        assert not [step for step in run.explain(*arguments).steps if step.reason]
        for reference in (function(*arguments), random_function(seed, FLOAT64)(*map(wide, arguments))):
            for got, expected in zip(results, reference, strict=True):
                assert_within(got, expected, 1e-4 * (1 + abs(expected).max()), f"seed {seed}:")
