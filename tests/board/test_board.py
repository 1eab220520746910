"""Kernels in this very process: on a board, inside riscv64 Python, and on any host that has them."""

import ctypes
import faulthandler
import mmap
import os
import platform
import signal
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import (
    ACTIVATIONS,
    IMPLS,
    assert_accurate,
    assert_exact,
    assert_same_bits,
    assert_within,
    floats,
    ints,
    misaligned,
    needs_kernels,
    operands,
    product,
    wide,
)

import brgemm
from brgemm import InnerProduct, inner_product
from brgemm.jit import cache
from brgemm.kernels.micro.dot import Dot
from brgemm.runtime.native import Native, libc, native

pytestmark = [pytest.mark.board, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]
HOST, RISCV = brgemm.host(), platform.machine() == "riscv64"
SHAPE = 7, 67, 35  # compiling under emulation is slow, so most tests share these kernels
PATIENCE = 120  # seconds for a forked child


@pytest.fixture
def jit():
    if HOST.name == "numpy":
        pytest.skip(HOST.note)


@pytest.mark.skipif(not RISCV, reason="not riscv64")
def test_detection_agrees_with_the_kernel():
    has_v = bool(libc("getauxval", 16) & 1 << 21)
    assert ("v" in HOST.extensions) == has_v or "0.7.1" in HOST.note
    assert HOST.vlen in ((128, 256, 512, 1024) if "v" in HOST.extensions else (0,))
    for other in ("avx2", "rvv128" if HOST.vlen != 128 else "rvv256"):
        with pytest.raises(brgemm.UnsupportedError, match="cannot run"):  # a board never emulates
            inner_product(*operands(*SHAPE), target=other)


@pytest.mark.skipif(HOST.name != "numpy", reason="this CPU has kernels")
def test_without_a_vector_unit_numpy_answers_and_says_why():
    src, wei, bias = operands(*SHAPE)
    layer = InnerProduct(wei, bias)
    for plan in (brgemm.explain(src, wei, bias), layer.explain(src)):
        assert (plan.impl, set(plan.declined.values())) == ("numpy", {HOST.note})
    assert HOST.note
    assert_exact([inner_product(src, wei, bias), layer(src)], [product(src, wei, bias)] * 2)
    with pytest.raises(brgemm.UnsupportedError) as caught:
        inner_product(src, wei, impl="jit")
    assert HOST.note in str(caught.value)


@needs_kernels
def test_it_compiles_here_and_code_is_never_writable(tmp_path, monkeypatch):
    monkeypatch.setenv("BRGEMM_CACHE_DIR", str(tmp_path))
    address = native().load(cache.blob(Dot(1, 1, 1), HOST.isa))
    assert len(list((tmp_path / "kernels").iterdir())) == 1
    regions = [line.replace("-", " ", 1).split() for line in Path("/proc/self/maps").read_text().splitlines()]
    assert [mode for low, high, mode, *_ in regions if int(low, 16) <= address < int(high, 16)] == ["r-xp"]


def guarded(array, at_end):
    """A copy that touches a protected page with its last byte, or with its first."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        assert libc("mprotect", memory.ctypes.data + offset, page, 0) == 0
    offset = page + at_end * (size - array.nbytes)
    copy = np.ndarray(
        array.shape, array.dtype, memory, offset, order="C" if array.flags.c_contiguous else "F"
    )
    copy[...] = array
    return copy


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("dtype", ["float32"] if RISCV else ["float32", "float16", "int8"])
def test_nothing_outside_an_operand_is_touched(dtype, impl, jit):
    shapes = [SHAPE, (1, 1, 1)] if RISCV else [SHAPE, (1, 1, 1), (13, 64, 32), (2, 16, 131), (40, 1027, 9)]
    for (mb, ic, oc), at_end in ((shape, at_end) for shape in shapes for at_end in (True, False)):
        src, wei, mul = ints(mb, ic, dtype=dtype), ints(oc, ic, dtype=dtype), ints(mb, oc)
        bias, scale = (ints(oc, dtype=np.int32), 1) if dtype == "int8" else (ints(oc), None)
        expected = product(src, wei, bias).astype(np.float32) * mul
        options = {"impl": impl, "scale": scale, "out_dtype": "float32"}
        for weights in (wei, np.asfortranarray(wei)):
            x, w, b, m, out = (guarded(x, at_end) for x in (src, weights, bias, mul, mul))
            assert_exact(inner_product(x, w, b, mul=m, out=out, **options), expected)
            assert_exact(InnerProduct(w, b, **options)(x, out, mul=m), expected)
            if dtype == "float32":
                assert_exact(inner_product(x, w, b, out=out, impl=impl), product(src, wei, bias))


@pytest.mark.parametrize("at_end", [True, False])
def test_a_public_kernel_stays_inside_its_operands(at_end):
    a, b, c = (guarded(x, at_end) for x in (ints(3, 2, 5), ints(3, 5, 35), ints(2, 35)))
    expected = (wide(a) @ wide(b)).sum(axis=0) + c
    assert_exact(brgemm.kernel(brgemm.Descriptor(2, 35, 5, beta=1))(a, b, c), expected)


def test_no_kernel_sees_a_misaligned_pointer(jit, monkeypatch):
    """QEMU and x86 would let one pass, so this watches what goes to the driver."""
    passed, mapped = [], Native.mapped
    monkeypatch.setattr(Native, "mapped", lambda self, arrays: passed.extend(arrays) or mapped(self, arrays))
    plain = [*operands(*SHAPE), ints(SHAPE[0], SHAPE[2])]
    for which in range(4):
        arrays = [misaligned(x) if i == which else x for i, x in enumerate(plain)]
        for src, wei, bias, out in (plain, arrays):  # the first call leaves a shortcut for the second
            passed.clear()
            assert_exact(inner_product(src, wei, bias, out=out), product(*plain[:3]))
        assert passed, "the shortcut took a misaligned operand"
        assert all(x.flags.aligned for x in passed if x is not None)


def test_out_may_be_src():
    src, wei = ints(7, 35), np.eye(35, dtype=np.float32)[::-1]
    layer, expected = InnerProduct(wei), src[:, ::-1].copy()
    assert_exact(layer(src, np.empty_like(src)), expected)
    assert_exact(layer(src, src), expected)


def test_a_fused_activation():
    src, wei, bias = operands(*SHAPE)
    expected = ACTIVATIONS["gelu"](product(src / 16, wei, bias))
    y = InnerProduct(wei, bias, activation="gelu")(src / 16)
    assert_within(y, expected, 2e-6 * np.maximum(1, abs(expected)))


def test_float16_and_quantised_weights(tmp_path):
    src, wei, bias = operands(1, *SHAPE[1:])
    wei[:, ::32] = -8
    for layer in (InnerProduct(wei.astype(np.float16), bias), InnerProduct(wei, bias, quantize="int4")):
        layer.save(tmp_path / "layer")
        assert_exact(InnerProduct.load(tmp_path / "layer")(src), product(src, wei, bias))


@pytest.mark.parametrize("target", [None, "numpy"])
def test_requantising_ignores_the_callers_rounding_mode(target):
    libm, zeros, sums = ctypes.CDLL("libm.so.6"), np.zeros((5, 1), np.int8), np.int32([1, 3, 5, -3, 100000])
    layer = InnerProduct(zeros, sums, scale=0.5, out_dtype="int8", target=target)
    for mode in (0, 1, 2, 3) if RISCV else (0, 0x400, 0x800, 0xC00):
        assert libm.fesetround(mode) == 0
        try:
            y = layer(zeros[0])
        finally:
            kept = libm.fegetround()
            libm.fesetround(0)
        assert kept == mode
        assert_exact(y, [0, 2, 2, -2, 127])


def work_for_three_threads(make):
    for ic in (128 << doublings for doublings in range(8)):
        src, wei, bias = operands(48, ic, 96, make)
        if InnerProduct(wei, bias, threads=3).explain(src).threads == 3:
            return src, wei, bias
    return pytest.fail("no shape got three threads")


@pytest.fixture
def threaded(jit):
    """A layer that runs on three threads, with a src and the result."""
    src, wei, bias = work_for_three_threads(ints)
    return InnerProduct(wei, bias, threads=3), src, product(src, wei, bias)


def pool_seconds():
    """The CPU time of each worker."""
    seconds = []
    for thread in native()._threads:
        clock = ctypes.c_int()
        assert libc("pthread_getcpuclockid", thread.value, ctypes.addressof(clock)) == 0
        seconds.append(time.clock_gettime(clock.value))
    return seconds


def test_threads_do_not_change_the_bits(jit):
    src, wei, bias = work_for_three_threads(floats)
    alone = InnerProduct(wei, bias, threads=1)(src)
    assert_accurate(alone, src, wei, bias)
    assert_same_bits(InnerProduct(wei, bias, threads=3)(src), alone)


def test_an_idle_pool_uses_no_cpu_and_wakes_again(threaded):
    layer, src, expected = threaded
    layer(src)
    assert len(pool_seconds()) >= 2
    deadline, asleep = time.monotonic() + 30, None
    while asleep != (asleep := pool_seconds()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    while pool_seconds() == asleep:
        assert time.monotonic() < deadline
        assert_exact(layer(src), expected)


def test_concurrent_callers_each_get_their_own(threaded):
    layer, src, _ = threaded
    unit, zero = layer(np.ones_like(src)), layer(0 * src)

    def work(t):
        for _ in range(2 if RISCV else 50):
            assert_exact(layer(np.full_like(src, t)), t * (unit - zero) + zero)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(12)))


def childs_failure(layer, src, expected):
    """What a forked child raised, or where it hung or crashed. Empty if it computed the result."""
    with tempfile.TemporaryFile("w+") as log:
        if not (pid := os.fork()):
            try:
                faulthandler.enable(log)
                faulthandler.register(signal.SIGTERM, log, chain=True)
                assert_exact(layer(src), expected)
                assert len(native()._threads) == 2
                os._exit(0)
            except BaseException:
                traceback.print_exc(file=log)
                log.flush()
            finally:
                os._exit(1)
        start, late = time.monotonic(), False
        while not (ended := os.wait4(pid, os.WNOHANG))[0]:
            if time.monotonic() - start > PATIENCE:
                os.kill(pid, signal.SIGKILL if late else signal.SIGTERM)
                late = True
                time.sleep(2)  # for its traceback
            time.sleep(0.01)
        _, status, usage = ended
        log.seek(0)
        cpu = usage.ru_utime + usage.ru_stime  # next to none if it hung, and much if it was only slow
        how = f"was stopped after {PATIENCE} s" if late else f"ended with {os.waitstatus_to_exitcode(status)}"
        return f"the child {how}, having used {cpu:.1f} s of CPU:\n{log.read()}" if status else ""


@pytest.mark.parametrize(
    ("fault", "said"),
    [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: time.sleep(99), "stopped after 1 s")],
    ids=["raises", "hangs"],
)
@pytest.mark.skipif(RISCV, reason="this tests the tests, and once is enough")
def test_a_failed_child_says_why_and_where(fault, said, monkeypatch):
    monkeypatch.setitem(globals(), "PATIENCE", 1)
    failure = childs_failure(fault, None, None)
    assert said in failure
    assert "<lambda>" in failure


def test_fork_after_a_threaded_call(threaded):
    layer, src, expected = threaded
    layer(src)
    failure = childs_failure(*threaded)
    assert not failure, failure
    assert_exact(layer(src), expected)


def test_fork_during_a_threaded_call(threaded):
    (layer, src, expected), going, stop = threaded, threading.Event(), threading.Event()

    def work():
        while not stop.is_set():
            going.set()
            assert_exact(layer(src), expected)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(work)
        try:
            going.wait()
            for _ in range(2 if RISCV else 10):
                failure = childs_failure(*threaded)
                assert not failure, failure
        finally:
            stop.set()
        busy.result()
