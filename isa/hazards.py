"""The known hazards of RISC-V boards that apply to one machine. All come from sources and reports."""

import re
from collections.abc import Iterator

from brgemm.isa.detect import CORE_NAMES, RVV_0_7_1, Probe, has_vector_unit, identity_in, processors

SIGNALS_FIXED = (6, 8, 5)  # in 6.9, and in that stable release


def hazards(probe: Probe, release: str, huge_pages: str) -> Iterator[str]:
    """`release` is the kernel's, and `huge_pages` the text of sysfs's transparent_hugepage/enabled."""
    if probe.machine != "riscv64":
        return
    if RVV_0_7_1 in probe.identities:
        yield "This core has RVV 0.7.1 at most, even if Linux reports V. RVV 1.0 code ends in SIGILL on it."
    if RVV_0_7_1 in probe.identities or not has_vector_unit(probe):
        return
    on_chip = {*probe.identities, *map(identity_in, processors(probe.cpuinfo).values())}
    cores = {CORE_NAMES[identity] for identity in on_chip if identity in CORE_NAMES}

    if tuple(map(int, re.findall(r"\d+", release.partition("-")[0]))) < SIGNALS_FIXED:
        yield (
            f"On Linux {release}, a signal that arrives during vector code can end in SIGILL: Ctrl-C, "
            "a timer or a profiler. Use Linux 6.9 or later, unless the vendor has backported the fix."
        )
    if probe.hwprobe is None:
        yield "This kernel has no hwprobe, so extensions come from the core's identity and /proc/cpuinfo."
    if probe.sign_extended:
        yield "This kernel's hwprobe sign-extends bit 31. brgemm ignores those bits; other libraries may not."
    if any(name.startswith("spacemit") for name in cores):
        remedy = (
            "Run `echo never > /sys/kernel/mm/transparent_hugepage/enabled` as root, which seems to help."
        )
        if "[never]" in huge_pages or not huge_pages:
            remedy = "Transparent huge pages are off already, which seems to help."
        yield (
            "On the K1 and K3, a vector load can return stale data, with no trap, while another core unmaps "
            f"its page. It is rare and unfixed. {remedy}"
        )
    if "spacemit-x60" in cores:
        yield (
            "On the X60, a vector access that is not aligned to its element raises SIGBUS. Calls from Python "
            "copy such arrays; function pointers and exported kernels do not."
        )
    if {"spacemit-x100", "spacemit-a100"} <= cores:
        yield (
            "The K3's X100 and A100 cores differ in VLEN. Write to /proc/set_ai_thread before Python starts: "
            "a process that moves after its first call gets an ExecutionError."
        )
    if "spacemit-a100" in cores:
        yield "`vfwmacc` on half a register is reported to trap on the A100. brgemm's kernels avoid it."
