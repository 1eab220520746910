"""`info`: this machine, and what the library would use on it."""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace

import brgemm
from brgemm import files, once
from brgemm.cli import options
from brgemm.cli.output import table
from brgemm.errors import UnsupportedError
from brgemm.isa.targets import TARGETS, Target, Tuning
from brgemm.jit import cache, compiler, packaged
from brgemm.runtime import cpus, job, matrix_unit, probe, selection
from brgemm.runtime.emulator import find_qemu


def declare(parser: ArgumentParser) -> None:
    options.add(parser, "--target")


def info(args: Namespace) -> None:
    """Show this machine, the target and profile in use, and the types that have kernels."""
    print(table(facts(args.target)), end="\n\n")
    obstacle = kernel_obstacle(selection.resolve(args.target))
    for row in selection.capabilities(args.target):
        print(replace(row, way=None, missing="kernels (see above)") if obstacle and row.way else row)


def facts(name: str | None) -> dict[str, str]:
    """Each line above the capability table, for the target of that name."""
    target = selection.resolve(name)
    lines = {
        "brgemm": f"{brgemm.__version__}, generator {cache.generator()}",
        "host": ", and also ".join(map(describe, selection.hosts())),
        "target": f"{describe(target)}; {where(target)}",
        "kernels": _kernels(target),
        "matrix": matrix_unit.state(target) if target.matrix_unit else "",
        "profile": _profile(target),
        "tuning": describe_tuning(target.tuning) if target.isa.arch else "",
        "unused": _unused_profiles(target),
        "bundle": _bundle(target),
        "threads": str(cpus.available()),
        "cache": str(files.cache_folder()),
        "qemu": _qemu(),
        "llvmlite": _llvmlite(),
    }
    return {name: text for name, text in lines.items() if text}


def kernel_obstacle(target: Target) -> str:
    """Why NumPy would do all of this target's work. Empty if it would not."""
    if not target.isa.arch:
        return target.note or "the target is numpy"
    try:
        cache.require(job.ROUTINES, target.isa)
    except UnsupportedError as error:
        return str(error)
    return ""


def describe(target: Target) -> str:
    if not target.isa.arch:
        return f"{target.name} ({target.note or 'no generated code'})"
    return f"{target.name} ({target.isa.arch}, VLEN {target.vlen}, {' '.join(sorted(target.extensions))})"


def describe_tuning(tuning: Tuning) -> str:
    return " ".join(f"{name}={str(value).lower()}" for name, value in asdict(tuning).items())


def emulated(target: Target) -> bool:
    """Whether times mean nothing on this target."""
    return probe.emulated() or bool(target.isa.arch and not selection.in_process(target))


def where(target: Target | None) -> str:
    """Where its code runs. None stands for NumPy."""
    if target and target.isa.arch and not selection.in_process(target):
        try:
            selection.check_runnable(target)
        except UnsupportedError:
            return "cannot run on this machine"
        return "emulated by QEMU"
    return "in this process, which is itself emulated by QEMU" if probe.emulated() else "in this process"


def _kernels(target: Target) -> str:
    if obstacle := kernel_obstacle(target):
        return f"none, so NumPy does the work: {obstacle}"
    wheel = packaged.kernels()
    sources = {
        "the bundle": selection.bundled(target),
        "the wheel": wheel and wheel.serves(target.isa) and wheel.generator == cache.generator(),
        "the compiler": not compiler.obstacle(),
    }
    found = ", then ".join(source for source, present in sources.items() if present)
    return f"from {found or 'the cache alone, so NumPy does any work that is new'}"


def _profile(target: Target) -> str:
    if not target.isa.arch:
        return "none"
    if selection.bundled(target):
        return "the bundle's"
    return f"tuned, from {target.note} (`brgemm tune --reset` removes it)" if target.note else "defaults"


def _unused_profiles(target: Target) -> str:
    """Those that were tuned for a target which runs here."""
    runnable = (name for name, other in TARGETS.items() if selection.in_process(other))
    paths = {name: str(selection.tuned_path(name)) for name in runnable}
    unused = [(name, path) for name, path in paths.items() if os.path.exists(path) and path != target.note]
    return ", and ".join(f"the tuned {name} profile {path} is not in use" for name, path in unused)


def _bundle(target: Target) -> str:
    if not (folder := files.bundle_folder()):
        return "none"
    if not selection.bundled(target):
        return f"{folder}, not used for {target.name}"
    damaged = [*cache.bundle_entries(folder).values()].count(False)
    return f"{folder}, in use" + f", but {damaged} of its files are truncated or damaged" * bool(damaged)


def _qemu() -> str:
    try:
        return find_qemu()
    except UnsupportedError as error:
        return f"none: {error}"


def _llvmlite() -> str:
    if obstacle := compiler.obstacle():
        return f"none: {obstacle}"
    llvm = ".".join(map(str, compiler.llvm().llvm_version_info))
    return f"{once.module('llvmlite').__version__}, LLVM {llvm}"
