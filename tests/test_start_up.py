"""`import brgemm` is short, since each operation loads when it is first used."""

import ast
import inspect

from support import run_python

import brgemm

LOADED = "print(*(name for name in sys.modules if name.startswith('brgemm')))"


def test_importing_loads_no_operation():
    loaded = run_python(LOADED).split()
    assert len(loaded) < 10
    assert not [name for name in loaded if "primitives" in name or "kernels" in name]


def test_a_layer_loads_no_other_operation():
    loaded = run_python(f"brgemm.InnerProduct(ones(4, 4), target='numpy')(ones(2, 4)); {LOADED}")
    assert "gemm.layer" in loaded
    assert not [word for word in ("convolution", "attention", "images", "frontends") if word in loaded]


def test_every_name_is_listed_and_imported_by_a_star():
    code = "names = {*dir(brgemm)}\nfrom brgemm import *\nprint({*brgemm.__all__} - (names & {*globals()}))"
    assert run_python(code) == "set()"


def test_type_checkers_see_each_name_where_it_is():
    imports = [x for x in ast.walk(ast.parse(inspect.getsource(brgemm))) if isinstance(x, ast.ImportFrom)]
    seen = {alias.asname: line.module for line in imports for alias in line.names}
    assert {name: f"brgemm.{home}" for name, home in brgemm._HOMES.items()}.items() <= seen.items()


def test_a_limit_on_threads_holds_for_what_loads_later():
    code = """
        import threadpoolctl
        with threadpoolctl.threadpool_limits(1):
            print(brgemm.explain(ones(512, 512), ones(512, 512)).threads)
    """
    assert run_python(code, BRGEMM_NUM_THREADS=4) == "1"


def test_first_uses_may_meet_each_other_and_forks():
    code = """
        import signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
        sys.unraisablehook = lambda problem: print(problem.exc_value)
        threads = [threading.Thread(target=getattr, args=(brgemm, name)) for name in brgemm.__all__]
        for index, thread in enumerate(threads):
            thread.start()
            if index in (8, 16) and not os.fork():
                signal.alarm(100)
                os._exit(int(brgemm.matmul(ones(2, 3), ones(3, 2), target="numpy")[0, 0]))
        for thread in threads:
            thread.join()
        statuses = [os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)]
        print(statuses, {*brgemm.__all__} - {*vars(brgemm)})
    """
    assert run_python(code) == "[3, 3] set()"
