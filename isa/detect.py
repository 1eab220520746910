"""Which target a machine is: a pure function of what was read from it."""

import re
from dataclasses import dataclass, replace

from brgemm.isa.targets import KIB, TARGETS, Target

HWCAP_V = 1 << (ord("v") - ord("a"))
# RISCV_HWPROBE_KEY_IMA_EXT_0, from Linux's asm/hwprobe.h
HWPROBE_BITS = {"v": 2, "zfhmin": 28, "zvfh": 30, "zvfhmin": 31, "zvfbfwma": 54}
VSTATE_MASK, VSTATE_OFF = 3, 1  # PR_RISCV_V_VSTATE_CTRL_*, from linux/prctl.h
SPACEMIT, XUANTIE, SIFIVE = 0x710, 0x5B7, 0x489
# (mvendorid, marchid or None for any). The VLEN must match too.
IDENTITIES = {
    "spacemit-x60": (SPACEMIT, 0x8000000058000001),
    "spacemit-x100": (SPACEMIT, 0x8000000058000002),
    "spacemit-a100": (SPACEMIT, 0x8000000041000002),
    "xuantie-c908": (XUANTIE, 0x8000000009140D00),
    "xuantie-c920v2": (XUANTIE, 0x80000000090C0D00),
    "sifive-x280": (SIFIVE, None),
    "sifive-p670": (SIFIVE, None),
}


@dataclass(frozen=True)
class Probe:
    """What was read. None stands for a question that the system could not answer."""

    machine: str
    cpuinfo: str = ""
    hwcap: int = 0
    hwprobe: int | None = None  # the extension bits
    mvendorid: int | None = None
    marchid: int | None = None
    vector_control: int | None = None  # prctl(PR_RISCV_V_GET_CONTROL)
    vlenb: int | None = None
    l1: str = ""  # as sysfs spells it
    l2: str = ""
    refusal: str = ""  # why the system would not give executable memory

    def field(self, name: str) -> str:
        found = re.search(rf"^{name}\s*:(.*)$", self.cpuinfo, re.MULTILINE)
        return found[1].strip() if found else ""

    @property
    def identity(self) -> tuple[int | None, ...]:
        """mvendorid and marchid, from hwprobe or else from /proc/cpuinfo."""
        if self.mvendorid is not None:
            return self.mvendorid, self.marchid
        texts = self.field("mvendorid"), self.field("marchid")
        return tuple(int(text, 16) if re.fullmatch("0x[0-9a-f]+", text) else None for text in texts)


def hwprobe_extensions(bits: int) -> frozenset[str]:
    return frozenset(name for name, bit in HWPROBE_BITS.items() if bits >> bit & 1)


def rvv_obstacle(probe: Probe) -> str:
    """Why no RVV 1.0 instruction may run here, not even the one that reads vlenb. Empty if they may."""
    # Only hwprobe tells 1.0 from 0.7.1. Without it, HWCAP is believed unless the core is a known 0.7.1 one.
    reported = probe.hwcap & HWCAP_V if probe.hwprobe is None else "v" in hwprobe_extensions(probe.hwprobe)
    if probe.identity == (XUANTIE, 0) and (probe.hwprobe is None or not reported):
        return "this XuanTie core has at most RVV 0.7.1, and the kernels need RVV 1.0"
    if not reported:
        return "Linux reports no RVV 1.0 vector unit"
    if probe.vector_control is not None and probe.vector_control & VSTATE_MASK == VSTATE_OFF:
        return "the vector unit is switched off for this process (prctl PR_RISCV_V_SET_CONTROL)"
    return ""


def without_kernels(reason: str) -> Target:
    return replace(TARGETS["numpy"], note=reason)


def detect(probe: Probe) -> Target:
    if probe.refusal:
        return without_kernels(probe.refusal)
    if probe.machine == "x86_64":
        if missing := TARGETS["avx2"].extensions - set(probe.field("flags").split()):
            return without_kernels(f"this CPU lacks {', '.join(sorted(missing))}")
        return _with_reported_caches(TARGETS["avx2"], probe)
    if probe.machine != "riscv64":
        return without_kernels(f"there are no kernels for {probe.machine}")
    if obstacle := rvv_obstacle(probe):
        return without_kernels(obstacle)

    vlen, (vendor, core) = 8 * (probe.vlenb or 0), probe.identity
    listed = re.split("_", probe.field("isa"))[1:]
    extensions = hwprobe_extensions(probe.hwprobe or 0) | (HWPROBE_BITS.keys() & listed)
    for name, identity in IDENTITIES.items():
        if identity in ((vendor, core), (vendor, None)) and TARGETS[name].vlen == vlen:
            return TARGETS[name].extended(extensions)
    if f"rvv{vlen}" not in TARGETS:
        return without_kernels(f"VLEN is {vlen}, and the kernels need 128 to 1024")
    return _with_reported_caches(TARGETS[f"rvv{vlen}"].extended(extensions), probe)


def _with_reported_caches(target: Target, probe: Probe) -> Target:
    def size(text: str, default: int, most: int) -> int:
        found = re.fullmatch(r"(\d+)K", text.strip())
        return min(int(found[1]) * KIB, most) if found and int(found[1]) >= 16 else default

    # An L2 above 1 MiB is usually shared by a cluster.
    l1, l2 = size(probe.l1, target.caches.l1, 64 * KIB), size(probe.l2, target.caches.l2, 1024 * KIB)
    return target.with_caches(replace(target.caches, l1=l1, l2=l2))
