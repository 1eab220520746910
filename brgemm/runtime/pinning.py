"""The generated code that keeps the matrix unit's instruction on the CPUs that have it."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Value
from brgemm.isa.matrix_unit import BLOCK, MOST_CPUS, SIGNS, Blocks, MatrixUnit
from brgemm.isa.records import WORD, Pointer, Signature, Struct, Word, Words
from brgemm.jit.routine import Routine
from brgemm.runtime.pool import Control, ShareArguments
from brgemm.runtime.shares import CallState, JobHeader

SET_AFFINITY, GET_AFFINITY = 122, 123  # Linux's numbers on riscv64
CLOSE, EXIT_GROUP, SIGPROCMASK, PRCTL, CLONE, WAIT4 = 57, 94, 135, 167, 220, 260
SIG_SETMASK, PR_SET_DUMPABLE, SIGCHLD, STDERR = 2, 4, 17, 2
MASK, MASK_BYTES = f"i{MOST_CPUS}", MOST_CPUS // 8  # a set of CPUs


def _mask_at(address: Value) -> Value:
    return address.f.emit(MASK, f"load {MASK}, {address}, align {WORD}")


class _Affinity:
    """The running thread's."""

    def __init__(self, control: Control) -> None:
        self.f = control.address.f
        self.control = control
        self.address = self.f.stack(MASK, WORD)

    def get(self) -> Value:
        """Empty if Linux would not say."""
        self.f.do(f"store {MASK} 0, {self.address}, align {WORD}")
        self.control.ask_linux(GET_AFFINITY, 0, MASK_BYTES, self.address)
        return _mask_at(self.address)

    def set(self, mask: Value) -> Value:
        """Whether that worked. If so, the thread is on one of those CPUs by now."""
        self.f.do(f"store {mask}, {self.address}, align {WORD}")
        return self.control.ask_linux(SET_AFFINITY, 0, MASK_BYTES, self.address).eq(0)


class Seating(Struct):
    """It follows a job's parameters, which are for RVV. A copy of them with the unit's kernels follows it."""

    driver: Word
    shares: Word  # the first so many may have the unit
    reserve: Word  # for a share that runs in RVV. See `ShareArguments`
    cpus: Annotated[Words, MASK_BYTES // WORD]  # that have passed the probe


def mask_of(cpus: Iterable[int]) -> bytes:
    return sum(1 << cpu for cpu in cpus).to_bytes(MASK_BYTES, "little")


def seating(unit: MatrixUnit, driver: int) -> bytes:
    cpus = struct.unpack(f"{MASK_BYTES // WORD}q", mask_of(unit.cpus))
    return Seating.pack(driver=driver, shares=unit.cpu_limit, reserve=unit.threads * unit.slowdown, cpus=cpus)


@dataclass(frozen=True)
class Pinned(Routine):
    """Takes a driver's place. A share gets the unit only while its thread is pinned to CPUs that have it.

    Linux is asked each time, so it does not matter which thread has taken the share, nor what has become of
    its affinity. One that may run elsewhere too, as the caller may, is pinned until the share returns.
    """

    def emit(self, isa: Isa) -> Function:
        given = ShareArguments()
        f = given.f
        job = JobHeader(CallState(given.space).job)
        seating = Seating(job.address + JobHeader.SIZE + job.seating)
        affinity = _Affinity(Control(job.pool))
        before = affinity.get()
        pinned = before & _mask_at(seating.cpus.address)
        has_unit = f.variable(pinned.ne(0) & (given.share < seating.shares))
        narrows = has_unit & pinned.ne(before)
        with f.when(narrows):
            has_unit.set(affinity.set(pinned))
        ShareArguments.call(
            seating.driver,
            space=given.space,
            share=given.share,
            skip=f.where(has_unit, job.seating + Seating.SIZE, 0),
            reserve=f.where(given.share < seating.shares, 0, seating.reserve),
        )
        with f.when(narrows), f.when(affinity.get().eq(pinned)):  # or else somebody has set another meanwhile
            affinity.set(before)
        return f


class ProbeArguments(Signature):
    control: Pointer
    cpu: Pointer  # to a mask of one
    factors: Pointer  # a register of a, and one of b
    sums: Pointer  # a block for each of SIGNS, in memory that a child process shares ...
    stayed: Pointer  # ... and an int32 there, which says whether the child was still pinned at the end


@dataclass(frozen=True)
class ProbeUnit(Routine):
    """Forks a child that pins itself to a CPU and multiplies, and waits for it.

    The child runs nothing else: no Python, no fork hook and no signal handler. It dies without a trace.
    """

    depth: int

    @property
    def on_matrix_unit(self) -> bool:
        return True

    def emit(self, isa: Isa) -> Function:
        given = ProbeArguments()
        f = given.f
        control = Control(given.control)
        signals = f.variable(-1)
        usual_signals = f.variable(0)
        control.ask_linux(SIGPROCMASK, SIG_SETMASK, signals.address, usual_signals.address, WORD)
        child = control.ask_linux(CLONE, SIGCHLD, 0, 0, 0, 0)
        with f.when(child.eq(0)):
            control.ask_linux(PRCTL, PR_SET_DUMPABLE, 0, 0, 0, 0)
            control.ask_linux(CLOSE, STDERR)
            self._multiply(given, Blocks(f, isa, self.depth), _Affinity(control))
            control.ask_linux(EXIT_GROUP, 0)
        with f.when(child > 0):
            control.ask_linux(WAIT4, child, 0, 0, 0)
        control.ask_linux(SIGPROCMASK, SIG_SETMASK, usual_signals.address, 0, WORD)
        return f

    def _multiply(self, given: ProbeArguments, blocks: Blocks, affinity: _Affinity) -> None:
        f = given.f
        cpu = _mask_at(given.cpu.get())
        with f.when(affinity.set(cpu)), f.when(blocks.isa.suits_core(f)):
            a, b = blocks.factors(given.factors.get(), 2)
            places = [given.sums + 2 * i * blocks.register_bytes for i in range(len(SIGNS))]
            for place, types in zip(places, SIGNS, strict=True):
                place.store(blocks.multiply_add(place.load(BLOCK), a, b, types))
            # Some vendors' kernels answer the trap by moving the thread to a CPU that has the unit.
            given.stayed.store(affinity.get().eq(cpu).cast("zext", "i32"))
