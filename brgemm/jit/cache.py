"""Linked kernels: from the bundle, from the disk cache, or else from the compiler.

An entry is a SHA-256 of its name and its blob, then the blob. The name is a digest of the routine, the
instruction set and the generator, so an entry from any other machine or release is simply not found.
"""

import functools
import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from brgemm import files, log
from brgemm.isa.backend import Isa
from brgemm.jit import compiler, linker
from brgemm.jit.routine import Routine

MAX_BYTES = 32 << 20
_usable: set[tuple[Routine, Isa]] = set()


@functools.cache
def generator() -> str:
    """The generator's version: a digest of its source, which nobody can forget to raise."""
    return source_digest(Path(files.__file__).parent)


def source_digest(package: Path) -> str:
    """Covers every Python file under `package`, in symlinked folders too."""
    walk = os.walk(package, followlinks=True)
    paths = sorted(Path(folder, name) for folder, _, names in walk for name in names if name.endswith(".py"))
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


def _private_folder() -> Path:
    """The disk cache. Its entries get run, so it must be a folder that nobody else can write to."""
    folder = files.cache_folder() / "kernels"
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(folder)
    return folder


def _stored(routine: Routine, isa: Isa) -> bytes | None:
    for find in (files.bundle_folder, _private_folder):
        with suppress(OSError):
            if (folder := find()) and (linked := read(folder / entry_name(routine, isa))):
                return linked
    return None


def _keep(name: str, blob: bytes) -> None:
    files.cache_folder().mkdir(0o700, parents=True, exist_ok=True)
    (files.cache_folder() / "kernels").mkdir(0o700, exist_ok=True)
    folder = _private_folder()
    write(folder / name, blob, 0o600)
    total = 0
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime_ns):
        total += entry.stat().st_size
        if total > MAX_BYTES:
            Path(entry).unlink()


def build(routine: Routine, isa: Isa) -> bytes:
    start = time.perf_counter()
    linked = linker.link(compiler.object_file(routine, isa), isa.backend)
    log.info("compiled %s in %.0f ms", routine, 1000 * (time.perf_counter() - start))
    return linked


def blob(routine: Routine, isa: Isa) -> bytes:
    linked = _stored(routine, isa)
    if linked is None:
        linked = build(routine, isa)
        with suppress(OSError):  # with nowhere to write, kernels live in memory only
            _keep(entry_name(routine, isa), linked)
    return linked


def require(routines: Iterable[Routine], isa: Isa) -> None:
    """Raise UnsupportedError unless each routine is stored or could be compiled. Compiles nothing."""
    for routine in routines:
        if (routine, isa) not in _usable:
            if _stored(routine, isa) is None:
                compiler.llvm()
            _usable.add((routine, isa))
