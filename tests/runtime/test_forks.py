"""A fork is safe at any moment of another thread's call, the first included."""

import re

import pytest
from support import BOTH, needs_kernels, run_python

from brgemm.isa.targets import TARGETS
from brgemm.jit import compiler
from brgemm.runtime import pool

# Another thread makes the first call, and pauses wherever it imports, opens a file or starts a process.
# There the main thread forks. Both processes must then compute.
FORK_AT_EVERY_PAUSE = """
    import faulthandler, queue, signal, threading, traceback, warnings
    warnings.simplefilter("ignore", DeprecationWarning)

    def compute():
        layer = brgemm.InnerProduct(ones(100, 200), target=TARGET, threads=2)
        return all((layer(ones(96, 200)) == 200).all() for _ in range(2))

    def pause(event, arguments):
        if threading.current_thread() is first and event in ("import", "open", "subprocess.Popen"):
            frame = sys._getframe(1)
            while frame and not frame.f_globals.get("__name__", "").startswith("brgemm"):
                frame = frame.f_back
            if frame and (place := (frame.f_code.co_name, event)) not in seen:
                seen.add(place)
                places.put(place)
                time.sleep(0.05)

    seen, places, results = set(), queue.SimpleQueue(), []
    first = threading.Thread(target=lambda: (results.append(compute()), places.put(None)))
    sys.addaudithook(pause)
    faulthandler.register(signal.SIGALRM, chain=True)  # so that a hang says where it is
    signal.alarm(100)
    first.start()
    children = {}
    while place := places.get():
        if not (pid := os.fork()):
            try:
                signal.alarm(60)
                os._exit(0 if compute() else 1)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(2)
        children[pid] = place
    statuses = {place: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid, place in children.items()}
    assert results == [True] and not any(statuses.values()), statuses
    print(len(children))
"""


@pytest.mark.parametrize("target", BOTH)
def test_fork_during_a_first_call_with_an_empty_cache(target, tmp_path):
    forks = run_python(FORK_AT_EVERY_PAUSE, before=f"TARGET = {target!r}", BRGEMM_CACHE_DIR=tmp_path)
    assert int(forks) >= 4


@needs_kernels
def test_a_call_imports_only_under_the_lock_that_a_fork_waits_for(tmp_path):
    code = """
        import warnings
        from brgemm import once
        from brgemm.cli import exercises
        np.random.default_rng(0), warnings.simplefilter("ignore")
        def watch(event, arguments):
            if event == "import" and not once.LOCK._is_owned():
                unlocked.append(arguments[0])
        unlocked = []
        sys.addaudithook(watch)
        for exercise in exercises.every():
            exercise.run({"target": "numpy", "threads": None, "impl": "numpy"})
        brgemm.inner_product(ones(3, 5), ones(4, 5), target="rvv256")
        brgemm.inner_product(ones(100, 100).astype(float), ones(100, 100))
        layer = brgemm.InnerProduct(ones(200, 200), quantize="int4", threads=2)
        layer.save(path := os.environ["BRGEMM_CACHE_DIR"] + "/layer")
        brgemm.InnerProduct.load(path)(ones(96, 200))
        print(*unlocked)
    """
    assert run_python(code, BRGEMM_CACHE_DIR=tmp_path) == ""


@needs_kernels
def test_a_child_can_use_the_spare_workspace_and_counts_its_own_cpus():
    code = """
        from brgemm.runtime.native import native
        layer, src = brgemm.InnerProduct(ones(256, 256)), ones(96, 256)
        layer(src), layer(src)
        words = native()._word("busy"), native()._word("spare_busy")
        for word in words:
            word.value = 1  # as if another thread were in a call
        if not os.fork():
            os.environ["BRGEMM_NUM_THREADS"] = "3"
            right = (layer(src) == 256).all()
            print(right, len(native()._threads), *(word.value for word in words))
        else:
            os.wait()
    """
    assert run_python(code, BRGEMM_NUM_THREADS=2) == "True 2 0 0"


def test_workers_are_told_to_quit_before_they_are_woken():
    """On RISC-V, two plain stores may be seen in either order. These two have acquire and release bits."""
    assembly = compiler.assembly(pool.Dismiss(), TARGETS["rvv256"].isa)
    assert re.findall(r"\bamo\S+", assembly) == ["amoswap.d.aqrl", "amoadd.d.aqrl"]
