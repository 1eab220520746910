"""`precompile`: a bundle of linked kernels, with which a machine needs no llvmlite."""

import json
import time
from argparse import ArgumentParser, Namespace
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from brgemm.cli import building, options
from brgemm.cli.info import describe
from brgemm.cli.output import make_folder, require_writable, say
from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.isa.targets import TARGETS, Target
from brgemm.jit import cache, compiler, profiles
from brgemm.runtime import selection


def declare(parser: ArgumentParser) -> None:
    options.add(parser, "--target")
    options.output(parser, "DIR", "the bundle's folder", required=True)
    parser.add_argument("--profile", type=Path, metavar="FILE", help="one that `tune` saved on any machine")


def precompile(args: Namespace) -> None:
    """Write a bundle of every kernel that a target can need, for use through BRGEMM_BUNDLE."""
    start = time.monotonic()
    target = _target(args)
    folder = args.output
    compiler.llvm()
    profile = folder / profiles.IN_BUNDLE
    make_folder(folder)
    require_writable(profile)
    if profile.exists() and not _is_bundle_profile(profile):
        raise InvalidArgumentError(f"{profile} exists and is not a bundle's: choose another folder")

    # The checksum proves that a file is whole, and that it is ours to delete.
    old = {name for name, whole in cache.bundle_entries(folder).items() if whole}
    entries = set()
    with closing(building.entries([target], present=old)) as built:
        for name, blob in built:
            entries.add(name)
            if blob:
                cache.write(folder / name, blob)
    profiles.write(profile, target, generator=cache.generator())  # only now is the bundle whole
    for name in old - entries:
        (folder / name).unlink()
    selection.forget()

    size = sum((folder / name).stat().st_size for name in entries)
    say(target=describe(target), profile=target.note or "defaults")
    say(wrote=f"{len(entries)} kernels, {size / 2**20:.1f} MiB, in {time.monotonic() - start:.0f} s")
    say(use=f"BRGEMM_BUNDLE={folder.resolve()}")


def _target(args: Namespace) -> Target:
    tuned = selection.resolve(args.target)
    if args.profile:
        try:
            tuned = profiles.read(args.profile)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(f"cannot use the profile {args.profile}: {error}") from error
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
