"""What the rest of the library needs from a place where generated code runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

from brgemm import once
from brgemm.arrays import Array
from brgemm.errors import ExecutionError
from brgemm.isa.backend import Isa
from brgemm.jit import cache
from brgemm.jit.routine import Routine

ARGUMENTS = 8  # at most, in a call from Python


def interrupted(activity: str) -> ExecutionError:
    """For a call that a thread makes in the middle of another, where the two cannot both go on."""
    return ExecutionError(f"this call interrupted one that is {activity}: move it out of the signal handler")


class Machine(ABC):
    pool_address: int  # of the pool's control block
    matrix_cpus: frozenset[int] = frozenset()  # those whose matrix unit is in use

    def __init__(self) -> None:
        self._addresses: dict[tuple[Routine, Isa], int] = {}
        self._fetching = False

    def address(self, routine: Routine, isa: Isa) -> int:
        """Where the routine is, once it has been fetched or compiled, and loaded. It is never unloaded."""
        if (routine, isa) not in self._addresses:
            once.locked(lambda: self._fetch(routine, isa))
        return self._addresses[routine, isa]

    def _fetch(self, routine: Routine, isa: Isa) -> None:
        if self._fetching:
            raise interrupted("loading a kernel")
        try:
            self._fetching = True
            if (routine, isa) not in self._addresses:
                self._addresses[routine, isa] = self.load(cache.blob(routine, isa))
        finally:
            self._fetching = False

    def joined(self, other: "Machine") -> "Machine | None":
        """One that can run what either has loaded, if there is one."""
        return self if other is self else None

    @abstractmethod
    def load(self, blob: bytes) -> int: ...

    @abstractmethod
    def mapped(self, arrays: Sequence[Array | None], written: int = 1) -> AbstractContextManager[list[int]]:
        """The arrays' addresses (0 for None), for calls in the block. Only the first few may be `written`."""

    @abstractmethod
    def write(self, address: int, data: bytes) -> None:
        """Fill in part of a mapped array, such as a table of the others' addresses."""

    @abstractmethod
    def call(self, address: int, *arguments: int) -> int: ...

    @abstractmethod
    def start_threads(self, threads: int, isa: Isa) -> None:
        """Grow the pool until it can run `threads` shares at once, counting the caller."""
