"""The vector operations that an instruction set must supply. Lane-wise arithmetic is plain IR."""

import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from brgemm.isa import elements
from brgemm.isa.ir import Function, Int, Value, retyped

SRC_PEAK = 127  # the largest size of a level of rounded src


@dataclass(frozen=True)
class Lanes(ABC):
    """One register group of 32-bit lanes, of which the first `length` are active (None: all).

    Loads and stores touch active lanes only. What the other lanes hold is unspecified.
    """

    COLUMNS: ClassVar[int]  # how many vectors `store_columns` takes
    DOT: ClassVar[builtins.type["ByteDot"]]  # in this class, `type` is a method
    CONSTANTS: ClassVar[Mapping[str, tuple[float, str]]] = {}  # scalars that decoders need, and their types
    CODED_ORIGIN: ClassVar[float] = 0
    CODED_UNIT: ClassVar[float] = 1

    f: Function
    register_lanes: int
    extensions: frozenset[str]
    lmul: int
    length: "Int | None" = None
    skipped: Value | None = None  # leading lanes that are not active after all: see `Backend.skips_lanes`
    held: tuple[tuple[str, Value], ...] = ()  # see `holding_constants`

    @property
    def width(self) -> int:
        return self.register_lanes * self.lmul

    def first(self, length: "Int | None") -> Self:
        return replace(self, length=length)

    def holding_constants(self) -> Self:
        """With CONSTANTS in registers from now on. In a hand-scheduled loop LLVM makes one at each use."""
        f = self.f
        held = (
            (name, f.emit(type, f"freeze {f.value(x, type)}")) for name, (x, type) in self.CONSTANTS.items()
        )
        return replace(self, held=tuple(held))

    def constant(self, name: str) -> Value:
        return dict(self.held)[name] if self.held else self.f.value(*self.CONSTANTS[name])

    def zero(self, element: str) -> Value:
        return self.f.value(0, self.type(element))

    def widen(self, x: Value, source: str, to: str) -> Value:
        return elements.widen(x, source, to)

    def widen_finite_half(self, x: Value) -> Value:
        """float16, given as its bits, to float32. It needs no extension."""
        return self.widen(x.cast("bitcast", "half"), "float16", "float32")

    def half_times_byte(self, half: Value, byte: Value) -> Value:
        """The exact product of a finite float16, given as its bits, and an int8."""
        return self.widen_finite_half(half) * byte.cast("sitofp", "float")

    def load_levels(self, address: Value, element: str) -> Value:
        """An int8 or a uint8 for each lane, in the type in which bit operations cost least."""
        return self.widen(self.load(address, element), element, "int32")

    def coding_stages(self) -> list[Callable[[Value], Value]]:
        """From what `load_levels` gave to the float32 `CODED_ORIGIN + level * CODED_UNIT`."""
        return [lambda x: x.cast("sitofp", "float")]

    def sweep(self, count: Value) -> Iterator[tuple[Value, Self]]:
        """Emit the caller's loop body for whole vectors, then for the rest: (first index, lanes)."""
        done = self.f.variable(0)
        with self.f.loop(count - (self.width - 1), self.width, done) as index:
            yield index, self
        with self.f.when(done < count):
            yield done.get(), self.first(count - done)

    def tapering_sweep(self, count: Value) -> Iterator[tuple[Value, Self]]:
        """Like `sweep`, but a short rest gets half the registers, since cost follows LMUL."""
        for index, lanes in self.sweep(count):
            if lanes is self or self.lmul < 4:
                yield index, lanes
                continue
            with self.f.when(count - index > self.width // 2):
                yield index, lanes
            with self.f.when(count - index < self.width // 2 + 1):
                yield index, replace(self, lmul=self.lmul // 2).first(count - index)

    def gather(self, address: Value, offsets: Value, element: str) -> Value:
        """The elements so many bytes from `address`. Every lane is read, active or not."""
        f = self.f
        places = f.emit(retyped(offsets.type, "ptr"), f"getelementptr i8, {address}, {offsets}")
        aligned = f"{places.type} align {elements.ELEMENTS[element].size} {places.name}"
        type = self.type(element)
        return f.call(type, "@llvm.masked.gather", aligned, f.value(1, retyped(type, "i1")), f"{type} poison")

    @abstractmethod
    def type(self, element: str) -> str: ...

    @abstractmethod
    def load(self, address: Value, element: str) -> Value: ...

    @abstractmethod
    def store(self, address: Value, x: Value) -> None: ...

    @abstractmethod
    def load_strided(self, address: Value, stride: Value, element: str) -> Value:
        """Lane i is at `address + i * stride`. It takes several times as long as `load`."""

    @abstractmethod
    def load_indexed(self, table: Value, indices: Value) -> Value:
        """For each uint8 of `indices`, the byte at that place among the table's 256."""

    @abstractmethod
    def store_strided(self, address: Value, stride: Value, x: Value) -> None: ...

    @abstractmethod
    def store_columns(self, address: Value, stride: Int, columns: list[Value]) -> None:
        """Write lane i of each vector side by side at `address + i * stride`."""

    @abstractmethod
    def fma(self, total: Value, a: Value, b: Value, operand: str, *, keep_tail: bool = False) -> Value:
        """`total + a * b`, in the operand's accumulator. `a` may be a scalar.

        With `keep_tail`, inactive lanes keep `total`.
        """

    @abstractmethod
    def sum(self, x: Value) -> Value:
        """In an order that depends on the width alone. Only vectors of 32 lanes or more may have a length."""

    @abstractmethod
    def largest(self, x: Value) -> Value:
        """Of int32 lanes. As for `sum`, only a long vector may have a length."""

    @abstractmethod
    def table(self, entries: Sequence[int]) -> Callable[[Value], Value]:
        """Gives a function that replaces each nibble from `load_levels` or `DOT.load` by one of 16 int8."""

    @abstractmethod
    def round(self, x: Value) -> Value:
        """To int32, half to even, whatever rounding mode the caller has set."""

    def round_within(self, x: Value, low: Value, high: Value) -> Value:
        """Like `round`, to int16 or wider, after limiting x to whole numbers that fit. NaN goes to `low`."""
        x = self.f.where(x > low, x, low)
        return self.round(self.f.where(x < high, x, high))

    # For a back end that sets `dots_pairs` or `dots_quads`.
    def reinterpreted(self, x: Value, element: str) -> Value:
        """The bits of a whole register as a vector of that IR type."""
        raise NotImplementedError

    def pinned(self, x: Value) -> Value:
        """`x`, computed before anything that follows. LLVM would put off integer sums until they spill."""
        raise NotImplementedError

    def join(self, rows: list[Value], source: str, to: str) -> Value:
        """int32 lanes, each of which holds the same lane of every row, widened to the type `to`."""
        raise NotImplementedError

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value:
        """Adds to each lane the products of its two int16 in `a` and in `b`."""
        raise NotImplementedError

    def dot_quads(self, total: Value, unsigned: Value, signed: Value) -> Value:
        """Adds to each lane the products of its four uint8 and its four int8."""
        raise NotImplementedError

    def prefetch(self, address: Value) -> None:
        self.f.call("void", "@llvm.prefetch", address, "i32 0", "i32 2", "i32 1")


class ByteDot(ABC):
    """One vector of exact sums of int8 src times levels of `bits` bits. The class holds a back end's way.

    Levels come as a block format stores them: signed if they have 8 bits, and otherwise unsigned. The sums
    begin at `start`, an int32 that takes the centre off unsigned ones. At most 32 steps are summed.
    `alongside` is the number of such vectors, this one included, that take each step in turn.
    """

    DEPTH: ClassVar[int]  # steps in each `add`, and so bytes of a column in each lane
    ROWS_IN_TURN: ClassVar[bool] = True  # all of a tile's rows take each step in turn, if registers allow

    def __init__(self, lanes: Lanes, bits: int, start: Value | None, alongside: int) -> None:
        self.lanes = lanes
        self.bits = bits
        self.start = start

    @staticmethod
    @abstractmethod
    def most_rows(bits: int, lmul: int) -> int:
        """Of a tile that is one vector wide."""

    @staticmethod
    def centre(bits: int, extensions: frozenset[str]) -> int:
        """What has been added to each level when it is multiplied. If nothing, there is no `start`."""
        return 2 ** (bits - 1) if bits < 8 else 0

    @classmethod
    def rows_a_load(cls, lanes: Lanes, panel: int) -> int:
        """How many vectors to load at once from a panel of that many columns."""
        return 1

    @classmethod
    @abstractmethod
    def load(cls, lanes: Lanes, address: Value, rows: int) -> list[Value]:
        """That many vectors, which lie one after another, of DEPTH bytes for each lane."""

    @classmethod
    def nibbles(cls, lanes: Lanes, rows: Iterator[Value], alongside: int) -> Iterator[Value]:
        """The high nibbles of each vector of bytes, and then the low ones."""
        for row in rows:
            yield row >> 4
            yield row & 15

    @property
    def int16_terms(self) -> int:
        """How many products always fit int16."""
        largest_level = 128 if self.bits == 8 else (1 << self.bits) - 1
        return elements.limits("int16")[1] // (SRC_PEAK * largest_level)

    @abstractmethod
    def add(self, src: Value, levels: Value) -> None:
        """`src` is a scalar of DEPTH bytes."""

    @abstractmethod
    def settle(self) -> None:
        """Called when all rows have taken a step. It widens what might overflow with another."""

    @abstractmethod
    def result(self) -> Value:
        """As float32."""
