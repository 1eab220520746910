"""Finds the CPUs on which a target's matrix unit may be used. A wrong guess means SIGILL, or wrong sums."""

import functools
import mmap
import os
from dataclasses import replace

import numpy as np

from brgemm.errors import UnsupportedError, choice
from brgemm.isa import detect
from brgemm.isa.backend import Isa
from brgemm.isa.matrix_unit import MOST_CPUS, SIGNS, MatrixUnit
from brgemm.isa.targets import Target
from brgemm.runtime import selection
from brgemm.runtime.machine import Machine
from brgemm.runtime.pinning import ProbeArguments, ProbeUnit, mask_of
from brgemm.runtime.probe import emulated

SETTING = "BRGEMM_MATRIX_UNIT"


def switched_on() -> bool:
    return choice(SETTING, os.environ.get(SETTING, "").strip() or "1", ("0", "1")) == "1"


def confirmed(target: Target) -> Target:
    """`target`, with the CPUs whose identity promises its unit, and which then give a known answer."""
    unit = target.matrix_unit
    if not unit or not switched_on():
        return target
    allowed = os.sched_getaffinity(0)
    probe = selection.probed()
    candidates = sorted(cpu for cpu in allowed.union(probe.cpus or ()) if cpu < MOST_CPUS)
    if selection.in_process(target):
        candidates = detect.matrix_cpus(probe, candidates, unit.side, emulated=emulated())
    try:
        machine = selection.machine(target)
        cpus = frozenset(cpu for cpu in candidates if _passes(machine, target.isa, unit, cpu))
    except UnsupportedError:  # there is no QEMU, or no code for the probe
        return target
    machine.matrix_cpus = cpus
    threads = unit.cpu_limit if allowed <= cpus else min(unit.cpu_limit, len(allowed & cpus))
    return replace(target, matrix_unit=replace(unit, cpus=cpus, threads=threads))


def state(target: Target) -> str:
    """In words, for a target that may have the unit."""
    if unit := confirmed(target).confirmed_unit:
        return f"the matrix unit is in use on CPUs {', '.join(map(str, sorted(unit.cpus)))}"
    if not switched_on():
        return f"{SETTING}=0 has turned the matrix unit off"
    return "no CPU that this process may use has a matrix unit that gives the known answer"


@functools.cache
def _passes(machine: Machine, isa: Isa, unit: MatrixUnit, cpu: int) -> bool:
    """No two bytes of a factor are alike, so another shape, order or signedness gives other sums."""
    factors = (np.arange(2 * unit.side * unit.depth) * 101 + 7).astype(np.uint8).reshape(2, unit.side, -1)
    start = np.arange(len(SIGNS) * unit.side**2)
    products = [factors[0].view(a).astype(int) @ factors[1].view(b).astype(int).T for a, b in SIGNS]
    expected = np.append(start + np.ravel(products), 1)
    shared = np.frombuffer(mmap.mmap(-1, expected.size * 4), np.int32)
    shared[:-1] = start
    mask = np.frombuffer(mask_of([cpu]), np.uint8)
    address = machine.address(ProbeUnit(unit.depth), isa)
    with machine.mapped([shared, factors, mask]) as (sums, factors_at, mask_at):
        arguments = ProbeArguments.ordered(
            control=machine.pool_address,
            cpu=mask_at,
            factors=factors_at,
            sums=sums,
            stayed=sums + shared[:-1].nbytes,
        )
        machine.call(address, *arguments)
    return np.array_equal(shared, expected)
