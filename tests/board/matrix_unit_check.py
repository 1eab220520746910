"""For `ci/test-matrix-unit`: the real instructions, in riscv64 Python on the board of ci/matrix/board.c.

On another machine it runs the same layers on their RVV twins, under QEMU, and so fills the kernel cache.
"""

import ctypes
import os
import pickle
import platform
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from unittest import mock

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import brgemm
from brgemm.cli import exercises
from brgemm.runtime import matrix_unit, selection

warnings.simplefilter("error")
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
ON_BOARD = platform.machine() == "riscv64"
NAME = os.environ["BRGEMM_TARGET"]
WITH_UNIT = set(range(4 if NAME == "spacemit-x60" else 8))
ALL_CPUS = set(range(8))
ZERO = 7
generator = np.random.default_rng(0)


def board(name):
    return ctypes.c_long.in_dll(ctypes.CDLL(None), name)


def draw(type, *shape):
    return generator.integers(256, size=shape, dtype=np.uint8).view(type)


@contextmanager
def multiplies(*, on_unit=True):
    """Checks whether the instruction runs in the block, and that the caller keeps its affinity."""
    before, affinity = ON_BOARD and board("multiplies").value, os.sched_getaffinity(0)
    yield
    assert not ON_BOARD or (board("multiplies").value > before) == on_unit
    assert os.sched_getaffinity(0) == affinity


class Case:
    """A layer, a src for it, and the exact result."""

    def __init__(self, layer, src, expected):
        self.layer, self.src, self.expected = layer, src, expected

    def check(self, *, on_unit=True):
        with multiplies(on_unit=on_unit):
            assert np.array_equal(self.layer(self.src), self.expected)

    @property
    def names_the_unit(self):
        return "matrix unit" in str(self.layer.explain(self.src))


def inner_product(mb, ic, oc, types=("uint8", "int8"), threads=1):
    src, wei, bias = draw(types[0], mb, ic), draw(types[1], oc, ic), np.arange(oc, dtype=np.int32)
    layer = brgemm.InnerProduct(wei, bias, src_zero_point=ZERO, threads=threads)
    return Case(layer, src, (src - np.int32(ZERO)) @ wei.T + bias)


def convolution(ic, oc, side, stride, threads=1):
    src, wei = draw("uint8", side, side, ic).transpose(2, 0, 1), draw("int8", oc, ic, 3, 3)
    layer = brgemm.Convolution(wei, stride=stride, padding=1, src_zero_point=ZERO, threads=threads)
    windows = sliding_window_view(np.pad(src - np.int32(ZERO), [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    return Case(layer, src, np.tensordot(wei, windows[:, ::stride, ::stride], ([1, 2, 3], [0, 3, 4])))


def check_layers():
    """Gives two that run on many threads, and a program."""
    cases = [inner_product(3, 83, 37, types) for types in product(["int8", "uint8"], repeat=2)]
    threaded = [inner_product(29, 150, 1200, threads=8), convolution(19, 21, 25, stride=2, threads=8)]
    for case in [*cases, *threaded]:
        assert case.names_the_unit
        case.check()
    assert threaded[0].layer.explain(threaded[0].src).threads > 4

    if WITH_UNIT != ALL_CPUS:
        with multiplies():
            assert exercises.MATRIX_UNIT.run({"target": None, "threads": 8, "impl": "jit"}) >= len(WITH_UNIT)

    small = cases[0]
    program = brgemm.program(lambda x: small.layer(x)[:, ::2].copy())
    in_program = Case(program, small.src, small.expected[:, ::2])
    for _ in range(3):  # the later calls run no Python
        in_program.check()
    return [*threaded, in_program]


def check_affinities(cases):
    for cpus in ({4, 5, 6, 7}, {2, 5}, {0, 1, 2, 3}, ALL_CPUS):
        os.sched_setaffinity(0, cpus)
        for case in cases:
            case.check(on_unit=bool(cpus & WITH_UNIT))


def check_threads_and_forks(cases):
    def call_from(cpus):
        os.sched_setaffinity(0, cpus)
        return all(np.array_equal(case.layer(case.src), case.expected) for case in cases)

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(call_from, [{4, 5, 6, 7}, {1, 6}, ALL_CPUS]))
    if not (child := os.fork()):
        try:
            os._exit(not call_from({3, 4, 5}))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def check_fallback(stored):
    """With a layer that was packed for the unit, and a new one."""
    for case in (pickle.loads(stored), inner_product(3, 83, 37)):
        assert not case.names_the_unit
        case.check(on_unit=False)


def check_other_boards(stored):
    """One with no unit, one whose kernel moves a thread that traps, and one that reads the word otherwise."""
    host = selection.resolve(None)
    for name, value, expected in (
        ("moves_on_trap", 1, WITH_UNIT - {1}),
        ("flipped_bits", 1 << 12, set()),
        ("unit_cpus", 0, set()),
    ):
        board("unit_cpus").value &= ~0b10
        board(name).value = value
        matrix_unit._passes.cache_clear()
        assert matrix_unit.confirmed(host).matrix_unit.cpus == expected, name
        board(name).value = 0
    check_fallback(stored)


def on_a_board():
    assert brgemm.host().name == NAME
    board("unit_cpus").value = sum(1 << cpu for cpu in WITH_UNIT)
    assert matrix_unit.confirmed(selection.resolve(None)).matrix_unit.cpus == WITH_UNIT
    cases = check_layers()
    if WITH_UNIT != ALL_CPUS:
        check_affinities(cases)
        check_threads_and_forks(cases)
    stored = pickle.dumps(inner_product(3, 83, 37))
    with mock.patch.dict(os.environ, BRGEMM_MATRIX_UNIT="0"):
        check_fallback(stored)
    check_other_boards(stored)


def elsewhere():
    def out_of_reach(target):
        unit = replace(target.matrix_unit, cpus=frozenset([1023]), threads=len(WITH_UNIT))
        return replace(target, matrix_unit=unit) if matrix_unit.switched_on() else target

    with mock.patch.object(matrix_unit, "confirmed", out_of_reach):
        check_layers()
        stored = pickle.dumps(inner_product(3, 83, 37))
    check_fallback(stored)


if __name__ == "__main__":
    (on_a_board if ON_BOARD else elsewhere)()
    print(f"{NAME}: passed on {platform.machine()}", file=sys.stderr)
