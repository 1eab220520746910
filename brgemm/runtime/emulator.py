"""Runs generated RVV code under qemu-riscv64, with operands copied through shared memory."""

import ctypes
import fcntl
import mmap
import os
import resource
import shutil
import socket
import struct
import subprocess
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from brgemm import once
from brgemm.arrays import Array, extent
from brgemm.errors import ExecutionError, UnsupportedError
from brgemm.isa.backend import Isa
from brgemm.jit import cache
from brgemm.jit.routine import Routine
from brgemm.runtime import guest, pool
from brgemm.runtime.machine import ARGUMENTS, Machine, interrupted
from brgemm.runtime.native import libc

# Code has the same address in every worker, so that what was prepared outlives a crash.
CODE, CODE_SIZE = 1 << 32, 64 << 20
POOL = CODE + CODE_SIZE
MAP_FIXED = 0x10
MFD_CLOEXEC = 1
CLONE_THREAD_FLAGS = 0x50F00
KEPT_BYTES = 64 << 20  # of operands, between calls


def find_qemu() -> str:
    name = os.environ.get("BRGEMM_QEMU", "").strip() or "qemu-riscv64"
    if not (path := shutil.which(name)):
        raise UnsupportedError(f"{name} was not found: install Debian's qemu-user, or set BRGEMM_QEMU")
    return path


def _cpu(isa: Isa) -> str:
    # Agnostic lanes are filled with ones, so that code which reads them gives wrong answers here too.
    implied = {"zvfh": ["zfh"], "zvfbfwma": ["zfbfmin", "zvfbfmin"]}
    flags = [flag for name in sorted(isa.extensions) for flag in (name, *implied.get(name, ()))]
    flags += ["rvv_ta_all_1s", "rvv_ma_all_1s"]
    return ",".join(["rv64", *(f"{flag}=true" for flag in flags), f"vlen={isa.vlen}", "vext_spec=v1.0"])


def _memory_file(use: str) -> int:
    """Its descriptor is above the standard three, which this process may have closed and QEMU's will use."""
    name = ctypes.create_string_buffer(f"brgemm-{use}".encode())
    # Through libc, since some builds of Python have no os.memfd_create.
    if (descriptor := ctypes.c_int(libc("memfd_create", ctypes.addressof(name), MFD_CLOEXEC)).value) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "rb") as file:
        return fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.wait()
    else:
        process.returncode = 0  # it is the parent's to wait for


class _Worker:
    """One QEMU process. It must be made under `once.LOCK`, or a fork could take the far ends of its pipes."""

    def __init__(self, isa: Isa, server: bytes) -> None:
        qemu = find_qemu()
        held = ExitStack()
        self.close = weakref.finalize(self, held.close)
        self.close.atexit = False  # daemon threads may still be calling; it ends when its socket closes
        try:
            self._start([qemu, "-cpu", _cpu(isa)], server, held)
        except OSError as error:
            self.close()
            raise ExecutionError(f"{qemu} did not start: {error}") from error
        self.loaded = 0  # bytes of code
        self.threads = 1
        self.base = self.size = 0  # of the memory for operands
        self._map(CODE, CODE_SIZE, mmap.PROT_EXEC, self.code)
        self._map(POOL, pool.POOL_BYTES, mmap.PROT_WRITE, self.code, CODE_SIZE)

    def _start(self, command: list[str], server: bytes, held: ExitStack) -> None:
        files = []
        for use in ("elf", "code", "data", "log"):
            files.append(_memory_file(use))
            held.callback(os.close, files[-1])
        program, self.code, self.data, self.log = files
        os.write(program, guest.executable(server))
        os.ftruncate(self.code, CODE_SIZE + pool.POOL_BYTES)
        os.pwrite(self.code, struct.pack("q", guest.SYSCALL), CODE_SIZE + pool.Control.offset("syscall"))
        self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        held.enter_context(self.channel)
        with theirs:
            for end in (self.channel, theirs):
                end.setblocking(True)  # whatever socket.setdefaulttimeout has said
            self.process = subprocess.Popen(
                [*command, f"/proc/self/fd/{program}"],
                stdin=theirs.fileno(),
                stdout=self.log,
                stderr=self.log,
                pass_fds=files,
                process_group=0,  # out of reach of the terminal's Ctrl-C
                # Each of these is an option of QEMU's, such as to wait for a debugger.
                env={name: value for name, value in os.environ.items() if not name.startswith("QEMU_")},
            )
        held.callback(_end, self.process, os.getpid())
        resource.prlimit(self.process.pid, resource.RLIMIT_CORE, (0, 0))

    def call(self, address: int, *arguments: int) -> int:
        request = struct.pack(f"{1 + len(arguments)}q", address, *arguments).ljust(8 + 8 * ARGUMENTS, b"\0")
        try:
            self.channel.send(request, socket.MSG_NOSIGNAL)
            answer = self.channel.recv(8)
        except OSError:
            answer = b""
        if len(answer) < 8:
            self.process.kill()
            said = " ".join(os.pread(self.log, 500, 0).decode(errors="replace").split())
            hint = " (Zvfh and Zvfbfwma need QEMU 10)" if "Property" in said else ""
            raise ExecutionError(
                f"the QEMU worker ended with status {self.process.wait()}. {said}{hint}".strip()
            )
        return int.from_bytes(answer, "little", signed=True)

    def _map(self, address: int, size: int, access: int, file: int, offset: int = 0) -> int:
        flags = mmap.MAP_SHARED | (MAP_FIXED if address else 0)
        address = self.call(
            guest.SYSCALL, guest.MMAP, address, size, mmap.PROT_READ | access, flags, file, offset
        )
        if address < 0:
            raise ExecutionError(f"the QEMU worker could not map {size} bytes: {os.strerror(-address)}")
        return address

    def reserve(self, size: int) -> None:
        if size > self.size:
            self.call(guest.SYSCALL, guest.MUNMAP, self.base, self.size)
            self.size = 1 << size.bit_length()
            os.ftruncate(self.data, self.size)
            self.memory = mmap.mmap(self.data, self.size)
            self.base = self._map(0, self.size, mmap.PROT_WRITE, self.data)


def _side_by_side(arrays: Sequence[Array | None]) -> tuple[list[int], int]:
    """The offset of each array's first element in the shared memory, and the room that they all take."""
    offsets, size = [], 0
    for array in arrays:
        low, high = extent(array) if array is not None and array.size else (0, 0)
        offsets.append(size - low)
        size += (high - low) // 64 * 64 + 64
    return offsets, size


class Emulator(Machine):
    pool_address = POOL

    def __init__(self, isa: Isa, server: bytes) -> None:
        super().__init__()
        self._isa = isa
        self._server = server
        # CPUs of one VLEN have the same code at the same addresses, so the richest can run the others' jobs.
        self._code, self._addresses = _loaded.setdefault(isa.vlen, (bytearray(), {}))
        self._lock, self._in_use = threading.RLock(), False
        self._worker: _Worker | None = None

    def drop_worker(self) -> None:
        """The next call starts a new one."""
        dropped, self._worker = self._worker, None
        if dropped:
            dropped.close()

    def forget_other_threads(self) -> None:
        """In a forked child, which needs a worker of its own."""
        self._lock, self._in_use = threading.RLock(), False
        self.drop_worker()

    def joined(self, other: Machine) -> Machine | None:
        if not isinstance(other, Emulator) or other._isa.vlen != self._isa.vlen:
            return None
        return _emulator(
            replace(self._isa, extensions=self._isa.extensions | other._isa.extensions), self._server
        )

    def load(self, blob: bytes) -> int:
        # Only ever appended to: QEMU would go on running code that has been overwritten.
        address = CODE + len(self._code)
        if address + len(blob) > POOL:
            raise UnsupportedError(f"more than {CODE_SIZE >> 20} MiB of kernels were loaded under QEMU")
        self._code += blob + bytes(-len(blob) % 64)
        return address

    @contextmanager
    def mapped(self, arrays: Sequence[Array | None], written: int = 1) -> Iterator[list[int]]:
        offsets, size = _side_by_side(arrays)
        with self._lock:
            if self._in_use:
                raise interrupted("running under QEMU")
            try:
                self._in_use = True
                worker = self._worker = self._worker or once.locked(lambda: _Worker(self._isa, self._server))
                worker.reserve(size)
                # The copies keep their strides, so the kernels see what they would see on a board.
                copies = {
                    i: np.ndarray(array.shape, array.dtype, worker.memory, offsets[i], array.strides)
                    for i, array in enumerate(arrays)
                    if array is not None
                }
                for i, copy in copies.items():
                    copy[...] = arrays[i]
                yield [worker.base + offset if i in copies else 0 for i, offset in enumerate(offsets)]
                for i, array in enumerate(arrays[:written]):
                    assert array is not None
                    array[...] = copies[i]
                if size > KEPT_BYTES:
                    worker.memory.madvise(mmap.MADV_REMOVE)
            except BaseException:  # a crash, or Ctrl-C while the worker is still computing
                self.drop_worker()
                raise
            finally:
                self._in_use = False

    @property
    def _running(self) -> _Worker:
        if not self._worker:
            raise ExecutionError("the QEMU worker belongs to the process that this one was forked from")
        return self._worker

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._running.data, data, address - self._running.base)

    def call(self, address: int, *arguments: int) -> int:
        worker = self._running
        worker.loaded += os.pwrite(worker.code, self._code[worker.loaded :], worker.loaded)
        return worker.call(address, *arguments)

    def start_threads(self, threads: int, isa: Isa) -> None:
        worker = self._running
        while worker.threads < threads:
            stack = guest.STACKS + worker.threads * guest.STACK
            slot = worker.threads * pool.SLOT_BYTES
            os.pwrite(worker.code, pool.Slot.pack(index=worker.threads, posted=0, awake=0), CODE_SIZE + slot)
            self.call(guest.SPAWN, CLONE_THREAD_FLAGS, stack, self.address(pool.Worker(), isa), POOL + slot)
            worker.threads += 1


_emulators: dict[tuple[int, frozenset[str], str], Emulator] = {}
_loaded: dict[int, tuple[bytearray, dict[tuple[Routine, Isa], int]]] = {}


def _after_fork_in_child() -> None:
    for machine in _emulators.values():
        machine.forget_other_threads()


os.register_at_fork(after_in_child=_after_fork_in_child)


def emulator(isa: Isa, extensions: frozenset[str]) -> Emulator:
    """A CPU with the ISA's VLEN and only these of its extensions, so that float32 suits an old QEMU too."""
    found = _emulators.get((isa.vlen, extensions, find_qemu()))
    return found or _emulator(Isa(isa.backend, isa.vlen, extensions), cache.blob(guest.Server(), isa))


def _emulator(cpu: Isa, server: bytes) -> Emulator:
    return _emulators.setdefault((cpu.vlen, cpu.extensions, find_qemu()), Emulator(cpu, server))
