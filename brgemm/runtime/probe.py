"""Reads the facts about this machine from which `isa.detect` decides."""

import ctypes
import platform
import struct
import sys
from dataclasses import replace
from pathlib import Path

from brgemm.errors import UnsupportedError
from brgemm.isa.detect import Probe, rvv_obstacle
from brgemm.runtime.native import libc, native

AT_HWCAP, RISCV_HWPROBE, PR_RISCV_V_GET_CONTROL = 16, 258, 70
MVENDORID, MARCHID, IMA_EXT_0 = 0, 1, 4
RETURN = {"x86_64": b"\xc3", "riscv64": struct.pack("<I", 0x8067)}
READ_VLENB = struct.pack("<I", 0xC2202573)  # csrr a0, vlenb


def read(path: Path | str) -> str:
    """A system file's text, or nothing where this system has no such file."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _cache_size(level: int) -> str:
    for index in range(4):
        folder = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}")
        if read(folder / "level").strip() == str(level) and read(folder / "type").strip() != "Instruction":
            return read(folder / "size")
    return ""


def _hwprobe(key: int) -> int | None:
    pair = (ctypes.c_int64 * 2)(key, 0)
    failed = libc("syscall", RISCV_HWPROBE, ctypes.addressof(pair), 1, 0, 0, 0)
    return None if failed or pair[0] != key else pair[1] % 2**64


def probe() -> Probe:
    machine = platform.machine() if sys.platform == "linux" else sys.platform
    found = Probe(machine, read("/proc/cpuinfo"), l1=_cache_size(1), l2=_cache_size(2))
    if machine == "riscv64":
        control = libc("prctl", PR_RISCV_V_GET_CONTROL, 0, 0, 0, 0)
        found = replace(
            found,
            hwcap=libc("getauxval", AT_HWCAP),
            hwprobe=_hwprobe(IMA_EXT_0),
            mvendorid=_hwprobe(MVENDORID),
            marchid=_hwprobe(MARCHID),
            vector_control=None if control < 0 else control,
        )
    try:
        if machine == "riscv64" and not rvv_obstacle(found):
            return replace(found, vlenb=native().call(native().load(READ_VLENB + RETURN[machine])))
        if machine in RETURN:
            native().load(RETURN[machine])
    except UnsupportedError as error:
        return replace(found, refusal=str(error))
    return found


def emulated() -> bool:
    """Whether this process itself runs under emulation, so that its times mean nothing."""
    kernel = read("/proc/sys/kernel/arch").strip()  # an emulator rewrites uname, but not this
    return kernel not in ("", platform.machine()) or "qemu" in Probe("", read("/proc/cpuinfo")).field("uarch")
