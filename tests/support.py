"""Targets, data and references that the tests share. Needs only NumPy, as riscv64 Python has no more."""

import itertools
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import brgemm
from brgemm.isa.avx512 import VNNI
from brgemm.runtime import selection

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"  # what releases wrote. Never write those files again
SERIAL = itertools.count()
IMPLS = ["direct", "packed", "dot"]

HOSTS = [target.name for target in selection.hosts()]
needs_avx2 = pytest.mark.skipif("avx2" not in HOSTS, reason="this CPU lacks AVX2")
needs_avx512 = pytest.mark.skipif("avx512" not in HOSTS, reason="this CPU lacks AVX-512, and so does QEMU")
needs_vnni = pytest.mark.skipif(VNNI not in brgemm.host().extensions, reason="this CPU lacks AVX-512 VNNI")
needs_kernels = pytest.mark.skipif(brgemm.host().name == "numpy", reason="this CPU has no usable vector unit")
X86 = [pytest.param("avx2", marks=needs_avx2), pytest.param("avx512", marks=needs_avx512)]
VLENS = ["rvv128", "rvv256", "rvv512", "rvv1024"]
CORES = [*VLENS, "sifive-p670", "spacemit-x100", *X86]  # each VLEN, and both out-of-order tiles
BOTH = ["rvv256", *X86]
EVERYWHERE = [*BOTH, "numpy"]

_generator = np.random.default_rng(0)


def reseed(seed=0):
    _generator.bit_generator.state = np.random.PCG64(seed).state


def ints(*shape, dtype=np.float32):
    """Values whose products and sums are exact in float32. An 8-bit type gets its whole range."""
    if np.dtype(dtype).itemsize == 1:
        return _generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return _generator.integers(-4, 5, shape).astype(dtype)


def floats(*shape, dtype=np.float32):
    return _generator.standard_normal(shape).astype(dtype)


def operands(mb, ic, oc, make=ints):
    return make(mb, ic), make(oc, ic), make(oc)


def wide(x):
    return np.asarray(x).astype(np.float64)


def product(src, wei, bias=None):
    return wide(src) @ wide(wei).T + (0 if bias is None else wide(bias))


def assert_within(actual, expected, bound, note=""):
    """Fails on any NaN, and says which cells are wrong."""
    actual, expected = wide(actual), wide(expected)
    assert actual.shape == expected.shape, note
    with np.errstate(invalid="ignore"):
        wrong = ~((actual == expected) | (abs(actual - expected) <= bound))
    assert not wrong.any(), (
        f"{note} {wrong.sum()} of {wrong.size} cells are wrong, from {np.argwhere(wrong)[:6].tolist()}: "
        f"{actual[wrong][:6]} should be {expected[wrong][:6]}"
    )


def assert_exact(actual, expected, note=""):
    assert_within(actual, expected, 0, note)


def assert_accurate(actual, src, wei, bias=None):
    """The documented bound on a float32 result."""
    size = product(abs(src), abs(wei), None if bias is None else abs(bias))
    assert_within(actual, product(src, wei, bias), 2 * (src.shape[-1] + 1) * 2.0**-24 * size)


def assert_same_bits(actual, expected):
    assert_exact(actual, expected)
    assert actual.tobytes() == expected.tobytes()


def misaligned(array):
    copy = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    copy[...] = array
    return copy


def _logistic(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _logistic(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x * _logistic(x),
    "sigmoid": _logistic,
    "tanh": np.tanh,
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    brgemm.Clamp(-1.5, 6): lambda x: np.clip(x, -1.5, 6),
    brgemm.LeakyRelu(0.125): lambda x: np.where(x < 0, x / 8, x),
}

_PRELUDE = """\
import os, sys, time
import numpy as np
import brgemm
def ones(*shape): return np.ones(shape, np.float32)
"""


def start_python(code, *, before="", **settings):
    """A fresh interpreter that has imported brgemm, after running `before`. A setting of None is unset."""
    environment = {**os.environ, "PYTHONPATH": ROOT, "OPENBLAS_NUM_THREADS": 1, **settings}
    return subprocess.Popen(
        [sys.executable, "-c", f"{textwrap.dedent(before)}\n{_PRELUDE}{textwrap.dedent(code)}"],
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What the process printed on stdout and stderr. It must succeed."""
    with process:
        try:
            printed, complaints = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0, complaints
    return printed.strip(), complaints


def run_python(code, **options):
    return finish(start_python(code, **options))[0]
