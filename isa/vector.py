"""The vector operations that an instruction set must supply. Lane-wise arithmetic is plain IR."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from brgemm.isa import elements
from brgemm.isa.ir import Function, Int, Value


@dataclass(frozen=True)
class Lanes(ABC):
    """One register group of 32-bit lanes, of which the first `length` are active (None: all).

    Loads and stores touch active lanes only. What the other lanes hold is unspecified.
    """

    COLUMNS: ClassVar[int]  # how many vectors `store_columns` takes

    f: Function
    register_lanes: int
    extensions: frozenset[str]
    lmul: int
    length: "Int | None" = None

    @property
    def width(self) -> int:
        return self.register_lanes * self.lmul

    def first(self, length: "Int | None") -> Self:
        return replace(self, length=length)

    def zero(self, element: str) -> Value:
        return self.f.value(0, self.type(element))

    def widen(self, x: Value, source: str, to: str) -> Value:
        return elements.widen(x, source, to)

    def sweep(self, count: Value) -> Iterator[tuple[Value, Self]]:
        """Emit the caller's loop body for whole vectors, then for the rest: (first index, lanes)."""
        done = self.f.variable(0)
        with self.f.loop(count - (self.width - 1), self.width, done) as index:
            yield index, self
        with self.f.when(done < count):
            yield done.get(), self.first(count - done)

    @abstractmethod
    def type(self, element: str) -> str: ...

    @abstractmethod
    def load(self, address: Value, element: str) -> Value: ...

    @abstractmethod
    def store(self, address: Value, x: Value) -> None: ...

    @abstractmethod
    def store_columns(self, address: Value, stride: Int, columns: list[Value]) -> None:
        """Write lane i of each vector side by side at `address + i * stride`."""

    @abstractmethod
    def fma(self, total: Value, a: Value, b: Value, operand: str, *, keep_tail: bool = False) -> Value:
        """`total + a * b` in 32 bits. `a` may be a scalar. With `keep_tail`, inactive lanes keep `total`."""

    @abstractmethod
    def sum(self, x: Value) -> Value:
        """The sum of all lanes, in an order that depends on the width alone."""

    @abstractmethod
    def round(self, x: Value) -> Value:
        """To int32, half to even, whatever rounding mode the caller has set."""

    def prefetch(self, address: Value) -> None:
        self.f.call("void", "@llvm.prefetch", address, "i32 0", "i32 2", "i32 1")
