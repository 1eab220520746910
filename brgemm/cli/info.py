"""`info`: this machine, and what the library would use on it."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import brgemm
from brgemm import files
from brgemm.cli import options
from brgemm.errors import UnsupportedError
from brgemm.isa.targets import Target, Tuning
from brgemm.jit import cache, compiler
from brgemm.runtime import cpus, probe, selection
from brgemm.runtime.emulator import find_qemu


def declare(parser: ArgumentParser) -> None:
    options.target(parser)


def info(args: Namespace) -> None:
    """Show this machine, the target and profile in use, and the types that have kernels."""
    target, host = selection.resolve(args.target), selection.host()
    lines = {
        "brgemm": f"{brgemm.__version__}, generator {cache.generator()}",
        "host": describe(host),
        "target": f"{describe(target)}; {where(target)}",
        "profile": _profile(target),
        "bundle": _bundle(target),
        "threads": cpus.available(),
        "cache": files.cache_folder(),
        "qemu": _qemu(),
        "llvmlite": _llvmlite(),
    }
    for name, text in lines.items():
        print(f"{name:9}{text}")
    print("", *selection.capabilities(args.target), sep="\n")


def describe(target: Target) -> str:
    if not target.isa.arch:
        return f"{target.name} ({target.note or 'no generated code'})"
    return f"{target.name} ({target.isa.arch}, VLEN {target.vlen}, {' '.join(sorted(target.extensions))})"


def describe_tuning(tuning: Tuning) -> str:
    return " ".join(f"{name}={str(value).lower()}" for name, value in asdict(tuning).items())


def emulated(target: Target | None) -> bool:
    """Whether times mean nothing on this target. None stands for NumPy."""
    return probe.emulated() or bool(target and target.isa.arch and not selection.in_process(target))


def where(target: Target | None) -> str:
    if target and target.isa.arch and not selection.in_process(target):
        try:
            selection.check_runnable(target)
        except UnsupportedError:
            return "cannot run on this machine"
        return "emulated by QEMU"
    return "in this process, which is itself emulated by QEMU" if probe.emulated() else "in this process"


def _profile(target: Target) -> str:
    if not target.isa.arch:
        return "none"
    if selection.bundled(target):
        origin = "the bundle's"
    else:
        origin = (
            f"tuned, from {target.note} (`brgemm tune --reset` removes it)" if target.note else "defaults"
        )
    return f"{origin}\n{'tuning':9}{describe_tuning(target.tuning)}"


def _bundle(target: Target) -> str:
    if not (folder := files.bundle_folder()):
        return "none"
    return f"{folder}, {'in use' if selection.bundled(target) else 'not used for ' + target.name}"


def _qemu() -> str:
    try:
        return find_qemu()
    except UnsupportedError as error:
        return f"none: {error}"


def _llvmlite() -> str:
    try:
        version = compiler.llvm().llvm_version_info
    except UnsupportedError as error:
        return f"none: {error}"
    import llvmlite

    return f"{llvmlite.__version__}, LLVM {'.'.join(map(str, version))}"
