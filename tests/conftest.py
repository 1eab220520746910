"""Settings and fixtures for every test. This file also loads inside riscv64 Python."""

import os
import shutil
import tempfile
from dataclasses import replace

import pytest

pytest.register_assert_rewrite("support")


def pytest_configure(config):
    for name in ("TARGET", "NUM_THREADS", "BUNDLE", "VERBOSE"):
        os.environ.pop(f"BRGEMM_{name}", None)
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the folder, and share their kernels
        folder = os.environ["BRGEMM_CACHE_DIR"] = tempfile.mkdtemp(prefix="brgemm-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True)
def _same_data_in_any_order():
    import support

    support.reseed()


@pytest.fixture
def kernels_only(monkeypatch):
    """Fails the test if NumPy does the arithmetic."""

    def refuse(call):
        pytest.fail(f"NumPy computed {call.problem}")

    monkeypatch.setattr("brgemm.primitives.gemm.fallback.compute", refuse)


@pytest.fixture
def variant(monkeypatch):
    """Registers a changed copy of a target for this test, and gives its name.

    `tiny` shrinks the caches and blocks and makes threads free, so that small shapes reach every loop.
    """
    import support

    from brgemm.isa.targets import KIB, TARGETS

    def register(base, *, tiny=False, extensions=None):
        target = TARGETS[base]
        if tiny:
            target = replace(
                target,
                tuning=replace(target.tuning, inner_bytes=2 * KIB, outer_bytes=8 * KIB),
                caches=replace(target.caches, l1=4 * KIB, l2=16 * KIB),
                costs=replace(target.costs, thread=1),
            )
        if extensions is not None:
            target = replace(target, isa=replace(target.isa, extensions=frozenset(extensions)))
        name = f"{base}-{next(support.SERIAL)}"  # plans are remembered by the target's name
        monkeypatch.setitem(TARGETS, name, replace(target, name=name))
        return name

    return register
