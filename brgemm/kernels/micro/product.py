"""Products: how one step of a tile loads its two factors, and adds their product to the sums.

The nest and its schedules decide when each of these happens. A new way to multiply is a new class here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, accumulator, widen
from brgemm.isa.formats import FORMATS, Format
from brgemm.isa.ir import Value
from brgemm.isa.vector import Lanes
from brgemm.kernels.micro.parts import ahead

Rows = Callable[[int], Value]  # loads the stored row with that index


@dataclass(frozen=True)
class Product(ABC):
    """A scalar of a times a vector of b. For weights in a block format, see block_products.py."""

    a: str  # an element type
    b: str  # a name in FORMATS
    operand: str  # the element type that is multiplied

    @property
    def format(self) -> Format:
        return FORMATS[self.b]

    @property
    def sums(self) -> str:
        return accumulator(self.operand)

    @property
    def sum_groups(self) -> int:
        """The register groups that one vector of sums takes."""
        return ELEMENTS[self.sums].size // ELEMENTS["float32"].size

    @abstractmethod
    def most_rows(self, isa: Isa, vectors: int, lmul: int) -> int:
        """Of a tile that is `vectors` groups of `lmul` registers wide."""


@dataclass(frozen=True)
class StepProduct(Product):
    """Every step is like every other, and goes straight into the sums."""

    @property
    def depth(self) -> int:
        """The steps along IC that one `accumulate` covers."""
        return 1

    @property
    def row_a_step(self) -> bool:
        """Whether each stored row of b serves one `accumulate`, so that a schedule can load it early."""
        return self.format.steps == self.depth * self.format.rows

    @abstractmethod
    def temporaries(self, isa: Isa) -> int:
        """The register groups that each vector of b takes on its way to a multiply-add."""

    def most_rows(self, isa: Isa, vectors: int, lmul: int) -> int:
        return isa.tile_rows(vectors, lmul, self.temporaries(isa)) // self.sum_groups

    def load_a(self, address: Value) -> Value:
        return widen(address.load(ELEMENTS[self.a].ir), self.a, self.operand)

    def load_b(self, lanes: Lanes, address: Value) -> Value:
        """Part of a stored row, as it is stored."""
        return lanes.load(address, self.format.stored)

    @abstractmethod
    def decode_b(self, lanes: Lanes, row: Rows, count: int) -> Iterator[Value]:
        """The vectors to accumulate over `count` steps. Each is emitted when it is asked for."""

    def accumulate(self, lanes: Lanes, total: Value, a: Value, b: Value) -> Value:
        return lanes.fma(total, a, b, self.operand)


@dataclass(frozen=True)
class Elementwise(StepProduct):
    """b holds one weight an element. Both factors are widened to the operand type, less a zero point."""

    a_zero_point: int = 0
    b_zero_point: int = 0

    def temporaries(self, isa: Isa) -> int:
        if self.b == self.operand:
            return 1
        return 3 if isa.in_order else 2  # as stored, widened, and in order the next step's too

    def load_a(self, address: Value) -> Value:
        x = super().load_a(address)
        return x - self.a_zero_point if self.a_zero_point else x

    def decode_b(self, lanes: Lanes, row: Rows, count: int) -> Iterator[Value]:
        for step in range(count):
            x = lanes.widen(row(step), self.b, self.operand)
            yield x - self.b_zero_point if self.b_zero_point else x


@dataclass(frozen=True)
class HalfWords(StepProduct):
    """b holds two steps of bfloat16 in each word."""

    def temporaries(self, isa: Isa) -> int:
        return 4

    def decode_b(self, lanes: Lanes, row: Rows, count: int) -> Iterator[Value]:
        return half_words(row, count)


def half_words(row: Rows, count: int) -> Iterator[Value]:
    """`count` steps of `bfloat16x2` as float32, with loads and integer work running one step ahead."""
    loaded = cache(row)

    def halves() -> Iterator[Value]:
        for index in range(count // 2):
            word = loaded(index)
            loaded(min(index + 1, count // 2 - 1))  # so that it has arrived when it is needed
            yield word << 16
            yield word & -0x10000

    return (bits.cast("bitcast", "float") for bits in ahead(halves(), 1))


def product_for(a: str, b: str, operand: str) -> StepProduct:
    return (HalfWords if b == "bfloat16x2" else Elementwise)(a, b, operand)
