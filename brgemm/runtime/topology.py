"""Which CPUs share which caches, and so where the pool's workers should run."""

import functools
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from brgemm.files import system_text

SYSFS = Path("/sys/devices/system/cpu")
Cpus = frozenset[int]


class Cache(NamedTuple):
    size: str  # as sysfs spells it. Empty if it does not say
    cpus: Cpus  # that share it


def _cpu_list(path: Path) -> Cpus:
    """Reads a list such as 0-3,8."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", system_text(path))
    return frozenset(cpu for low, high in spans for cpu in range(int(low), int(high or low) + 1))


def cache(cpu: int, level: int) -> Cache:
    """A CPU's data cache at that level."""
    for folder in (SYSFS / f"cpu{cpu}/cache/index{index}" for index in range(4)):
        if system_text(folder / "level") == str(level) and system_text(folder / "type") != "Instruction":
            return Cache(system_text(folder / "size"), _cpu_list(folder / "shared_cpu_list") | {cpu})
    return Cache("", frozenset([cpu]))


def cores(cpus: Iterable[int]) -> int:
    """How many cores those CPUs are. SMT siblings are one core."""
    return len({_cpu_list(SYSFS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


@functools.lru_cache(16)
def clusters(allowed: Cpus, apart: Cpus = frozenset()) -> tuple[Cpus, ...]:
    """The allowed CPUs, grouped by the L2 that they share. One group, if any core has its L2 to itself.

    Those in `apart` are never grouped with the others, whatever Linux knows of the caches.
    """
    if apart and apart < allowed:
        return *clusters(apart), *clusters(allowed - apart)
    found, left = [], set(allowed)
    while left:
        sharing = cache(min(left), level=2).cpus
        if cores(sharing) == 1:
            return (allowed,)
        found.append(sharing & left)
        left -= sharing
    return tuple(found)


def seats(groups: Collection[Cpus], caller: int, workers: int) -> list[Cpus]:
    """The CPUs for each worker. Consecutive shares fill the caller's cluster, and then each of the others.

    No worker gets the caller's CPU, unless it is the only one.
    """
    ordered = [group - {caller} for group in sorted(groups, key=lambda group: caller not in group)]
    anywhere = frozenset().union(*ordered) or frozenset().union(*groups)
    return [*(group for group in ordered for _ in group), *[anywhere] * workers][:workers]
