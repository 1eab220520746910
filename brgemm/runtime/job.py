"""The executor. A job is any operation's driver with its parameters, run on threads and in slices."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, TypeAlias

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import ExecutionError
from brgemm.integers import ceil_div, round_up
from brgemm.isa.backend import Isa
from brgemm.isa.matrix_unit import MatrixUnit
from brgemm.isa.records import WORD
from brgemm.isa.targets import PAGE
from brgemm.jit.routine import Routine
from brgemm.runtime import cpus
from brgemm.runtime.lookup import Lookup
from brgemm.runtime.machine import Machine
from brgemm.runtime.native import SPARE_BYTES, Native
from brgemm.runtime.operands import MOST_OPERANDS, ArrayHeader, header
from brgemm.runtime.pinning import Pinned, seating
from brgemm.runtime.pool import Dismiss, Reseat, Worker
from brgemm.runtime.shares import (
    REFUSED,
    STATE_BYTES,
    UNFINISHED,
    WRONG_CORE,
    Enter,
    EnterArguments,
    JobHeader,
    Member,
)

# Python sees Ctrl-C only between slices. They double in length until they take this long.
SLICE_SECONDS = 0.05
UNLIMITED = 2**62  # checkpoints
KEPT_BYTES = 64 << 20  # the largest workspace that waits for another call
ROUTINES: tuple[Routine, ...] = (Enter(), Lookup())  # that every job needs
THREAD_ROUTINES: tuple[Routine, ...] = (Worker(), Dismiss(), Reseat(), Member())

Arrays: TypeAlias = Sequence[Array | None]  # a job's operands, the output first


@dataclass(frozen=True)
class Work:
    """What an operation tells the executor. Sizes are the largest of any call that the job will run."""

    driver: Routine  # written round a `Share`
    operands: int  # how many
    multiply_adds: int  # in all
    between_checkpoints: int  # multiply-adds
    threads: int = 1
    pieces: int = 1  # at least `threads`
    scratch: int = 0  # bytes for each thread
    scalable: bool = False  # another number of CPUs might have given other threads
    prepare: Routine | None = None  # also round a `Share`. It runs to its end before any driver starts
    prepare_threads: int = 1  # at most `threads`
    shared_scratch: int = 0  # bytes
    matrix_unit: MatrixUnit | None = None  # a confirmed one, for which some of the kernels have another form

    @property
    def routines(self) -> list[Routine]:
        """All that the executor itself will load."""
        own = filter(None, [self.driver, self.prepare, Pinned() if self.matrix_unit else None])
        return [*own, *ROUTINES, *(THREAD_ROUTINES if self.threads > 1 else ())]


class Space:
    """A workspace. Each running call has one to itself, and idle ones wait for the next."""

    _idle: ClassVar[list["Space"]] = []

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = arrays.aligned(size, PAGE)
        self.address = arrays.address_of(self.memory)

    @classmethod
    def take(cls, size: int) -> "Space":
        try:
            space = cls._idle.pop()
        except IndexError:
            return cls(size)
        return space if space.size >= size else cls(size)

    def give_back(self) -> None:
        if self.size <= KEPT_BYTES:
            self._idle.append(self)


class Job:
    """Work with its code loaded.

    `parameters` is the record that the driver finds at `Share.parameters`, and `on_unit` the same for a
    thread that has the matrix unit. `limit` is the caller's own on threads, if any, and `cpus` is how many
    there were when the work was planned.
    """

    def __init__(
        self,
        machine: Machine,
        isa: Isa,
        work: Work,
        parameters: bytes,
        *,
        limit: int | None,
        cpus: int,
        on_unit: bytes = b"",
    ) -> None:
        assert work.operands <= MOST_OPERANDS
        self.work = work
        self.machine = machine
        self.isa = isa
        self._limit = limit
        self.native = machine if isinstance(machine, Native) else None
        # The CPUs that the work was planned for, or 0 if their number makes no difference.
        self.cpus = cpus if (work.scalable or work.threads > 1) and limit != 1 else 0
        addresses = {routine: machine.address(routine, isa) for routine in work.routines}
        self._enter = addresses[Enter()]
        self.lookup = addresses[Lookup()]

        shared_bytes = round_up(work.shared_scratch, STATE_BYTES)
        thread_bytes = STATE_BYTES + round_up(work.scratch, STATE_BYTES)
        self.space_bytes = STATE_BYTES + shared_bytes + work.threads * thread_bytes
        one_slice = work.multiply_adds <= work.threads * isa.backend.first_slice
        # A shortcut can run such a job with no help from Python.
        self.brief = one_slice and self.space_bytes <= SPARE_BYTES
        head = JobHeader.pack(
            enter=self._enter,
            driver=addresses[Pinned() if work.matrix_unit else work.driver],
            prepare=addresses[work.prepare] if work.prepare else 0,
            pool=machine.pool_address,
            member=addresses.get(Member(), 0),
            operands=work.operands,
            threads=work.threads,
            prepare_threads=work.prepare_threads,
            pieces=work.pieces,
            budget=UNLIMITED if one_slice else ceil_div(isa.backend.first_slice, work.between_checkpoints),
            shared_bytes=shared_bytes,
            thread_bytes=thread_bytes,
            seating=len(parameters),
            circumstances=0,
        )
        if work.matrix_unit:
            parameters += seating(work.matrix_unit, addresses[work.driver]) + on_unit
        self.record = np.frombuffer(bytearray(head + parameters), np.int64)
        self._record_at = self.record.ctypes.data

    def __call__(self, operands: Arrays) -> bool:
        """Run on any machine. False, with nothing written, if the operands do not suit."""
        machine = self.machine
        headers = np.zeros(len(operands) * ArrayHeader.SIZE // WORD, np.int64)
        space = None if self.native else np.zeros(self.space_bytes, np.uint8)
        with machine.mapped([*operands, self.record, space, headers]) as addresses:
            *data, record_at, space_at, headers_at = addresses
            machine.write(headers_at, b"".join(map(header, operands, data)))
            if self.native:
                return self._run_here(headers_at)
            machine.start_threads(self.work.threads, self.isa)
            return run_slices(partial(self._slice, record_at, space_at, headers_at))

    def _slice(self, record: int, space: int, headers: int, size: int) -> int:
        arguments = EnterArguments.ordered(job=record, space=space, operands=headers, slice=size, trusted=0)
        return self.machine.call(self._enter, *arguments)

    def run_described(self, headers: int) -> bool:
        """For a shortcut, which has put headers at that address. False too if the CPUs are not as planned."""
        return (not self.cpus or self.cpus == cpus.available(self._limit)) and self._run_here(headers)

    def _run_here(self, headers: int) -> bool:
        if self.work.threads > 1:
            self.machine.start_threads(self.work.threads, self.isa)
        space = Space.take(self.space_bytes)
        done = run_slices(partial(self._slice, self._record_at, space.address, headers))
        space.give_back()
        return done

    def __str__(self) -> str:
        return f"kernels, {self.work.threads} threads"


def run_slices(run_slice: Callable[[int], int]) -> bool:
    """Calls the function with ever larger slices until the work ends. False if it was refused."""
    status = run_slice(0)
    if status == UNFINISHED:
        status = _later_slices(run_slice)
    if status == WRONG_CORE:
        raise ExecutionError(
            "this thread has moved to a core with another VLEN than its kernels were made for: "
            "move a process before its first call, not after"
        )
    return status != REFUSED


def _later_slices(run_slice: Callable[[int], int]) -> int:
    size = 1
    start = time.monotonic()
    while (status := run_slice(size)) == UNFINISHED:
        if time.monotonic() - start < SLICE_SECONDS:
            size += 1
        start = time.monotonic()
    return status
