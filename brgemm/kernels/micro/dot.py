"""The dot-product micro-kernel, for weights whose IC is contiguous.

Each lane sums every so many terms, and the lanes are added up at the end. So the order of summation differs
from the nest's. It depends on the vector's width alone, and not on the tile.
"""

from dataclasses import dataclass, replace

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, accumulator
from brgemm.isa.ir import Function, Value, Variable
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.schedules import row_pointers
from brgemm.kernels.micro.tile import TileArguments

# An in-order core waits for the first and last loads of an iteration. With few sums, that is much of it.
FEW_SUMS, UNROLL = 8, 4
WORTH_ALIGNING = 8  # vectors along IC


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
        f = given.f
        type = accumulator(self.operand)
        whole = isa.vector(f, self.lmul)
        f.keep_order = isa.in_order
        with given.each_tile():
            a_rows = row_pointers(given.a, given.lda, self.rows)
            b_rows = row_pointers(given.b, given.ldb, self.columns)
            sums = [[f.variable(whole.zero(type)) for _ in b_rows] for _ in a_rows]
            left = f.variable(given.k)
            if isa.backend.skips_lanes and self.a == self.b == "float32":
                self._aligning_step(given, whole, a_rows, b_rows, sums, left)
            if isa.in_order and self.rows * self.columns <= FEW_SUMS:
                with f.loop(given.k - (UNROLL * whole.width - 1), UNROLL * whole.width):
                    self._steps(whole, a_rows, b_rows, sums, count=UNROLL)
                    left.set(left - UNROLL * whole.width)
            for _, lanes in whole.sweep(left.get()):
                self._steps(lanes, a_rows, b_rows, sums, count=1)
            totals = [[whole.sum(total.get()) for total in row] for row in sums]
            bias = [
                (given.init + ELEMENTS[type].size * j).load(ELEMENTS[type].ir) for j in range(self.columns)
            ]
            for c, row in zip(row_pointers(given.c, given.ldc, self.rows), totals, strict=True):
                for j, total in enumerate(row):
                    (c + ELEMENTS[type].size * j).store(total + bias[j])
        return f

    def _aligning_step(
        self,
        given: TileArguments,
        whole: Lanes,
        a_rows: list[Variable],
        b_rows: list[Variable],
        sums: list[list[Variable]],
        left: Variable,
    ) -> None:
        """A short first step, after which the larger factor is aligned. Lanes rotate, but no bit changes."""
        first, stride = (given.a, given.lda) if self.columns == 1 else (given.b, given.ldb)
        size = ELEMENTS["float32"].size
        within_vector = whole.width * size - 1
        skipped = (first.cast("ptrtoint", "i64") & within_vector) / size
        all_alike = (stride & within_vector).eq(0)
        with given.f.when(skipped.ne(0) & all_alike & (given.k >= WORTH_ALIGNING * whole.width)):
            for row in a_rows + b_rows:
                row.set(row + skipped * -size)
            self._steps(replace(whole, length=whole.width, skipped=skipped), a_rows, b_rows, sums, count=1)
            left.set(left + skipped - whole.width)

    def _steps(
        self,
        lanes: Lanes,
        a_rows: list[Variable],
        b_rows: list[Variable],
        sums: list[list[Variable]],
        *,
        count: int,
    ) -> None:
        """`count` vectors along IC. The shorter side stays in registers while the longer one passes by."""
        holds_a = self.rows <= self.columns
        held_rows, held_type = (a_rows, self.a) if holds_a else (b_rows, self.b)
        passing_rows, passing_type = (b_rows, self.b) if holds_a else (a_rows, self.a)

        def load(row: Variable, type: str) -> Value:
            x = lanes.load(row, type)
            row.set(row + lanes.width * ELEMENTS[type].size)
            return x

        def multiply(held: list[Value], passing_index: int, passing: Value) -> None:
            for held_index, x in enumerate(held):
                total = sums[held_index][passing_index] if holds_a else sums[passing_index][held_index]
                a, b = (x, passing) if holds_a else (passing, x)
                total.set(lanes.fma(total.get(), a, b, self.operand, keep_tail=lanes.length is not None))

        # Each load is issued before the multiply-adds that the previous one made possible.
        waiting: tuple[list[Value], int, Value] | None = None
        for _ in range(count):
            held = []
            for row in held_rows:
                x = load(row, held_type)
                if waiting:
                    multiply(*waiting)
                    waiting = None
                held.append(lanes.widen(x, held_type, self.operand))
            for index, row in enumerate(passing_rows):
                x = load(row, passing_type)
                if waiting:
                    multiply(*waiting)
                waiting = held, index, lanes.widen(x, passing_type, self.operand)
        assert waiting
        multiply(*waiting)
