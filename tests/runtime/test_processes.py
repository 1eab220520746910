"""Ctrl-C, interpreter exit, a cold start under many threads, and the QEMU worker's life."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import BOTH, HOSTS, assert_exact, finish, needs_avx2, operands, product, run_python, start_python

import brgemm
from brgemm.files import system_text
from brgemm.isa.targets import TARGETS
from brgemm.primitives.gemm import search
from brgemm.runtime import selection


@pytest.mark.parametrize("target", BOTH)
def test_twelve_threads_share_a_layer_from_a_cold_cache(target, tmp_path):
    code = f"""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        layer, gate = brgemm.InnerProduct(ones(100, 200), target={target!r}, threads=2), threading.Barrier(12)
        def work(t):
            gate.wait()
            return all((layer(t * ones(48 + t % 2, 200)) == 200 * t).all() for _ in range(3))
        print(sum(ThreadPoolExecutor(12).map(work, range(12))))
    """
    assert run_python(code, BRGEMM_CACHE_DIR=tmp_path) == "12"


@pytest.mark.parametrize("target", BOTH)
def test_ctrl_c_ends_a_long_call(target):
    # Uninterrupted, either call would take minutes. Stride 0 keeps the operands small.
    mb, ic, oc = (2048, 2**23, 1024) if target in HOSTS else (512, 2**17, 512)
    process = start_python(f"""
        import signal
        from brgemm.runtime import job
        signal.signal(signal.SIGINT, signal.default_int_handler)
        options, row = {{"target": {target!r}, "threads": 2}}, ones({ic})
        src, wei = np.broadcast_to(row, ({mb}, {ic})), np.broadcast_to(row, ({oc}, {ic}))
        out, remaining = ones({mb}, {oc}), job._later_slices
        job._later_slices = lambda *given: print(flush=True) or remaining(*given)  # it is under way
        try:
            brgemm.inner_product(src, wei, out=out, **options)
        except KeyboardInterrupt:
            job._later_slices = remaining
            out[...] = -1
            print(time.monotonic())
            time.sleep(0.2)
            assert (out == -1).all(), "a write came late"
            assert (brgemm.inner_product(ones(96, 200), ones(100, 200), **options) == 200).all()
    """)
    process.stdout.readline()
    time.sleep(0.2)
    sent = time.monotonic()
    process.send_signal(signal.SIGINT)
    assert float(finish(process)[0]) - sent < 10


@pytest.mark.parametrize("target", BOTH)
def test_exit_while_daemon_threads_compute(target):
    code = f"""
        import threading
        layer, going = brgemm.InnerProduct(ones(200, 200), target={target!r}, threads=3), threading.Event()
        def work():
            while True:
                layer(ones(96, 200))
                going.set()
        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        going.wait()
    """
    assert finish(start_python(code)) == ("", "")


@needs_avx2
def test_a_limit_reaches_a_layer_that_has_already_run():
    code = """
        import threadpoolctl
        def threads(): return len(os.listdir("/proc/self/task"))
        layer, src, before = brgemm.InnerProduct(ones(512, 512)), ones(256, 512), threads()
        with threadpoolctl.threadpool_limits(1):
            assert (layer(src) == 512).all() and (layer(src) == 512).all()
            print(threads() - before)
        assert (layer(src) == 512).all()
        print(threads() - before)
    """
    assert run_python(code, BRGEMM_NUM_THREADS=4).split() == ["0", "3"]


def check_call(**options):
    src, wei, bias = operands(48, 200, 100)
    assert_exact(brgemm.inner_product(src, wei, bias, target="rvv256", **options), product(src, wei, bias))


def test_qemu_runs_on_a_python_that_was_built_without_memfd():
    code = "print(brgemm.inner_product(ones(1, 8), ones(8, 8), target='rvv256').min())"
    assert run_python(code, before="import os; vars(os).pop('memfd_create', None)") == "8.0"


def test_a_killed_worker_is_an_error_and_the_next_call_works():
    check_call(threads=2)
    process = selection.machine(TARGETS["rvv256"])._worker.process
    process.kill()
    process.wait()
    with pytest.raises(brgemm.ExecutionError, match="QEMU"):
        check_call(threads=2)
    check_call(threads=2)


def test_a_crash_inside_a_call_leaves_no_core_file(tmp_path, monkeypatch):
    machine = selection.machine(TARGETS["rvv256"])
    monkeypatch.chdir(tmp_path)
    for _ in range(2):  # the second worker starts in this folder
        with pytest.raises(brgemm.ExecutionError, match="status"), machine.mapped([np.zeros(1)]):
            machine.call(0)
    assert list(tmp_path.iterdir()) == []
    monkeypatch.undo()
    check_call()


def test_callers_take_turns_on_one_worker():
    layer = brgemm.InnerProduct(np.ones((40, 70), np.float32), target="rvv256")
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda t: layer(np.full((7, 70), t, np.float32)), range(60)))
    assert_exact(results, np.arange(60)[:, None, None] * np.full((7, 40), 70))


def test_a_forked_child_gets_its_own_worker_and_none_outlives_its_owner():
    printed = run_python("""
        from brgemm.runtime import selection
        layer = brgemm.InnerProduct(ones(40, 70), target="rvv256")
        def work(t):
            assert all((layer(t * ones(7, 70)) == 70 * t).all() for _ in range(20))
            os.write(1, b"%d " % selection.machine(selection.resolve("rvv256"))._worker.process.pid)
        work(1)
        child = os.fork()
        work(2 if child else 3)
        if child:
            assert os.waitpid(child, 0)[1] == 0
            work(4)
    """)
    workers = set(printed.split())
    assert len(workers) == 2
    # A worker ends when it finds its socket closed. Once it has, it has no command line.
    deadline = time.monotonic() + 20
    while any(system_text(f"/proc/{pid}/cmdline") for pid in workers):
        assert time.monotonic() < deadline
        time.sleep(0.05)


HOST_STATES = {
    "socket timeout": "import socket; socket.setdefaulttimeout(30)",
    "no time at all": "import socket; socket.setdefaulttimeout(0)",
    "QEMU's own settings": "os.environ |= {'QEMU_VERSION': '1', 'QEMU_RESERVED_VA': '1M'}",
    "closed standard files": "os.closerange(0, 3)",
    "signals": "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); "
    "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
}


@pytest.mark.parametrize("state", HOST_STATES)
def test_the_hosts_state_does_not_reach_the_emulator(state):
    code = f"""
        report = os.dup(1)
        {HOST_STATES[state]}
        y = brgemm.inner_product(ones(48, 200), ones(100, 200), target="rvv256", threads=2)
        os.write(report, b"%d" % (y == 200).all())
    """
    assert run_python(code) == "1"


@pytest.mark.parametrize("target", BOTH)
def test_a_signal_handler_that_calls_in_spoils_neither_call(target):
    code = f"""
        import signal
        from brgemm.runtime import job, native, emulator
        twos = brgemm.InnerProduct(2 * ones(8, 64), target={target!r}, threads=1)
        def handler(*_):
            try:
                outcomes.add(float(twos(ones(1 + len(outcomes), 64)).max()))
            except brgemm.ExecutionError as error:
                outcomes.add(str(error).rpartition(": ")[2])
        def signalling(function):
            def wrapper(*arguments):
                if not inside:
                    inside.append(True)
                    signal.raise_signal(signal.SIGUSR1)
                    inside.pop()
                return function(*arguments)
            return wrapper
        outcomes, inside = set(), []
        signal.signal(signal.SIGUSR1, handler)
        for machine in native.Native, emulator.Emulator:
            machine.load, machine.call = signalling(machine.load), signalling(machine.call)
        layer = brgemm.InnerProduct(4 * ones(40, 64), target={target!r}, threads=1)
        assert (layer(3 * ones(5, 64)) == 768).all() and (twos(ones(1, 64)) == 128).all()
        print(*outcomes, sep="\\n")
    """
    outcomes = set(run_python(code).splitlines())
    assert outcomes
    assert outcomes <= {"128.0", "move it out of the signal handler"}


@pytest.mark.parametrize("target", BOTH)
def test_first_and_later_calls_fit_a_small_stack(target, tmp_path):
    code = f"""
        import threading
        def work():
            layer = brgemm.InnerProduct(ones(200, 256), activation="gelu", target={target!r}, threads=2)
            results = [layer(ones(96, 256)) for _ in range(3)]
            results.append(brgemm.inner_product(ones(2, 256), ones(9, 256), target={target!r}))
            assert "ret" in brgemm.kernel(brgemm.Descriptor(2, 3, 4), {target!r}).asm
            print(all((y == 256).all() for y in results), threading.stack_size())
        threading.stack_size(32 << 10)
        threading.Thread(target=work).start()
    """
    assert run_python(code, BRGEMM_CACHE_DIR=tmp_path) == f"True {32 << 10}"


def test_missing_qemu_is_named(variant, monkeypatch, tmp_path):
    monkeypatch.setenv("BRGEMM_QEMU", str(tmp_path / "absent"))
    src, wei, _ = operands(2, 3, 40)
    for call in (lambda **x: brgemm.inner_product(src, wei, **x), lambda **x: brgemm.InnerProduct(wei, **x)):
        with pytest.raises(brgemm.UnsupportedError, match="BRGEMM_QEMU"):
            call(target=variant("rvv256"))
    assert_exact(brgemm.inner_product(src, wei), product(src, wei))


def test_a_qemu_that_will_not_start_is_quoted(variant, monkeypatch, tmp_path):
    (qemu := tmp_path / "qemu").write_text("#!/bin/sh\necho unknown CPU\nexit 1\n")
    qemu.chmod(0o755)
    monkeypatch.setenv("BRGEMM_QEMU", str(qemu))
    with pytest.raises(brgemm.ExecutionError, match="unknown CPU"):
        brgemm.inner_product(*operands(2, 3, 4), target=variant("rvv256"))


@pytest.mark.parametrize("target", BOTH)
def test_pieces_are_taken_and_resumed_across_slices(target, short_slices, monkeypatch):
    monkeypatch.setattr(search, "NEARLY_FREE", 1.4)
    monkeypatch.setattr(search, "LEAST_PIECE", 1)
    rng = np.random.default_rng(0)
    src, wei = (rng.integers(-4, 5, (rows, 701)).astype(np.float32) for rows in (101, 403))
    layer = brgemm.InnerProduct(wei, target=target, threads=3, impl="jit")
    schedule = layer.explain(src).job_plan
    assert len(schedule.pieces) > len(schedule.shares) > 1
    assert np.array_equal(layer(src), src.astype(float) @ wei.T)
