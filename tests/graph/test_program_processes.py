"""A program among threads, forks and signals."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import BOTH, HOSTS, assert_exact, finish, ints, needs_kernels, product, run_python, start_python

from brgemm import InnerProduct, program


@pytest.mark.parametrize("target", BOTH)
def test_threads_share_a_program_from_its_first_call(target):
    first, second = ints(40, 24), ints(24, 40)
    up, down = (InnerProduct(wei, target=target, threads=2) for wei in (first, second))
    run = program(lambda x: x + down(up(x)))
    inputs = [ints(1 + number % 3, 24) for number in range(48)]
    with ThreadPoolExecutor(6) as pool:
        for x, result in zip(inputs, pool.map(run, inputs), strict=True):
            assert_exact(result, x + product(product(x, first), second))


@needs_kernels
def test_a_trace_records_only_its_own_thread():
    wei, other = ints(8, 8), ints(3, 8)
    layer = InnerProduct(wei)
    seen = []

    @program
    def run(x):
        with ThreadPoolExecutor(1) as pool:
            seen.extend(pool.map(layer, [other] * 3))
        return layer(x)

    x = ints(3, 8)
    assert_exact(run(x), product(x, wei))
    assert_exact(np.stack(seen), np.stack([product(other, wei)] * 3))


@pytest.mark.parametrize("target", BOTH)
def test_a_child_runs_a_program_that_was_busy_at_the_fork(target):
    code = f"""
        import signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        layer = brgemm.InnerProduct(ones(256, 256) / 256, target={target!r}, threads=2)
        run, x = brgemm.program(lambda x: x + layer(layer(x))), ones(96 if {target in HOSTS} else 8, 256)
        assert run.explain(x).steps[0].threads == 2
        def right(): return (run(x) == 2).all()
        def work():
            while not done:
                assert right()
        done, busy = not right(), threading.Thread(target=work)
        busy.start()
        for _ in range(3):
            if not (pid := os.fork()):
                signal.alarm(60)
                os._exit(0 if right() and right() else 1)
            print(os.waitpid(pid, 0)[1])
        done = True
    """
    assert finish(start_python(code)) == ("0\n0\n0", "")


@needs_kernels
def test_a_program_follows_the_number_of_threads():
    code = """
        layer, x = brgemm.InnerProduct(ones(512, 512)), ones(256, 512)
        run, before = brgemm.program(layer), len(os.listdir("/proc/self/task"))
        for threads in "1", "3":
            os.environ["BRGEMM_NUM_THREADS"] = threads
            assert (run(x) == 512).all()
            print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_python(code).split() == ["0", "2"]


@pytest.mark.parametrize("target", BOTH)
def test_ctrl_c_ends_a_program_of_many_short_steps(target):
    # No step is long enough to return to Python by itself.
    rows, width = (512, 512) if target in HOSTS else (16, 256)
    process = start_python(f"""
        import functools, signal
        from brgemm.runtime import job
        signal.signal(signal.SIGINT, signal.default_int_handler)
        layer = brgemm.InnerProduct(np.eye({width}, dtype="f"), target={target!r}, threads=2)
        run = brgemm.program(lambda x, steps: functools.reduce(lambda x, _: layer(x), range(steps), x))
        x, remaining = ones({rows}, {width}), job._later_slices
        job._later_slices = lambda *given: print(flush=True) or remaining(*given)  # it is under way
        try:
            run(x, 10_000)
        except KeyboardInterrupt:
            job._later_slices = remaining
            print(time.monotonic())
            assert (run(x, 2) == 1).all()
    """)
    process.stdout.readline()
    time.sleep(0.2)
    sent = time.monotonic()
    process.send_signal(signal.SIGINT)
    assert float(finish(process)[0]) - sent < 5
