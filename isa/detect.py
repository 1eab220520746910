"""Which targets a machine is: pure functions of what was read from it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from brgemm.isa.avx512 import VNNI
from brgemm.isa.targets import KIB, TARGETS, Target


class Identity(NamedTuple):
    """A RISC-V core's mvendorid and marchid."""

    vendor: int | None
    core: int | None


class Cpuid(NamedTuple):
    """The registers in which an x86-64 CPU lists its extensions, and XCR0, which has the saved state."""

    leaf1_ecx: int = 0
    leaf7_ebx: int = 0
    leaf7_ecx: int = 0
    xcr0: int = 0


HWCAP_V = 1 << (ord("v") - ord("a"))
# RISCV_HWPROBE_KEY_IMA_EXT_0, from Linux's asm/hwprobe.h
HWPROBE_BITS = {"v": 2, "zfhmin": 28, "zvfh": 30, "zvfhmin": 31, "zvfbfwma": 54}
# Linux 6.8 sign-extends bit 31, and then clears those of bits 32 to 35 that the CPU lacks. No true answer has
# all the rest, since bit 46 is an RV32 extension.
SIGN_EXTENSION = 2**64 - 2**36
MIXED = 2**64 - 1  # hwprobe's identity for CPUs that differ
VSTATE_MASK, VSTATE_OFF = 3, 1  # PR_RISCV_V_VSTATE_CTRL_*, from linux/prctl.h
SPACEMIT, XUANTIE, SIFIVE = 0x710, 0x5B7, 0x489
RVV_0_7_1 = Identity(XUANTIE, 0)
# A core of None stands for any. The VLEN must match too.
IDENTITIES = {
    "spacemit-x60": Identity(SPACEMIT, 0x8000000058000001),
    "spacemit-x100": Identity(SPACEMIT, 0x8000000058000002),
    "spacemit-a100": Identity(SPACEMIT, 0x8000000041000002),
    "xuantie-c908": Identity(XUANTIE, 0x8000000009140D00),
    "xuantie-c920v2": Identity(XUANTIE, 0x80000000090C0D00),
    "sifive-x280": Identity(SIFIVE, None),
    "sifive-p670": Identity(SIFIVE, None),
}
CORE_NAMES = {identity: name for name, identity in IDENTITIES.items() if identity.core is not None}
X86_TARGETS = ("avx512", "avx2")  # the first that a CPU can run is its default
X86_OPTIONS = frozenset([VNNI])  # a target takes these if the CPU has them
YMM_STATE, ZMM_STATE = 0x06, 0xE6  # in XCR0
# Each extension's register and bit, from Intel's manual, and the state that Linux must save for it to run.
CPUID_BITS = {
    "fma": ("leaf1_ecx", 12, YMM_STATE),
    "f16c": ("leaf1_ecx", 29, YMM_STATE),
    "avx2": ("leaf7_ebx", 5, YMM_STATE),
    "avx512f": ("leaf7_ebx", 16, ZMM_STATE),
    "avx512dq": ("leaf7_ebx", 17, ZMM_STATE),
    "avx512bw": ("leaf7_ebx", 30, ZMM_STATE),
    "avx512vl": ("leaf7_ebx", 31, ZMM_STATE),
    VNNI: ("leaf7_ecx", 11, ZMM_STATE),
}


@dataclass(frozen=True)
class Probe:
    """What was read about the CPUs that we may run on. None stands for a question that got no answer."""

    machine: str
    cpuinfo: str = ""
    hwcap: int = 0
    hwprobe: int | None = None  # the extension bits
    mvendorid: int | None = None
    marchid: int | None = None
    vector_control: int | None = None  # prctl(PR_RISCV_V_GET_CONTROL)
    vlenb: int | None = None
    cpuid: Cpuid = Cpuid()  # noqa: RUF009
    l1: str = ""  # as sysfs spells it
    l2: str = ""
    l2_cores: int = 1  # that share it. SMT siblings count as one
    cpus: frozenset[int] | None = None  # their numbers; None for all in `cpuinfo`
    refusal: str = ""  # why the system would not give executable memory

    def field(self, name: str) -> str:
        return _field(self.cpuinfo, name)

    @property
    def sections(self) -> list[str]:
        """The parts of /proc/cpuinfo that are about these CPUs."""
        found = processors(self.cpuinfo)
        ours = [text for cpu, text in found.items() if self.cpus is None or cpu in self.cpus]
        return ours or [self.cpuinfo]

    @property
    def identities(self) -> list[Identity]:
        """One for each kind of core, from hwprobe or else from /proc/cpuinfo."""
        if self.mvendorid is not None and MIXED not in (self.mvendorid, self.marchid):
            return [Identity(self.mvendorid, self.marchid)]
        return list(dict.fromkeys(map(identity_in, self.sections)))

    @property
    def sign_extended(self) -> bool:
        return (self.hwprobe or 0) & SIGN_EXTENSION == SIGN_EXTENSION


def _field(text: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:(.*)$", text, re.MULTILINE)
    return found[1].strip() if found else ""


def processors(cpuinfo: str) -> dict[int, str]:
    """Each CPU's section of /proc/cpuinfo, by its number."""
    parts = re.split(r"^processor\s*:\s*(\d+)$", cpuinfo, flags=re.MULTILINE)
    return {int(number): text for number, text in zip(parts[1::2], parts[2::2], strict=True)}


def identity_in(section: str) -> Identity:
    texts = _field(section, "mvendorid"), _field(section, "marchid")
    return Identity(*(int(text, 16) if re.fullmatch("0x[0-9a-f]+", text) else None for text in texts))


def hwprobe_extensions(bits: int) -> frozenset[str]:
    if bits & SIGN_EXTENSION == SIGN_EXTENSION:
        bits %= 2**31
    return frozenset(name for name, bit in HWPROBE_BITS.items() if bits >> bit & 1)


def _reports_v(probe: Probe) -> bool:
    return bool(probe.hwcap & HWCAP_V) if probe.hwprobe is None else "v" in hwprobe_extensions(probe.hwprobe)


def has_vector_unit(probe: Probe) -> bool:
    """Whether the CPU has one of a kind that there are kernels for, even if it cannot be used."""
    if probe.machine == "x86_64":
        return bool(probe.refusal or _x86_targets(probe))  # without executable memory, nobody could ask
    known = any(identity in CORE_NAMES for identity in probe.identities)
    return probe.machine == "riscv64" and (known or _reports_v(probe))


def rvv_obstacle(probe: Probe) -> str:
    """Why no RVV 1.0 instruction may run here, not even the one that reads vlenb. Empty if they may."""
    # Vendors' kernels report RVV 0.7.1 as V, in HWCAP and in hwprobe too, so only the identity tells.
    if RVV_0_7_1 in probe.identities:
        return "this XuanTie core has at most RVV 0.7.1; the kernels need a CPU with RVV 1.0"
    if not _reports_v(probe):
        return "Linux reports no RVV 1.0 vector unit; if there is one, boot a kernel with CONFIG_RISCV_ISA_V"
    if probe.vector_control is not None and probe.vector_control & VSTATE_MASK == VSTATE_OFF:
        return "the vector unit is switched off for this process; run `sysctl abi.riscv_v_default_allow=1`"
    return ""


def without_kernels(reason: str) -> Target:
    return replace(TARGETS["numpy"], note=reason)


def native_targets(probe: Probe) -> list[Target]:
    """Each target that the machine is, with its own extensions and caches. The default comes first."""
    if probe.refusal:
        return [without_kernels(probe.refusal)]
    if probe.machine == "x86_64":
        missing = ", ".join(sorted(TARGETS["avx2"].extensions - _x86_flags(probe)))
        return _x86_targets(probe) or [without_kernels(f"this CPU lacks {missing}")]
    if probe.machine == "riscv64":
        return [_rvv_target(probe)]
    return [without_kernels(f"there are no kernels for {probe.machine}")]


def _x86_flags(probe: Probe) -> frozenset[str]:
    return frozenset(
        name
        for name, (register, bit, state) in CPUID_BITS.items()
        if getattr(probe.cpuid, register) >> bit & 1 and probe.cpuid.xcr0 & state == state
    )


def _x86_targets(probe: Probe) -> list[Target]:
    flags = _x86_flags(probe)
    found = []
    for target in (TARGETS[name] for name in X86_TARGETS):
        needed = target.extensions - X86_OPTIONS
        if needed <= flags:
            options = X86_OPTIONS & target.isa.backend.extensions & flags
            isa = replace(target.isa, extensions=needed | options)
            found.append(_with_reported_caches(replace(target, isa=isa), probe))
    return found


def _rvv_target(probe: Probe) -> Target:
    if obstacle := rvv_obstacle(probe):
        return without_kernels(obstacle)
    vlen = 8 * (probe.vlenb or 0)
    listed = (_field(section, "isa").split("_")[1:] for section in probe.sections)
    extensions = hwprobe_extensions(probe.hwprobe or 0) | frozenset(HWPROBE_BITS).intersection(*listed)
    if known := _known_core(probe.identities, vlen):
        return known.extended(extensions)
    if f"rvv{vlen}" not in TARGETS:
        return without_kernels(f"VLEN is {vlen}; the kernels need a CPU with 128 to 1024")
    return _with_reported_caches(TARGETS[f"rvv{vlen}"].extended(extensions), probe)


def _known_core(identities: list[Identity], vlen: int) -> Target | None:
    """The profile of a core with this VLEN, if every other kind of core has its extensions too."""
    for name, wanted in IDENTITIES.items():
        target = TARGETS[name]
        others = [x for x in identities if wanted not in (x, Identity(x.vendor, None))]
        suits = all(target.extensions <= TARGETS[CORE_NAMES.get(x, "numpy")].extensions for x in others)
        if target.vlen == vlen and len(others) < len(identities) and suits:
            return target
    return None


def matrix_cpus(probe: Probe, cpus: Iterable[int], side: int, *, emulated: bool) -> list[int]:
    """Those whose identity promises a matrix unit with blocks of that side.

    An emulator's CPU has no identity unless it is given one. There, the target's name stands in.
    """
    sections = processors(probe.cpuinfo)

    def promises(cpu: int) -> bool:
        alike = len(probe.identities) == 1 and cpu in (probe.cpus or [cpu])
        identity = probe.identities[0] if alike else identity_in(sections.get(cpu, ""))
        unit = TARGETS[CORE_NAMES.get(identity, "numpy")].matrix_unit
        return unit.side == side and cpu < unit.cpu_limit if unit else emulated and not identity.vendor

    return [cpu for cpu in cpus if promises(cpu)]


def _with_reported_caches(target: Target, probe: Probe) -> Target:
    def size(text: str) -> int | None:
        found = re.fullmatch(r"(\d+)K", text.strip())
        return int(found[1]) * KIB if found and int(found[1]) >= 16 else None

    caches = replace(target.caches, l1=min(size(probe.l1) or target.caches.l1, 64 * KIB))
    if l2 := size(probe.l2):
        caches = replace(caches, l2=l2, l2_cores=probe.l2_cores)
    return target.with_caches(caches)
