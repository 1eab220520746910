"""Wall times on this machine, beside NumPy's: `pytest bench`. Each result is checked too."""

from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import brgemm
from brgemm.cli import benchdnn
from brgemm.cli.bench import SHAPES
from brgemm.cli.info import emulated
from brgemm.runtime import selection

pytestmark = pytest.mark.skipif(emulated(selection.resolve(None)), reason="emulated times mean nothing")

SUBJECTS = {
    "layer": lambda src, wei, bias: partial(brgemm.InnerProduct(wei, bias), src),
    "one-off": lambda src, wei, bias: partial(brgemm.inner_product, src, wei, bias),
    "numpy": lambda src, wei, bias: lambda: src @ wei.T + bias,
}


@pytest.fixture
def timed(benchmark):
    """Times a call on some threads, in a group that is shown as one table, and gives its result."""

    def run(group, call, threads=1):
        benchmark.group = f"{group}, threads={threads}"
        with threadpool_limits(threads):
            call()  # compiles
            return benchmark(call)

    return run


def operands(problem):
    """Small integers, whose sums are exact in any order."""
    mb, ic, oc = benchdnn.parse(problem)
    generator = np.random.default_rng(0)
    return [generator.integers(-4, 5, size).astype(np.float32) for size in ((mb, ic), (oc, ic), oc)]


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize(
    ("problem", "threads"),
    [
        *((problem, 1) for problem in ("mb8ic8oc8", *SHAPES.split())),
        ("mb128ic768oc768", 2),
        ("mb32ic768oc3072", 2),
    ],
)
def test_float32(timed, problem, threads, subject):
    src, wei, bias = operands(problem)
    result = timed(problem, SUBJECTS[subject](src, wei, bias), threads)
    np.testing.assert_array_equal(result, src @ wei.T + bias)


@pytest.mark.parametrize("weights", ["float32", "float16", "int8", "int4"])
def test_weight_types(timed, weights):
    src, wei, _ = operands("mb1ic4096oc4096")
    floats = weights.startswith("float")
    layer = brgemm.InnerProduct(wei.astype(weights)) if floats else brgemm.InnerProduct(wei, quantize=weights)
    exact = src @ wei.T
    error = np.linalg.norm(timed("weight types", partial(layer, src)) - exact) / np.linalg.norm(exact)
    assert error <= {"int8": 0.01, "int4": 0.15}.get(weights, 0)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_fused_activation(timed, activation):
    src, wei, bias = operands("mb16ic384oc1536")
    result = timed("activations", partial(brgemm.InnerProduct(wei, bias, activation=activation), src))
    exact = src @ wei.T + bias
    np.testing.assert_allclose(result, np.maximum(exact, 0) if activation else exact, atol=0.17)


def test_packing(timed):
    src, wei, bias = operands("mb1ic768oc3072")
    layer = timed("packing", partial(brgemm.InnerProduct, wei, bias))
    np.testing.assert_array_equal(layer(src), src @ wei.T + bias)
