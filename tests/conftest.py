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


@pytest.fixture(autouse=True)
def _kernels_only(request, monkeypatch):
    """Fails the test if NumPy does arithmetic unasked, unless the test is marked `fallback`."""
    from brgemm.runtime import fallbacks, selection

    def refuse(fallback, multiply_adds):
        has_kernels = selection.host().name != "numpy"
        if multiply_adds and has_kernels and not fallback.requested:
            pytest.fail(f"NumPy did the work: {fallback.reason}")
        note(fallback, multiply_adds)

    note = fallbacks.note
    if not request.node.get_closest_marker("fallback"):
        monkeypatch.setattr(fallbacks, "note", refuse)


@pytest.fixture
def short_slices(monkeypatch):
    """Makes new jobs return to Python at every second checkpoint."""
    from brgemm.isa.targets import TARGETS
    from brgemm.runtime import job

    for target in TARGETS.values():
        monkeypatch.setattr(type(target.isa.backend), "first_slice", 1)
    monkeypatch.setattr(job, "SLICE_SECONDS", 0)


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
