"""From a `target=` argument to a target with its tuning, and to the machine that runs it."""

import functools
import os
import platform
import warnings
from dataclasses import asdict, replace
from pathlib import Path

from brgemm import files, once
from brgemm.errors import UnsupportedError, choice
from brgemm.isa import levels
from brgemm.isa.capabilities import TABLE, Capability, Way
from brgemm.isa.detect import Probe, native_targets
from brgemm.isa.targets import TARGETS, Target
from brgemm.jit import cache, compiler, packaged, profiles
from brgemm.runtime.machine import Machine
from brgemm.runtime.native import native
from brgemm.runtime.probe import probe


@functools.cache
def probed() -> Probe:
    return probe()


@functools.cache
def _detected() -> list[Target]:
    return native_targets(probed())


def host() -> Target:
    """This machine as a target, with `.name`, `.vlen` and `.extensions`. Never raises."""
    return _detected()[0]


def hosts() -> list[Target]:
    """`host()`, and then any other target that this machine is too, as one with AVX-512 is."""
    default = host()
    return [default, *(other for other in _detected()[1:] if other.isa.arch == default.isa.arch)]


def detect_again() -> None:
    """In a process that has moved to other CPUs, and has made no layer yet."""
    for remembered in (probed, _detected, _resolve):
        remembered.cache_clear()


def targets() -> list[str]:
    """The names that `target=` takes."""
    return list(TARGETS)


def capabilities(target: str | None = None) -> list[Capability]:
    """Each row of the capability table, with the way that a target takes or the extension that it lacks."""
    return [row.on(resolve(target)) for row in TABLE.values()]


def cpu_name() -> str:
    """What a tuned profile is tied to."""
    found = probed()
    if found.machine == "riscv64":
        return " ".join(hex(part or 0) for part in found.identities[0])
    return " ".join(found.field(name) for name in ("model name", "cpu family", "model"))


def tuned_path(name: str) -> Path:
    return files.cache_folder() / f"profile-{name}.json"


def _host_for(target: Target) -> Target | None:
    """The VLEN must be the same: a job refuses a core with another."""
    alike = (here for here in hosts() if (here.isa.arch, here.vlen) == (target.isa.arch, target.vlen))
    return next((here for here in alike if target.extensions <= here.extensions), None)


def in_process(target: Target) -> bool:
    return _host_for(target) is not None


def requested(target: object) -> str | None:
    """The name that `target=` or BRGEMM_TARGET gives, if either does."""
    if target is not None:
        return choice("target", target.name if isinstance(target, Target) else target, TARGETS)
    text = os.environ.get("BRGEMM_TARGET", "").strip()
    return choice("BRGEMM_TARGET", text, TARGETS) if text else None


def resolve(target: object) -> Target:
    return _resolve(requested(target), files.bundle_folder(), os.environ.get("BRGEMM_CACHE_DIR"))


def forget() -> None:
    """Read profiles afresh, after one has been written or removed."""
    _resolve.cache_clear()


def bundled(target: Target) -> bool:
    """Whether a resolved target is the one that BRGEMM_BUNDLE carries."""
    folder = files.bundle_folder()
    return folder is not None and target.note == str(folder / profiles.IN_BUNDLE)


def untuned(name: str | None) -> Target:
    if name is None:
        return host()
    for here in hosts():
        if here.name == name:
            # A name that QEMU can run means the same code everywhere. It takes only the host's caches.
            return replace(here, isa=TARGETS[name].isa) if here.isa.backend.emulated else here
    return TARGETS[name]


@functools.cache
def _resolve(name: str | None, bundle: Path | None, _cache_setting: str | None) -> Target:
    if bundle and (carried := _read("bundle", bundle / profiles.IN_BUNDLE, generator=cache.generator())):
        if name == carried.name:
            return replace(untuned(name), tuning=carried.tuning, note=carried.note)
        if name is None and (here := _host_for(carried)):
            richest = levels.runnable(replace(carried.isa, extensions=here.extensions))[0]
            return replace(carried, isa=richest, caches=here.caches)
        if name is None and carried.isa.arch == host().isa.arch:
            warnings.warn(f"the bundle {bundle} is for {carried}, but this is {host()}", stacklevel=2)
    target = default = untuned(name)
    path = tuned_path(target.name)
    if os.path.exists(path) and (tuned := _read("profile", path, target=target.name, cpu=cpu_name())):
        target = replace(target, tuning=tuned.tuning, note=tuned.note)
    kernels = packaged.kernels()
    return _within_wheel(target, default) if kernels and kernels.serves(target.isa) else target


def _within_wheel(target: Target, default: Target) -> Target:
    """Without a compiler, give up a tuned tile or a rare mix of extensions that the wheel has no code for."""
    blocks = {"inner_bytes": target.tuning.inner_bytes, "outer_bytes": target.tuning.outer_bytes}
    if asdict(target.tuning) != asdict(default.tuning) | blocks and compiler.obstacle():
        warnings.warn(f"ignoring the profile {target.note}: its tile needs llvmlite", stacklevel=2)
        target = default
    level = replace(target, isa=levels.runnable(target.isa)[0])
    if any(row.on(target).way != row.on(level).way for row in TABLE.values()) and compiler.obstacle():
        return level
    return target


def _read(kind: str, path: Path, **origin: str) -> Target | None:
    try:
        return profiles.read(path, **origin)
    except (OSError, ValueError) as error:
        warnings.warn(f"ignoring the {kind} {path}: {error}", stacklevel=2)
        return None


def check_runnable(target: Target) -> None:
    """Raise UnsupportedError for a target that can run neither in this process nor under QEMU."""
    under_qemu = target.isa.backend.emulated and platform.machine() != target.isa.arch
    if target.isa.arch and not in_process(target) and not under_qemu:
        raise UnsupportedError(
            f"{target} cannot run on this machine, which is {host()}. {host().note}".strip()
        )


def machine(target: Target, way: Way | None = None) -> Machine:
    """Where the target's code runs. Under QEMU, the CPU has only the extensions that `way` can use."""
    check_runnable(target)
    if in_process(target):
        return native()
    emulator = once.module("brgemm.runtime.emulator").emulator  # a board never needs it
    usable = {"v", *way.all_of, *way.any_of} if way else {"v"}
    found: Machine = emulator(target.isa, target.extensions & usable)
    return found
