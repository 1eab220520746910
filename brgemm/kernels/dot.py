"""The dot-product micro-kernel, for weights whose IC is contiguous.

Each lane sums every so many terms, and the lanes are added up at the end. So the order of summation differs
from the nest's. It depends on the vector's width alone, and not on the tile.
"""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, accumulator
from brgemm.isa.ir import Function, Value, Variable
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.nest import SUM_BYTES
from brgemm.kernels.schedules import row_pointers
from brgemm.kernels.tile import TileArguments


@dataclass(frozen=True)
class Dot(Routine):
    """`rows` x `columns` dot products, vectorised along IC. `ldb` separates columns, and `init` is a bias."""

    rows: int
    columns: int
    lmul: int
    a: str = "float32"
    b: str = "float32"
    operand: str = "float32"

    def emit(self, isa: Isa) -> Function:
        given = TileArguments()
        f, type = given.f, accumulator(self.operand)
        whole = isa.vector(f, self.lmul)
        f.keep_order = isa.in_order
        with given.each_tile():
            a_rows = row_pointers(given.a, given.lda, self.rows)
            b_rows = row_pointers(given.b, given.ldb, self.columns)
            sums = [[f.variable(whole.zero(type)) for _ in b_rows] for _ in a_rows]
            for _, lanes in whole.sweep(given.k):
                self._step(lanes, a_rows, b_rows, sums)
            totals = [[whole.sum(total.get()) for total in row] for row in sums]
            bias = [(given.init + SUM_BYTES * j).load(ELEMENTS[type].ir) for j in range(self.columns)]
            for c, row in zip(row_pointers(given.c, given.ldc, self.rows), totals, strict=True):
                for j, total in enumerate(row):
                    (c + SUM_BYTES * j).store(total + bias[j])
        return f

    def _step(
        self, lanes: Lanes, a_rows: list[Variable], b_rows: list[Variable], sums: list[list[Variable]]
    ) -> None:
        """One vector along IC. The shorter side stays in registers while the longer one passes by."""
        holds_a = self.rows <= self.columns
        held_rows, held_type = (a_rows, self.a) if holds_a else (b_rows, self.b)
        passing_rows, passing_type = (b_rows, self.b) if holds_a else (a_rows, self.a)

        def load(row: Variable, type: str) -> Value:
            x = lanes.load(row, type)
            row.set(row + lanes.width * ELEMENTS[type].size)
            return x

        def multiply(passing_index: int, passing: Value) -> None:
            for held_index, x in enumerate(held):
                total = sums[held_index][passing_index] if holds_a else sums[passing_index][held_index]
                a, b = (x, passing) if holds_a else (passing, x)
                total.set(lanes.fma(total.get(), a, b, self.operand, keep_tail=lanes.length is not None))

        held = [lanes.widen(load(row, held_type), held_type, self.operand) for row in held_rows]
        ready = lanes.widen(load(passing_rows[0], passing_type), passing_type, self.operand)
        # Each load is issued before the multiply-adds that the previous one made possible.
        for index, row in enumerate(passing_rows[1:]):
            following = load(row, passing_type)
            multiply(index, ready)
            ready = lanes.widen(following, passing_type, self.operand)
        multiply(len(passing_rows) - 1, ready)
