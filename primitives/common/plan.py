"""What every operation's plan has, and the one rule for how many threads pay."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from brgemm.integers import round_up
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.runtime.job import Work

Loader: TypeAlias = Callable[[Routine | None], int]  # gives a routine's address, or 0 for None


def threads_worth(cycles: float, target: Target) -> int:
    """How many threads pay, for work that would take one thread so many cycles."""
    return max(1, int(cycles / target.costs.thread))


def least_cycles(threads: int, target: Target) -> float:
    """The inverse of `threads_worth`."""
    return threads * target.costs.thread


def vector_cycles(multiply_adds: float, target: Target) -> float:
    """At the core's peak."""
    return multiply_adds * target.costs.fma / target.isa.lanes


def size_class(size: int, per_octave: int) -> range:
    """The sizes that share a plan with this one. `per_octave` is a power of two."""
    step = max(1, 2 ** (size - 1).bit_length() // (2 * per_octave))
    top = round_up(size, step)
    return range(top - step + 1, top + 1)


class JobPlan(ABC):
    """How generated code runs a problem. Making one compiles nothing."""

    @property
    @abstractmethod
    def work(self) -> Work: ...

    @abstractmethod
    def parameters(self, load: Loader) -> bytes:
        """The record that the driver reads."""

    @property
    def called(self) -> list[Routine]:
        """The routines whose addresses are in that record."""
        asked = []

        def note(routine: Routine | None) -> int:
            asked.append(routine)
            return 0

        self.parameters(note)
        return [routine for routine in asked if routine]

    @property
    def details(self) -> dict[str, str]:
        """Lines for an explanation."""
        return {}

    @property
    def routines(self) -> list[Routine]:
        """All that the job loads."""
        work = self.work
        called = self.called
        on_unit = [routine.for_matrix_unit() for routine in called if work.matrix_unit]
        return [*called, *on_unit, *work.routines]


@dataclass(frozen=True)
class PlainPlan(JobPlan):
    """For a driver that calls nothing else."""

    planned: Work
    record: bytes = b""

    @property
    def work(self) -> Work:
        return self.planned

    def parameters(self, load: Loader) -> bytes:
        return self.record


@dataclass(frozen=True)
class Explanation:
    """How an operation would run. Printing it shows the tile and the blocks too.

    Attributes:
        problem: The sizes and types, in words.
        impl: "jit" or "numpy".
        target: The target's name.
        threads: How many would work.
        scratch: The bytes that each of them would use.
        reason: Why NumPy would do the work. Empty if it would not.
    """

    problem: str
    impl: str
    target: str
    threads: int = 1
    scratch: int = 0
    reason: str = ""
    details: dict[str, str] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        lines = {"problem": self.problem, "impl": self.impl, "target": self.target, **self.details}
        if self.reason:
            lines["reason"] = self.reason
        else:
            lines |= {"threads": str(self.threads), "scratch": f"{self.scratch:,} bytes a thread"}
        return "\n".join(f"{name:9}{text}" for name, text in lines.items())
