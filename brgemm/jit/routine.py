"""Routines: frozen values, each of which describes one generated function."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function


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

    @property
    def on_matrix_unit(self) -> bool:
        """Whether its code has that instruction."""
        return False

    def for_matrix_unit(self) -> Self:
        """What takes its place on a thread that has the unit."""
        return self
