"""What the library needs to know of an architecture. A back end is the only code that knows one."""

from dataclasses import dataclass
from typing import ClassVar

from brgemm.errors import ExecutionError
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.vector import Lanes


@dataclass(frozen=True)
class Relocation:
    """A word of code that refers to a constant. `place` and `goal` are offsets in the linked blob."""

    kind: int
    place: int
    goal: int


@dataclass(frozen=True)
class Backend:
    """A subclass gives its architecture's facts. This class itself stands for having no generated code."""

    arch: ClassVar[str] = ""  # as Linux and LLVM name it
    extensions: ClassVar[frozenset[str]] = frozenset()  # those that the capability table may ask for
    vector: ClassVar[type[Lanes]]
    registers: ClassVar[int] = 16
    lmuls: ClassVar[tuple[int, ...]] = (1,)  # the sizes of register group that kernels use
    broadcast_registers: ClassVar[int] = 0  # taken by the element of src that multiplies a vector
    free_tails: ClassVar[bool] = False  # a vector costs no more for ending at a run-time length
    memory_operands: ClassVar[bool] = False  # a multiply-add can read its vector from memory
    skips_lanes: ClassVar[bool] = False  # to align loads. `Lanes.sum` must not mind if the lanes are rotated
    hand_scheduled: ClassVar[bool] = False  # LLVM must keep the order in which a tile is emitted
    prefetches: ClassVar[bool] = False  # by default
    dots_pairs: ClassVar[bool] = False  # it has `Lanes.dot_pairs`
    emulated: ClassVar[bool] = False  # other machines run its code under QEMU
    positive_nans: ClassVar[bool] = False  # arithmetic gives no NaN with its sign set
    first_slice: ClassVar[int] = 0  # multiply-adds that a thread may do before Python looks for Ctrl-C
    idle_yields: ClassVar[int] = 300  # before a worker sleeps: enough to span Python between two layers
    futex: ClassVar[int] = 0  # Linux's numbers for the system calls that the pool makes
    sched_yield: ClassVar[int] = 0
    sched_getaffinity: ClassVar[int] = 0

    def running_vlen(self, f: Function, vlen: int) -> Value:
        """The VLEN of the core that is running code which was made for `vlen`."""
        return f.value(vlen)

    def tile_shape(self, vlen: int, *, in_order: bool) -> tuple[int, int]:
        """The LMUL of the default tile, and its width in register groups."""
        return 1, 2

    def dots_quads(self, extensions: frozenset[str]) -> bool:
        """Whether a CPU with those extensions has `Lanes.dot_quads`."""
        return False

    def llvm_options(self, vlen: int, extensions: frozenset[str]) -> dict[str, str]:
        """The arguments of llvmlite's `create_target_machine` that depend on the architecture."""
        raise NotImplementedError

    def relocate(self, word: int, relocation: Relocation, distances: dict[int, int]) -> int:
        """`word` with its reference filled in. `distances` has `goal - place` for each relocation."""
        raise ExecutionError(f"generated code needs relocation {relocation.kind}, which the linker lacks")


@dataclass(frozen=True)
class Isa:
    """All that the generated code depends on."""

    backend: Backend
    vlen: int
    extensions: frozenset[str]
    in_order: bool = False
    schedule: str = "generic"  # LLVM's scheduling model

    @property
    def arch(self) -> str:
        """Empty where there is no generated code."""
        return self.backend.arch

    @property
    def registers(self) -> int:
        return self.backend.registers

    @property
    def lmuls(self) -> tuple[int, ...]:
        return self.backend.lmuls

    @property
    def lanes(self) -> int:
        """32-bit elements in one register."""
        return self.vlen // 32

    def vector(self, f: Function, lmul: int, length: "Int | None" = None) -> Lanes:
        """Operations on groups of `lmul` registers, whose first `length` lanes are active (None: all)."""
        return self.backend.vector(f, self.lanes, self.extensions, lmul, length)

    def suits_core(self, f: Function) -> Value:
        """False after a thread has been moved to a core with another VLEN, as it can be on a K3."""
        return self.backend.running_vlen(f, self.vlen).eq(self.vlen)

    def accept_longer_vectors(self, f: Function) -> None:
        """For a function that runs outside any job: make it right on a longer VLEN, and trap on a shorter."""
        f.any_vlen = True
        with f.when(self.backend.running_vlen(f, self.vlen) < self.vlen):
            f.call("void", "@llvm.trap")

    def least_lmul(self, count: int) -> int:
        """The smallest register group that holds `count` lanes, or else the largest."""
        return next((lmul for lmul in self.lmuls if count <= lmul * self.lanes), self.lmuls[-1])

    def tile_rows(self, vectors: int, lmul: int, temporaries: int = 1) -> int:
        """The most rows that fit in the registers, if each vector of weights needs that many groups."""
        # An in-order core loads the next weights while these are in use.
        for_weights = max(vectors * temporaries, 2 if self.in_order else 0)
        for_sums = self.registers // lmul - for_weights - self.backend.broadcast_registers
        return for_sums // vectors

    def __str__(self) -> str:
        order = "in-order" if self.in_order else "out-of-order"
        return " ".join([self.arch, str(self.vlen), *sorted(self.extensions), self.schedule, order])
