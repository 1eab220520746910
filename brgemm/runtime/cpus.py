"""How many threads a call may use. `import brgemm` loads this, so that threadpoolctl knows of the pool."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

import _cffi_backend  # noqa: F401  (the library that _Controller answers for)
import threadpoolctl

from brgemm import once
from brgemm.errors import integer
from brgemm.files import system_text
from brgemm.runtime.limits import MAX_THREADS


@functools.cache
def quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The tightest CPU quota on this process's cgroups and their ancestors, in whole CPUs."""
    limits = []
    groups = re.findall(r"^\d+:([^:\n]*):(.*)", system_text(membership), re.MULTILINE)
    for controllers, name in groups or [("", "/")]:
        for group in (Path(name.lstrip("/")), *Path(name.lstrip("/")).parents):
            if not controllers:
                limits.append(system_text(root / group / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                limits.append(
                    [system_text(root / "cpu" / group / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
                )
    finite = [pair for pair in limits if len(pair) == 2 and all(x.isdecimal() and int(x) for x in pair)]
    return min((-(-int(time) // int(period)) for time, period in finite), default=MAX_THREADS)


def available(requested: int | None = None) -> int:
    """`threads=`, else BRGEMM_NUM_THREADS, else affinity and quota; all within threadpoolctl's limit."""
    return min(requested or _default(), _Controller.limit)


def unchanged(requested: int | None) -> Callable[[], bool]:
    """Gives a test of whether as many are still `available` as now."""
    now = available(requested)
    return lambda: available(requested) == now


def _default() -> int:
    if text := os.environ.get("BRGEMM_NUM_THREADS", "").strip():
        return integer("BRGEMM_NUM_THREADS", int(text) if text.isdecimal() else text, 1, MAX_THREADS)
    return min(len(os.sched_getaffinity(0)), quota())


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """threadpoolctl finds a pool through a loaded library. Ours has none, so it answers for cffi's."""

    user_api = internal_api = "brgemm"
    filename_prefixes = ("_cffi_backend",)
    limit = MAX_THREADS

    def get_num_threads(self) -> int:
        return available()

    def set_num_threads(self, num_threads: int) -> None:
        # Leaving a `with` block sets the count that was read on entry, which must lift the limit.
        _Controller.limit = max(1, num_threads) if num_threads < _default() else MAX_THREADS
        once.module("brgemm.runtime.native").native().doubt_cpus()

    def get_version(self) -> None:
        return None


if hasattr(threadpoolctl, "register"):  # Debian 13 has version 3.1, which takes no outside pools
    threadpoolctl.register(_Controller)
