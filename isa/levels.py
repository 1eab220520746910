"""Levels: the sets of extensions for which kernels are compiled in advance.

A CPU may have more extensions than its target names, in any mix. So a bundle holds a few levels of it,
and a routine is stored again at a higher level only if its code is different there.
"""

from dataclasses import replace

from brgemm.isa.backend import Isa

# Poorest first. On one architecture, each has all that the one before it has.
STEPS = [frozenset(names.split()) for names in ("", "zfhmin zvfhmin", "zvfh", "zvfh zvfbfwma", "avx512vnni")]
OPTIONAL = frozenset().union(*STEPS)


def _includes(isa: Isa, other: Isa) -> bool:
    implied = {"zfhmin", "zvfhmin"} if "zvfh" in isa.extensions else set()
    return other.extensions <= isa.extensions | implied


def _ladder(isa: Isa) -> list[Isa]:
    base = isa.extensions - OPTIONAL
    return [replace(isa, extensions=base | step) for step in STEPS if step <= isa.backend.extensions]


def stored(isa: Isa) -> list[Isa]:
    """The levels in the bundle of a target with this ISA, poorest first."""
    ladder = _ladder(isa)
    return ladder[ladder.index(runnable(isa)[0]) :]


def runnable(isa: Isa) -> list[Isa]:
    """The levels whose code a CPU with this ISA can run, richest first."""
    return [level for level in reversed(_ladder(isa)) if _includes(isa, level)]
