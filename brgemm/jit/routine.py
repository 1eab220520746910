"""Routines: frozen values, each of which describes one generated function."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass

from brgemm.isa.avx2 import Avx2
from brgemm.isa.ir import Function, Int
from brgemm.isa.rvv import Rvv
from brgemm.isa.targets import Isa
from brgemm.isa.vector import Lanes


@dataclass(frozen=True)
class Frozen:
    """A subclass declares its fields once. Hash, equality, printed form and digest follow from them."""

    @property
    def digest(self) -> str:
        """The same in every process and on every machine."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Routine(Frozen, ABC):
    @abstractmethod
    def emit(self, isa: Isa) -> Function: ...


def lanes_of(f: Function, isa: Isa, lmul: int, length: "Int | None" = None) -> Lanes:
    return (Rvv if isa.arch == "riscv64" else Avx2)(f, isa, lmul, length)


def signature(text: str) -> dict[str, str]:
    """Parameters from their names, in which a star marks a pointer and the rest are int64."""
    return {word.lstrip("*"): "ptr" if word.startswith("*") else "i64" for word in text.split()}
