"""`tune`: lets this machine choose its tile and blocks, and saves them as its profile."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from brgemm import files
from brgemm.cli import options, search
from brgemm.cli.info import describe, describe_tuning, emulated
from brgemm.cli.output import progress, require_writable, say
from brgemm.errors import UnsupportedError
from brgemm.isa.targets import Target
from brgemm.jit import compiler, profiles
from brgemm.runtime import selection


def declare(parser: ArgumentParser) -> None:
    options.add(parser, "--target")
    options.seconds(parser, 60, "roughly how long")
    parser.add_argument("--reset", action="store_true", help="remove the profile, and restore the defaults")


def tune(args: Namespace) -> None:
    """Time tiles and blocks on this machine, and save the best as the profile that later runs use."""
    untuned = selection.untuned(selection.requested(args.target))
    path = selection.tuned_path(untuned.name)
    if args.reset:
        print(f"removed {path}" if path.exists() else f"{untuned.name} has no tuned profile")
        path.unlink(missing_ok=True)
        selection.forget()
        return

    target = selection.resolve(args.target)
    _require_tunable(target)
    files.cache_folder().mkdir(0o700, parents=True, exist_ok=True)
    require_writable(path)
    found = search.Search(target, untuned.tuning, args.seconds)
    with progress("tuning", total=search.STEPS, unit="step") as bar:
        for _ in found.steps():
            bar.update()
    profiles.write(path, replace(target, tuning=found.best), cpu=selection.cpu_name())
    selection.forget()

    say(target=describe(target), tried=f"{len(found.tried)} tunings", before=describe_tuning(target.tuning))
    say(after=describe_tuning(found.best) + " (the defaults)" * (found.best == untuned.tuning))
    say(speed=f"{found.over_start:.2f} times that before, {found.over_defaults:.2f} times the defaults'")
    say(saved=str(path))


def _require_tunable(target: Target) -> None:
    if not target.isa.arch:
        raise UnsupportedError(f"there are no kernels to tune for {describe(target)}")
    selection.check_runnable(target)
    if emulated(target):
        raise UnsupportedError(
            f"{target.name} runs under emulation here, where times mean nothing: tune on a board"
        )
    if selection.bundled(target):
        raise UnsupportedError("the bundle's profile would override a tuned one: unset BRGEMM_BUNDLE")
    compiler.llvm()
