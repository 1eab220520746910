"""From a `target=` argument to a target with its tuning, and to the machine that runs it."""

import functools
import os
import platform
import warnings
from dataclasses import replace
from pathlib import Path

from brgemm import files
from brgemm.errors import UnsupportedError, choice
from brgemm.isa.capabilities import TABLE, Capability, Way
from brgemm.isa.detect import Probe, detect
from brgemm.isa.targets import TARGETS, Target
from brgemm.jit import cache, profiles
from brgemm.runtime.machine import Machine
from brgemm.runtime.native import native
from brgemm.runtime.probe import probe

BUNDLE_PROFILE = "profile.json"


@functools.cache
def _probed() -> Probe:
    return probe()


@functools.cache
def host() -> Target:
    """This machine as a target, with `.name`, `.vlen` and `.extensions`. Never raises."""
    return detect(_probed())


def targets() -> list[str]:
    """The names that `target=` takes."""
    return list(TARGETS)


def capabilities(target: str | None = None) -> list[Capability]:
    """Each row of the capability table, with the way that a target takes or the extension that it lacks."""
    return [row.on(resolve(target)) for row in TABLE.values()]


def cpu_name() -> str:
    """What a tuned profile is tied to."""
    found = _probed()
    if found.machine == "riscv64":
        return " ".join(hex(part or 0) for part in found.identity)
    return " ".join(found.field(name) for name in ("model name", "cpu family", "model"))


def tuned_path(name: str) -> Path:
    return files.cache_folder() / f"profile-{name}.json"


def in_process(target: Target) -> bool:
    here = host()
    return (target.isa.arch, target.vlen) == (
        here.isa.arch,
        here.vlen,
    ) and target.extensions <= here.extensions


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
    return folder is not None and target.note == str(folder / BUNDLE_PROFILE)


def untuned(name: str | None) -> Target:
    if name is None:
        return host()
    # A generic name gains no extensions from the host, but does take its cache sizes.
    return replace(host(), isa=TARGETS[name].isa) if name == host().name else TARGETS[name]


@functools.cache
def _resolve(name: str | None, bundle: Path | None, _cache_setting: str | None) -> Target:
    if bundle and (carried := _read("bundle", bundle / BUNDLE_PROFILE, generator=cache.generator())):
        if name == carried.name or (name is None and in_process(carried)):
            return carried
        if name is None and carried.isa.arch == host().isa.arch:
            warnings.warn(f"the bundle {bundle} is for {carried}, but this is {host()}", stacklevel=2)
    target = untuned(name)
    path = tuned_path(target.name)
    if os.path.exists(path) and (tuned := _read("profile", path, target=target.name, cpu=cpu_name())):
        return replace(target, tuning=tuned.tuning, note=tuned.note)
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
    from brgemm.runtime.emulator import emulator  # a board never needs it

    usable = {"v", *way.all_of, *way.any_of} if way else {"v"}
    return emulator(target.isa, target.extensions & usable)
