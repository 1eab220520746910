"""Runs generated code in this process."""

import ctypes
import functools
import mmap
import os
import platform
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import zip_longest
from typing import Any

import _cffi_backend

from brgemm import once
from brgemm.arrays import Array, address_of
from brgemm.errors import UnsupportedError
from brgemm.isa.backend import Isa
from brgemm.isa.records import WORD
from brgemm.runtime import pool, topology
from brgemm.runtime.machine import Machine

RISCV_FLUSH_ICACHE = 259
SPARE_BYTES = 16 << 20  # of the spare workspace. Only the pages that get used take memory

# cffi's own back end reads these few types without the C parser, which takes a second to load on a board.
ffi: Any = _cffi_backend.FFI()
_libc = ctypes.CDLL(None, use_errno=True)


def libc(name: str, *arguments: int) -> int:
    """Call a C library function whose arguments and result are all words."""
    function = getattr(_libc, name)
    function.restype = ctypes.c_long
    return int(function(*map(ctypes.c_long, arguments)))


@functools.cache
def c_address(name: str) -> int:
    """Of a function of the C library, or of CPython."""
    return ctypes.cast(_libc[name], ctypes.c_void_p).value or 0


def cpu_mask(cpus: Collection[int]) -> "ctypes.Array[ctypes.c_char]":
    """A cpu_set_t."""
    size = WORD * (max(cpus) // 64 + 1)
    return ctypes.create_string_buffer(sum(1 << cpu for cpu in cpus).to_bytes(size, "little"), size)


def _checked(what: str, result: int) -> int:
    if result & 0xFFFFFFFF == 0xFFFFFFFF:
        cause = f"{what}: {os.strerror(ctypes.get_errno())}"
        raise UnsupportedError(f"executable memory was refused: {cause}; allow it for this process")
    return result


def _pages(size: int) -> int:
    """Memory that is never unmapped, so that no thread can outlive it, even at interpreter exit."""
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return _checked("mmap", libc("mmap", 0, size, access, flags, -1, 0))


def _thread_key() -> int:
    key = ctypes.c_uint()
    libc("pthread_key_create", ctypes.addressof(key), 0)
    return key.value


@functools.cache
def _function(address: int, arguments: int) -> Callable[..., int]:
    function: Callable[..., int] = ffi.cast(f"int64_t (*)({', '.join(['int64_t'] * arguments)})", address)
    return function


def _join(thread: int, clock: int) -> None:
    """Wait until a thread is gone. QEMU lets a join return while holding a lock that a fork would inherit."""
    libc("pthread_join", thread, 0)
    deadline = time.monotonic() + 1
    with suppress(OSError):  # its clock goes when it does
        while time.clock_gettime(clock) >= 0 and time.monotonic() < deadline:
            os.sched_yield()


def _visit(cpus: Collection[int], affinity: Collection[int]) -> None:
    """Move this thread to one of `cpus`, and leave it with that affinity."""
    try:
        os.sched_setaffinity(0, cpus)
    finally:
        os.sched_setaffinity(0, affinity)


class Native(Machine):
    def __init__(self) -> None:
        super().__init__()
        self._threads: list[ctypes.c_ulong] = []
        self._seats: list[topology.Cpus] = []  # where each worker was last told to run ...
        self._steered_for: tuple[object, ...] | None = None  # ... and the caller's circumstances then
        self._current_cpu = ffi.cast("int (*)(void)", c_address("sched_getcpu"))
        self._dismiss = self._reseat = 0  # the addresses of those routines, once there are workers
        self.pool_address = _pages(pool.POOL_BYTES)
        self._word("syscall").value = c_address("syscall")
        self._word("spare").value = _pages(SPARE_BYTES)
        self._word("team_key").value = self._team_key = _thread_key()
        self._word("pause_key").value = self._pause_key = _thread_key()
        self._word("get_specific").value = c_address("pthread_getspecific")
        self._teams = threading.local()

    def _word(self, name: str) -> ctypes.c_int64:
        """A field of the pool's control block."""
        return ctypes.c_int64.from_address(self.pool_address + pool.Control.offset(name))

    @property
    def team(self) -> int:
        return getattr(self._teams, "address", 0)

    def use_team(self, address: int) -> None:
        """Run the calling thread's jobs through the GOMP_parallel at `address`, or for 0 on the pool."""
        if address != self.team:
            self._teams.address = address
            _libc.pthread_setspecific(self._team_key, ctypes.c_void_p(address))

    def pause_shortcuts(self, paused: bool) -> None:
        """For the calling thread."""
        libc("pthread_setspecific", self._pause_key, paused)

    def doubt_cpus(self) -> None:
        """Make each threaded job count the CPUs again at its next call."""
        self._word("generation").value += 1

    def load(self, blob: bytes) -> int:
        address = _pages(len(blob))
        self.write(address, blob)
        _checked("mprotect", libc("mprotect", address, len(blob), mmap.PROT_READ | mmap.PROT_EXEC))
        if platform.machine() == "riscv64":
            _checked(
                "riscv_flush_icache", libc("syscall", RISCV_FLUSH_ICACHE, address, address + len(blob), 0)
            )
        return address

    def mapped(self, arrays: Sequence[Array | None], written: int = 1) -> AbstractContextManager[list[int]]:
        return nullcontext([0 if array is None else address_of(array) for array in arrays])

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def call(self, address: int, *arguments: int) -> int:
        return _function(address, len(arguments))(*arguments)

    def start_threads(self, threads: int, isa: Isa) -> None:
        if self.team:
            return
        if len(self._threads) < threads - 1:
            worker = self.address(pool.Worker(), isa)
            self._dismiss = self.address(pool.Dismiss(), isa)
            self._reseat = self.address(pool.Reseat(), isa)
            with once.LOCK:
                while len(self._threads) < threads - 1:
                    thread = ctypes.c_ulong()
                    index = len(self._threads) + 1
                    slot = self.pool_address + index * pool.SLOT_BYTES
                    self.write(slot + pool.Slot.offset("index"), index.to_bytes(WORD, "little"))
                    if libc("pthread_create", ctypes.addressof(thread), 0, worker, slot):
                        break  # the caller runs the shares that nobody claims
                    self._threads.append(thread)
                self._steered_for = None
        if threads > 1:
            self._steer()

    def _steer(self) -> None:
        """Keep each worker in the cluster that its share was planned for, and off the caller's CPU.

        Linux often wakes workers on the caller's CPU, and is slow to move them.
        """
        affinity = os.sched_getaffinity(0)
        with_unit = self.matrix_cpus & affinity
        if with_unit and self._current_cpu() not in with_unit:
            _visit(with_unit, affinity)  # the first shares are the matrix unit's, and they sit by the caller
        cpu = self._current_cpu()
        caller = cpu, affinity, with_unit
        if caller == self._steered_for:
            return
        with once.LOCK:
            seats = topology.seats(topology.clusters(frozenset(affinity), with_unit), cpu, len(self._threads))
            moves = zip_longest(self._threads, seats, self._seats)
            if not all(seat == old or self._move(thread.value, seat) for thread, seat, old in moves):
                self._seats, self._steered_for = [], None  # another caller has the pool, so try next time
                self.doubt_cpus()
                return
            if self._steered_for and self._steered_for[1] != affinity:
                self.doubt_cpus()  # or a shortcut from a thread with the old affinity would trust these seats
            self._seats = seats
            self._steered_for = caller
            self._word("placed_for").value = cpu

    def _move(self, thread: int, seat: topology.Cpus) -> bool:
        mask = cpu_mask(seat)
        arguments = pool.ReseatArguments.ordered(
            control=self.pool_address,
            set_affinity=c_address("pthread_setaffinity_np"),
            thread=thread,
            size=len(mask),
            mask=ctypes.addressof(mask),
        )
        return bool(self.call(self._reseat, *arguments))

    def end_threads(self) -> None:
        """End the workers, under the lock. The next threaded call starts new ones."""
        if self._threads:
            clocks = [time.pthread_getcpuclockid(thread.value) for thread in self._threads]
            self.call(self._dismiss, *pool.DismissArguments.ordered(control=self.pool_address))
            while self._threads:
                _join(self._threads.pop().value, clocks.pop())
            self._word("quit").value = 0
            self._seats = []
            self.doubt_cpus()

    def forget_other_threads(self) -> None:
        """In a forked child. Another thread may have been half-way through a job, and is gone."""
        self.use_team(0)  # OpenMP's threads are gone too, and it would wait for them
        self._word("busy").value = self._word("spare_busy").value = 0
        ctypes.memset(self.pool_address + pool.SLOT_BYTES, 0, pool.POOL_BYTES - pool.SLOT_BYTES)
        self.doubt_cpus()  # a child is often given CPUs of its own


_made: list[Native] = []


def native() -> Native:
    """The one machine of this process."""
    if not _made:
        with once.LOCK:
            if not _made:
                _made.append(machine := Native())
                once.BEFORE_FORK.append(machine.end_threads)
                once.IN_CHILD.append(machine.forget_other_threads)
    return _made[0]
