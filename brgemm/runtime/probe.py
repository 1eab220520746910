"""Reads the facts about this machine from which `isa.detect` decides."""

import ctypes
import os
import platform
import struct
import sys
from collections.abc import Collection
from dataclasses import replace

from brgemm.errors import UnsupportedError
from brgemm.files import system_text
from brgemm.isa.detect import Cpuid, Probe, rvv_obstacle
from brgemm.runtime import topology
from brgemm.runtime.native import cpu_mask, libc, native

AT_HWCAP, RISCV_HWPROBE, PR_RISCV_V_GET_CONTROL = 16, 258, 70
MVENDORID, MARCHID, IMA_EXT_0 = 0, 1, 4
RETURN = struct.pack("<I", 0x8067)  # ret
READ_VLENB = struct.pack("<I", 0xC2202573)  # csrr a0, vlenb
# push rbx; mov eax, edi; xor ecx, ecx; cpuid; mov [rsi], eax; mov [rsi+4], ebx; mov [rsi+8], ecx;
# pop rbx; ret
READ_CPUID = bytes.fromhex("53 89f8 31c9 0fa2 8906 895e04 894e08 5b c3")
READ_XCR0 = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
OSXSAVE = 1 << 27  # in ECX of leaf 1. Without it, xgetbv traps


def _hwprobe(key: int, cpus: Collection[int]) -> int | None:
    pair = (ctypes.c_int64 * 2)(key, 0)
    mask = cpu_mask(cpus)
    failed = libc("syscall", RISCV_HWPROBE, ctypes.addressof(pair), 1, len(mask), ctypes.addressof(mask), 0)
    return None if failed or pair[0] != key else pair[1] % 2**64


def ask_linux() -> Probe:
    """All that can be learnt without running generated code, about the CPUs that this thread may run on."""
    if sys.platform != "linux":
        return Probe(sys.platform)
    cpus = frozenset(os.sched_getaffinity(0))
    l1, l2 = (topology.cache(min(cpus), level) for level in (1, 2))
    found = Probe(
        platform.machine(),
        system_text("/proc/cpuinfo"),
        l1=l1.size,
        l2=l2.size,
        l2_cores=topology.cores(l2.cpus),
        cpus=cpus,
    )
    if found.machine != "riscv64":
        return found
    control = libc("prctl", PR_RISCV_V_GET_CONTROL, 0, 0, 0, 0)
    return replace(
        found,
        hwcap=libc("getauxval", AT_HWCAP),
        hwprobe=_hwprobe(IMA_EXT_0, cpus),
        mvendorid=_hwprobe(MVENDORID, cpus),
        marchid=_hwprobe(MARCHID, cpus),
        vector_control=None if control < 0 else control,
    )


def _ask_x86() -> Cpuid:
    """From the CPU itself. Under an emulator or Valgrind, /proc/cpuinfo is about another one."""
    read_cpuid = native().load(READ_CPUID)

    def leaf(number: int) -> list[int]:
        """EAX, EBX and ECX."""
        registers = (ctypes.c_uint32 * 3)()
        native().call(read_cpuid, number, ctypes.addressof(registers))
        return list(registers)

    last_leaf, _, _ = leaf(0)
    _, _, leaf1_ecx = leaf(1)
    if last_leaf < 7 or not leaf1_ecx & OSXSAVE:
        return Cpuid()
    _, leaf7_ebx, leaf7_ecx = leaf(7)
    return Cpuid(leaf1_ecx, leaf7_ebx, leaf7_ecx, xcr0=native().call(native().load(READ_XCR0)))


def probe() -> Probe:
    """What Linux says, with what only code can ask the CPU, and with whether such code may run at all."""
    found = ask_linux()
    try:
        if found.machine == "x86_64":
            return replace(found, cpuid=_ask_x86())
        if found.machine == "riscv64" and not rvv_obstacle(found):
            return replace(found, vlenb=native().call(native().load(READ_VLENB + RETURN)))
    except UnsupportedError as error:
        return replace(found, refusal=str(error))
    return found


def emulated() -> bool:
    """Whether this process itself runs under emulation, so that its times mean nothing."""
    kernel = system_text("/proc/sys/kernel/arch")  # an emulator rewrites uname, but not this
    microarchitecture = Probe("", system_text("/proc/cpuinfo")).field("uarch")
    return kernel not in ("", platform.machine()) or "qemu" in microarchitecture
