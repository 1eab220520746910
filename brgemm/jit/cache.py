"""Linked kernels: from the bundle, from the wheel, from the disk cache, or else from the compiler.

An entry is a SHA-256 of its name and its blob, then the blob. The name is a digest of the routine, the
instruction set and the generator, so an entry from any other machine or generator is simply not found.
"""

import functools
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from brgemm import files, log, once
from brgemm.errors import UnsupportedError
from brgemm.isa import levels
from brgemm.isa.backend import Isa
from brgemm.jit import compiler, linker, packaged, profiles
from brgemm.jit.routine import Routine

MAX_BYTES = 32 << 20
TRIMS_A_FILLING = 32  # the folder is trimmed about this often while MAX_BYTES are written to it
# The sources that shape a routine's code, within the package. Plans only choose among routines.
GENERATOR_SOURCES = (
    "isa/**/*.py",
    "kernels/**/*.py",
    "integers.py",
    *(f"jit/{name}.py" for name in ("compiler", "linker", "routine")),
    *(f"runtime/{name}.py" for name in ("guest", "limits", "lookup", "machine", "operands")),
    *(f"runtime/{name}.py" for name in ("pinning", "pool", "script", "shares", "steps")),
)
_usable: set[tuple[Routine, Isa]] = set()


@functools.cache
def generator() -> str:
    """The generator's version: a digest of its source, which nobody can forget to raise."""
    package = Path(files.__file__).parent
    paths = (path for pattern in GENERATOR_SOURCES for path in sorted(package.glob(pattern)))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def entry_name(routine: Routine, isa: Isa) -> str:
    return hashlib.sha256(f"{routine.digest} {isa} {generator()}".encode()).hexdigest()[:32] + ".bin"


def _checksum(path: Path, blob: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + blob).digest()


def write(path: Path, blob: bytes, mode: int = 0o666) -> None:
    with files.replacing(path, mode) as file:
        file.write(_checksum(path, blob) + blob)


def read(path: Path) -> bytes | None:
    """An entry's blob, unless it is damaged."""
    entry = path.read_bytes()
    return entry[32:] if entry[:32] == _checksum(path, entry[32:]) else None


def bundle_entries(folder: Path) -> dict[str, bool]:
    """For each file that is named like an entry, whether it is a whole one."""
    paths = (path for path in folder.iterdir() if re.fullmatch(r"[0-9a-f]{32}\.bin", path.name))
    return {path.name: read(path) is not None for path in paths if path.is_file()}


def _private_folder() -> Path:
    """The disk cache. Its entries get run, so it must be a folder that nobody else can write to."""
    folder = files.cache_folder() / "kernels"
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(folder)
    return folder


def _names(routine: Routine, isa: Isa) -> Iterator[str]:
    """Those under which a bundle or the wheel may have the routine, the best first."""
    return (entry_name(routine, level) for level in levels.runnable(isa))


def _stored(routine: Routine, isa: Isa) -> bytes | None:
    if folder := files.bundle_folder():
        for name in _names(routine, isa):
            with suppress(OSError):
                if linked := read(folder / name):
                    return linked
    with suppress(OSError, packaged.DamageError):
        if linked := _packaged(routine, isa):
            return linked
    with suppress(OSError):
        return read(_private_folder() / entry_name(routine, isa))
    return None


def _packaged(routine: Routine, isa: Isa) -> bytes | None:
    kernels = packaged.kernels()
    return next(filter(None, map(kernels.read, _names(routine, isa))), None) if kernels else None


def _require_compiler(routine: Routine, isa: Isa) -> None:
    """For a routine that is not stored. The error says why it is not, and what to do."""
    if obstacle := compiler.obstacle():
        folder = files.bundle_folder()
        cause, remedy = _bundle_fault(folder, routine, isa) if folder else _wheel_fault(routine, isa)
        raise UnsupportedError(f"{cause}, and {obstacle}; {remedy}")


def _bundle_fault(folder: Path, routine: Routine, isa: Isa) -> tuple[str, str]:
    copy = "copy it again, whole"
    remake = "make a new one with `brgemm precompile`"
    try:
        carried = profiles.read(folder / profiles.IN_BUNDLE, generator=generator())
    except OSError as error:
        return f"the bundle {folder} cannot be read ({error})", f"correct BRGEMM_BUNDLE, or {copy}"
    except ValueError as error:
        return f"the bundle {folder} is damaged or from another release ({error})", f"{copy}, or {remake}"
    if set(levels.stored(carried.isa)).isdisjoint(levels.runnable(isa)):
        return f"the bundle {folder} is for another target, {carried.name}", remake
    if any(os.path.exists(folder / name) for name in _names(routine, isa)):
        return f"the bundle {folder} has truncated or damaged files", copy
    return f"a kernel is missing from the bundle {folder}", f"{copy}, or install llvmlite"


def _wheel_fault(routine: Routine, isa: Isa) -> tuple[str, str]:
    kernels = packaged.kernels()
    reinstall = "install the wheel again, with `pip install --force-reinstall --no-deps`"
    if not kernels:
        others = "or llvmlite, or set BRGEMM_BUNDLE to a folder from `brgemm precompile`"
        return "no kernels came with this installation", f"install the wheel that `ci/wheel` builds, {others}"
    try:
        _packaged(routine, isa)
        damaged = kernels.damaged
    except (OSError, packaged.DamageError):
        damaged = True
    if damaged:
        return f"{packaged.PATH} is truncated or damaged", reinstall
    if kernels.generator != generator():
        return "the installed sources have changed since their kernels were compiled", reinstall
    if not kernels.serves(isa):
        return f"the wheel has no kernels for {isa}", "install llvmlite, or a wheel with every RVV target"
    return "this kernel is not one that the wheel holds", "install llvmlite"


def _keep(name: str, blob: bytes) -> None:
    files.cache_folder().mkdir(0o700, parents=True, exist_ok=True)
    (files.cache_folder() / "kernels").mkdir(0o700, exist_ok=True)
    folder = _private_folder()
    write(folder / name, blob, 0o600)
    # Listing a full folder costs more than a compile. A name is as good as random, so it can say when to.
    if int(name[:16], 16) % (MAX_BYTES // TRIMS_A_FILLING) < len(blob):
        _trim(folder)


def _trim(folder: Path) -> None:
    """Delete the oldest entries beyond MAX_BYTES."""
    total = 0
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime_ns):
        total += entry.stat().st_size
        if total > MAX_BYTES:
            Path(entry).unlink()


def build(routine: Routine, isa: Isa) -> bytes:
    start = time.perf_counter()
    linked = once.locked(
        lambda: linker.link(
            compiler.object_file(routine, isa), isa.backend, on_matrix_unit=routine.on_matrix_unit
        )
    )
    log.info("compiled %s in %.0f ms", routine, 1000 * (time.perf_counter() - start))
    return linked


def blob(routine: Routine, isa: Isa) -> bytes:
    linked = _stored(routine, isa)
    if linked is None:
        _require_compiler(routine, isa)
        linked = build(routine, isa)
        with suppress(OSError):  # with nowhere to write, kernels live in memory only
            _keep(entry_name(routine, isa), linked)
    return linked


def require(routines: Iterable[Routine], isa: Isa) -> None:
    """Raise UnsupportedError unless each routine is stored or could be compiled. Compiles nothing."""
    for routine in routines:
        if (routine, isa) not in _usable:
            if _stored(routine, isa) is None and not compiler.installed():
                _require_compiler(routine, isa)
            _usable.add((routine, isa))
