"""Runs `check`'s exercises in a child process, so that a crash or a hang is a finding like any other."""

import faulthandler
import multiprocessing
import os
import resource
import signal
import time
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from brgemm.cli import info
from brgemm.cli.exercises import Exercise, NotInUseError, Settings
from brgemm.errors import UnsupportedError
from brgemm.isa.capabilities import TABLE
from brgemm.isa.detect import has_vector_unit
from brgemm.isa.targets import Target
from brgemm.runtime import fallbacks, selection
from brgemm.runtime.probe import emulated

PASSED, ON_NUMPY, FELL_BACK, FAILED, NOT_IN_USE = "passed", "on NumPy", "fell back", "failed", "not in use"
PATIENCE = 300  # seconds for one exercise: it may be compiling under emulation
MOST_CRASHES = 10
START = "detection"  # what a child does before its first exercise
REPORT = "please report it, with the output of `brgemm check --json`"
AVOID = f'use impl="numpy" for this meanwhile, and {REPORT}'
CRASH_REMEDIES = {
    signal.SIGILL: "the CPU lacks an instruction that Linux or its identity promised: name a plainer target "
    f"in BRGEMM_TARGET, such as rvv256 or numpy, and {REPORT}",
    signal.SIGBUS: f"a misaligned access is the likely cause: {AVOID}",
    signal.SIGKILL: "the machine may have run out of memory: free some, and check again",
}


@dataclass(frozen=True)
class Finding:
    """`status` is ON_NUMPY where this CPU has no such kernel, and FELL_BACK where it should have run one."""

    name: str
    status: str
    threads: int = 0  # the most that a plan had, where it says
    cause: str = ""
    remedy: str = ""


@dataclass
class Run:
    """What happened on one kind of core."""

    cpus: list[int]
    facts: dict[str, str] = field(default_factory=dict)  # as `info` shows them
    findings: list[Finding] = field(default_factory=list)
    skipped: str = ""  # why some or all of the exercises did not run


def run(exercises: list[Exercise], cpus: Collection[int], settings: Settings) -> Run:
    """After a crash, a new child carries on with the next exercise."""
    result = Run(sorted(cpus))
    if emulated():
        _end_blas_threads()
    for _ in range(MOST_CRASHES):
        _run_child(exercises[len(result.findings) :], settings, result)
        if len(result.findings) == len(exercises) or result.findings[-1].name == START:
            return result
    result.skipped = f"stopped after {MOST_CRASHES} crashes"
    return result


def _end_blas_threads() -> None:
    """OpenBLAS ends its threads at the first fork. Under QEMU that child can inherit a lock, and hang."""
    spare = multiprocessing.get_context("fork").Process(target=os._exit, args=(0,))
    spare.start()
    spare.join()
    time.sleep(0.1)


def _run_child(exercises: list[Exercise], settings: Settings, result: Run) -> None:
    """Add to `result` until the exercises are done or the child has died."""
    context = multiprocessing.get_context("fork")  # a Python under qemu-user cannot start another
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(exercises, settings, result.cpus, theirs))
    child.start()
    theirs.close()
    try:
        for name in (START, *(exercise.name for exercise in exercises)):
            if not ours.poll(PATIENCE):
                result.findings.append(Finding(name, FAILED, cause=f"hung for {PATIENCE} s", remedy=AVOID))
                return
            try:
                message = ours.recv()
            except EOFError:
                child.join()
                result.findings.append(_crash(name, child.exitcode or 0))
                return
            if isinstance(message, dict):
                result.facts = message
            else:
                result.findings.append(message)
                if name == START:
                    return
    finally:
        child.kill()
        child.join()
        ours.close()


def _crash(name: str, status: int) -> Finding:
    if -status not in {*signal.Signals}:
        return Finding(name, FAILED, cause=f"the process ended with status {status}", remedy=AVOID)
    killer = signal.Signals(-status)
    remedy = CRASH_REMEDIES.get(killer, AVOID)
    return Finding(name, FAILED, cause=f"crashed with {killer.name}", remedy=remedy)


def _child(exercises: list[Exercise], settings: Settings, cpus: list[int], parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    try:
        os.sched_setaffinity(0, cpus)
        selection.detect_again()
        with warnings.catch_warnings(record=True) as caught:
            target = selection.resolve(settings["target"])
            selection.check_runnable(target)
            facts = info.facts(settings["target"])
    except Exception as error:
        parent.send(Finding(START, FAILED, cause=str(error), remedy="correct that, and check again"))
        return
    parent.send(facts | {"warning": " ".join(str(x.message) for x in caught)} if caught else facts)
    for exercise in exercises:
        try:
            finding = _attempt(exercise, settings, target)
        except Exception as error:
            finding = Finding(exercise.name, FAILED, cause=f"{type(error).__name__}: {error}", remedy=AVOID)
        parent.send(finding)


def _attempt(exercise: Exercise, settings: Settings, target: Target) -> Finding:
    """On generated code if there is any, and else on NumPy, which must be right too."""
    try:
        return Finding(exercise.name, PASSED, threads=exercise.run({**settings, "impl": "jit"}) or 0)
    except NotInUseError as error:
        return Finding(exercise.name, NOT_IN_USE, cause=str(error))
    except UnsupportedError as error:
        cause, _, remedy = fallbacks.with_remedy(str(error)).rpartition("; ")
    exercise.run({**settings, "target": "numpy", "impl": "numpy"})
    if target.isa.arch:
        avoidable = bool(TABLE[exercise.types].on(target).way)
    else:
        avoidable = bool(target.note) and has_vector_unit(selection.probed())
        cause, _, remedy = (target.note or "the target is numpy").partition("; ")
    return Finding(exercise.name, FELL_BACK if avoidable else ON_NUMPY, cause=cause, remedy=remedy)
