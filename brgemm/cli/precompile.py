"""`precompile`: a bundle of linked kernels, with which a machine needs no llvmlite."""

import json
import operator
import re
import signal
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from brgemm.cli import options
from brgemm.cli.info import describe
from brgemm.cli.output import make_folder, progress, require_writable
from brgemm.errors import ExecutionError, InvalidArgumentError, UnsupportedError
from brgemm.isa.targets import TARGETS, Target
from brgemm.jit import cache, compiler, profiles
from brgemm.primitives import inventory
from brgemm.runtime import cpus, selection

MOST_PROCESSES = 16  # each holds its own LLVM


def declare(parser: ArgumentParser) -> None:
    options.target(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", required=True, help="the bundle's folder")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="one that `tune` saved on any machine")


def precompile(args: Namespace) -> None:
    """Write a bundle of every kernel that a target can need, for use through BRGEMM_BUNDLE."""
    start, target, folder = time.monotonic(), _target(args), args.output
    compiler.llvm()
    profile = folder / selection.BUNDLE_PROFILE
    make_folder(folder)
    require_writable(profile)
    if profile.exists() and not _is_bundle_profile(profile):
        raise InvalidArgumentError(f"{profile} exists and is not a bundle's: choose another folder")

    old = {path for path in folder.iterdir() if _is_entry(path)}
    entries = _fill(folder, target, old)
    profiles.write(profile, target, generator=cache.generator())  # only now is the bundle whole
    for path in old - entries:
        path.unlink()
    selection.forget()

    size = sum(path.stat().st_size for path in entries)
    print(f"target   {describe(target)}")
    print(f"profile  {target.note or 'defaults'}")
    print(f"wrote    {len(entries)} kernels, {size / 2**20:.1f} MiB, in {time.monotonic() - start:.0f} s")
    print(f"use      BRGEMM_BUNDLE={folder.resolve()}")


def _target(args: Namespace) -> Target:
    tuned = selection.resolve(args.target)
    if args.profile:
        try:
            tuned = profiles.read(args.profile)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(f"cannot use the profile {args.profile}: {error}") from error
    # A bundle names its target, so it gets none of this machine's further extensions.
    target = TARGETS[selection.requested(args.target) or tuned.name]
    if not target.isa.arch:
        raise UnsupportedError("the target numpy has no kernels to precompile: name another with --target")
    if (tuned.isa.arch, tuned.vlen) != (target.isa.arch, target.vlen):
        raise InvalidArgumentError(f"the profile {args.profile} is for {tuned.name}, not {target.name}")
    return replace(target, tuning=profiles.check(tuned.tuning, target.isa), note=tuned.note)


def _is_bundle_profile(path: Path) -> bool:
    """Of any release."""
    try:
        return {"format", "target", "generator"} <= {*json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError):
        return False


def _is_entry(path: Path) -> bool:
    """The checksum proves that a file is ours to delete, and that it is whole."""
    if not (re.fullmatch(r"[0-9a-f]{32}\.bin", path.name) and path.is_file()):
        return False
    return cache.read(path) is not None


def _fill(folder: Path, target: Target, present: set[Path]) -> set[Path]:
    """Write the entries that are not present, and return all that the bundle needs."""
    # Processes, since LLVM compiles under one lock. Ctrl-C is this process's to handle.
    pool = ProcessPoolExecutor(
        min(cpus.available(), MOST_PROCESSES),
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
    )
    try:
        listings = inventory.listings(target)
        lists = pool.map(operator.call, listings)
        routines = set().union(*progress("listing", iterable=lists, total=len(listings)))
        entries = {folder / cache.entry_name(routine, target.isa): routine for routine in routines}
        missing = sorted(entries.keys() - present)
        blobs = pool.map(partial(cache.build, isa=target.isa), [entries[path] for path in missing])
        for path, blob in zip(
            missing, progress("compiling", iterable=blobs, total=len(missing)), strict=True
        ):
            cache.write(path, blob)
    except BrokenExecutor as error:
        raise ExecutionError("a compiling process died; run the command again to carry on") from error
    finally:
        pool.shutdown(cancel_futures=True)
    return set(entries)
