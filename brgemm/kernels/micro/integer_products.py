"""Products of integers that take several steps in one instruction. They are exact: nothing saturates.

A scalar is read as a whole word, so src must be packed unless its rows end with one.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, limits
from brgemm.isa.ir import Value
from brgemm.isa.vector import Lanes
from brgemm.kernels.micro.product import Rows, StepProduct

WORD_BYTES = 4


@dataclass(frozen=True)
class WordDots(StepProduct):
    """A word of a holds two int16 steps, or four bytes, and so does each lane of b.

    b is either staged in such words, or has a plain format whose rows are joined in registers.
    """

    @property
    def depth(self) -> int:
        return WORD_BYTES // ELEMENTS[self.operand].size

    def temporaries(self, isa: Isa) -> int:
        # Without an instruction that adds as it multiplies, the products take registers too.
        return 1 if isa.backend.dots_quads(isa.extensions) else 2

    def load_a(self, address: Value) -> Value:
        return address.load("i32")

    def decode_b(self, lanes: Lanes, row: Rows, count: int) -> Iterator[Value]:
        for step in range(0, count, self.depth):
            if self.format.steps == self.depth:
                yield row(step // self.depth)
                continue
            rows = [row(index) if index < count else lanes.zero(self.b) for index in (step, step + 1)]
            yield lanes.join(rows, self.b, self.operand)

    def accumulate(self, lanes: Lanes, total: Value, a: Value, b: Value) -> Value:
        a = total.like(a)
        if self.depth == 2:
            return lanes.pinned(lanes.dot_pairs(total, a, b))
        unsigned, signed = (a, b) if ELEMENTS[self.operand].is_unsigned else (b, a)
        return lanes.pinned(lanes.dot_quads(total, unsigned, signed))


def byte_partner(weights: str) -> str:
    """`dot_quads` multiplies an unsigned byte by a signed one."""
    return "int8" if ELEMENTS[weights].is_unsigned else "uint8"


def shift_between(source: str, operand: str) -> int:
    """What packing adds to a byte, so that it fits the other type."""
    return limits(operand)[0] - limits(source)[0]
