"""The program that runs under QEMU: a static riscv64 ELF file that makes calls on request."""

import struct
from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function
from brgemm.isa.records import Signature, Word
from brgemm.isa.targets import PAGE
from brgemm.jit.routine import Routine
from brgemm.runtime.limits import MAX_THREADS
from brgemm.runtime.machine import ARGUMENTS

READ, WRITE, EXIT_GROUP, MUNMAP, CLONE, MMAP = 63, 64, 94, 215, 220, 222
STACK = 64 * 1024
TEXT, STACKS = 0x10000, 0x1000000

_ZERO, _RA, _T0, _T1, _A0, _A1, _A2, _A3, _A7 = 0, 1, 5, 6, 10, 11, 12, 13, 17
_ECALL, _AUIPC_A0, _SKIP_IF_A0_IS_ZERO = 0x73, 0x517, 0x50463


def _addi(to: int, source: int, constant: int = 0) -> int:
    return constant << 20 | source << 15 | to << 7 | 0x13


def _jump(register: int, offset: int = 0) -> int:
    return offset << 20 | register << 15 | 0x67


# LLVM cannot assemble inline code for another machine, so the three stubs are encoded here.
_HEADERS = 64 + 2 * 56
_SERVER = 512
# Calls the server with the address of the next stub.
_START = [_AUIPC_A0, _addi(_A0, _A0, 12), _jump(_A0, _SERVER - _HEADERS - 12)]
# syscall(number, ...)
_SYSCALL = [_addi(_A7, _A0), *(_addi(_A0 + i, _A1 + i) for i in range(6)), _ECALL, _jump(_RA)]
# spawn(flags, stack, function, argument)
_SPAWN = [_addi(_T0, _A2), _addi(_T1, _A3), _addi(_A7, _ZERO, CLONE), _ECALL]
_SPAWN += [_SKIP_IF_A0_IS_ZERO, _jump(_RA), _addi(_A0, _T1), _jump(_T0)]
SYSCALL = TEXT + _HEADERS + 4 * len(_START)
SPAWN = SYSCALL + 4 * len(_SYSCALL)


class ServerArguments(Signature):
    syscall: Word  # the address of the stub that makes system calls


@dataclass(frozen=True)
class Server(Routine):
    """Reads an address and arguments from the socket on descriptor 0, calls, and answers with the result."""

    def emit(self, isa: Isa) -> Function:
        given = ServerArguments()
        f = given.f
        size = 8 + 8 * ARGUMENTS
        request = f.stack(f"[{1 + ARGUMENTS} x i64]")
        with f.forever():
            with f.when(f.call("i64", given.syscall, READ, 0, request, size).ne(size)):
                f.call("i64", given.syscall, EXIT_GROUP, 0)
            request.store(f.call("i64", *((request + offset).load() for offset in range(0, size, 8))))
            f.call("i64", given.syscall, WRITE, 0, request, 8)
        return f


def executable(server: bytes) -> bytes:
    """The ELF file: one segment of code, and one of zeros for the pool's stacks."""
    size = _SERVER + len(server)
    stubs = [*_START, *_SYSCALL, *_SPAWN]
    exec_type, riscv, rvc_double_float, load = 2, 243, 5, 1
    header = struct.pack("<4s3B9xHHI", b"\x7fELF", 2, 1, 1, exec_type, riscv, 1)
    header += struct.pack("<3QI6H", TEXT + _HEADERS, 64, 0, rvc_double_float, 64, 56, 2, 0, 0, 0)
    header += struct.pack("<2I6Q", load, 5, 0, TEXT, TEXT, size, size, PAGE)
    header += struct.pack("<2I6Q", load, 6, 0, STACKS, STACKS, 0, STACK * MAX_THREADS, PAGE)
    return (header + struct.pack(f"<{len(stubs)}I", *stubs)).ljust(_SERVER, b"\0") + server
