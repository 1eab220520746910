"""Products of integers that take several steps in one instruction. They are exact: nothing saturates.

src must be packed, since a scalar is read as a whole word, and so needs zeros after its last step.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Value
from brgemm.isa.vector import Lanes
from brgemm.kernels.product import Rows, StepProduct

WORD_BYTES = 4


@dataclass(frozen=True)
class WordDots(StepProduct):
    """A word of a holds two int16 steps, or four uint8 ones, and so does each lane of b.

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
        dot = lanes.dot_pairs if self.depth == 2 else lanes.dot_quads
        return lanes.pinned(dot(total, total.like(a), b))
