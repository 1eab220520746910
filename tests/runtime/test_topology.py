"""Caches and clusters as sysfs describes them, and where the workers go."""

import os

import numpy as np
import pytest
from support import needs_kernels

import brgemm
from brgemm.runtime import native, topology
from brgemm.runtime.probe import ask_linux


@pytest.fixture
def chip(tmp_path, monkeypatch):
    """Makes up a sysfs from each CPU's L2 size, the CPUs that share that L2, and its SMT siblings."""

    def describe(cpus):
        for cpu, (size, sharing, siblings) in enumerate(cpus):
            caches = [
                (1, "Instruction", "16K", cpu),
                (1, "Data", "32K", siblings),
                (2, "Unified", size, sharing),
            ]
            texts = {"topology/thread_siblings_list": siblings}
            for index, values in enumerate(caches):
                names = (
                    f"cache/index{index}/{name}" for name in ("level", "type", "size", "shared_cpu_list")
                )
                texts |= zip(names, values, strict=True)
            for name, text in texts.items():
                (path := tmp_path / f"cpu{cpu}" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{text}\n")

    monkeypatch.setattr(topology, "SYSFS", tmp_path)
    topology.clusters.cache_clear()
    yield describe
    topology.clusters.cache_clear()


K1 = [("512K", "0-3" if cpu < 4 else "4-7", cpu) for cpu in range(8)]
SMT = [("1024K", f"{cpu % 4},{cpu % 4 + 4}", f"{cpu % 4},{cpu % 4 + 4}") for cpu in range(8)]
HYBRID = [*(("2048K", "0-1", "0-1") for _ in range(2)), *(("4096K", "2-5", cpu) for cpu in range(2, 6))]


@pytest.mark.parametrize(
    ("cpus", "allowed", "expected"),
    [
        (K1, {5}, ("32K", "512K", 4)),
        (SMT, {0, 4}, ("32K", "1024K", 1)),
        (HYBRID, {0, 1, 2}, ("32K", "2048K", 1)),
        (HYBRID, {3, 4}, ("32K", "4096K", 4)),
        ([], {0}, ("", "", 1)),
    ],
)
def test_the_caches_are_those_of_the_allowed_cpus(cpus, allowed, expected, chip, monkeypatch):
    chip(cpus)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed)
    found = ask_linux()
    assert (found.l1, found.l2, found.l2_cores) == expected


@pytest.mark.parametrize(
    ("cpus", "allowed", "caller", "expected"),
    [
        (K1, range(8), 1, "023 023 023 4567 4567 4567 4567"),
        (K1, range(8), 6, "457 457 457 0123 0123 0123 0123 0123457"),
        (K1, [2, 3, 4], 4, "23 23"),
        (K1, [3], 3, "3 3"),
        (SMT, range(8), 0, "1234567 1234567"),  # not beside the caller, on the same core
        (HYBRID, range(6), 2, "01345 01345"),
        ([], range(3), 1, "02 02"),
    ],
)
def test_seats(cpus, allowed, caller, expected, chip):
    chip(cpus)
    seats = topology.seats(topology.clusters(frozenset(allowed)), caller, len(expected.split()))
    assert ["".join(map(str, sorted(seat))) for seat in seats] == expected.split()


@needs_kernels
def test_only_the_workers_whose_seats_have_changed_are_moved(chip, monkeypatch):
    def moved_by_call_from(cpu):
        moved.clear()
        monkeypatch.setattr(machine, "_current_cpu", lambda: cpu)
        machine.start_threads(8, isa)
        return [index for index, thread in enumerate(machine._threads[:7], 1) if thread.value in moved]

    machine, isa, moved = native.native(), brgemm.host().isa, []
    machine.start_threads(8, isa)
    chip(K1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
        patch.setattr(machine, "_move", lambda thread, seat: not moved.append(thread))
        moved_by_call_from(0)
        assert moved_by_call_from(0) == []
        assert moved_by_call_from(1) == [1, 2, 3]
        assert moved_by_call_from(5) == [1, 2, 3, 4, 5, 6, 7]
    moved_by_call_from(min(os.sched_getaffinity(0)))
    assert (brgemm.InnerProduct(np.ones((512, 512), "f"))(np.ones((64, 512), "f")) == 512).all()
