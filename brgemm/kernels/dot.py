"""The dot-product micro-kernel, for weights whose IC is contiguous."""

from dataclasses import dataclass

from brgemm.isa.elements import ELEMENTS, accumulator
from brgemm.isa.ir import Function, Value, Variable
from brgemm.isa.targets import Isa
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine, lanes_of
from brgemm.kernels.nest import TILE_PARAMETERS, row_pointers, tiles


@dataclass(frozen=True)
class Dot(Routine):
    """`rows` x `columns` dot products, vectorised along IC. Takes a `Tile`'s arguments."""

    rows: int
    columns: int
    lmul: int
    a: str = "float32"
    b: str = "float32"
    operand: str = "float32"

    def emit(self, isa: Isa) -> Function:
        f = Function(TILE_PARAMETERS)
        whole, type = lanes_of(f, isa, self.lmul), accumulator(self.operand)
        f.keep_order = isa.in_order
        for at in tiles(f):
            a_rows, b_rows = (
                row_pointers(at["a"], f["lda"], self.rows),
                row_pointers(at["b"], f["ldb"], self.columns),
            )
            sums = [[f.variable(whole.zero(type)) for _ in b_rows] for _ in a_rows]
            for _, lanes in whole.sweep(f["k"]):
                self._step(lanes, a_rows, b_rows, sums)
            totals = [[whole.sum(total.get()) for total in row] for row in sums]
            bias = [(at["init"] + 4 * j).load(ELEMENTS[type].ir) for j in range(self.columns)]
            for c, row in zip(row_pointers(at["c"], f["ldc"], self.rows), totals, strict=True):
                for j, total in enumerate(row):
                    (c + 4 * j).store(total + bias[j])
        return f

    def _step(
        self, lanes: Lanes, a_rows: list[Variable], b_rows: list[Variable], sums: list[list[Variable]]
    ) -> None:
        """Each load is issued before the multiply-adds that the previous one made possible."""
        a: list[Value] = []
        b: list[Value] = []
        ready: list[tuple[int, int]] = []

        def multiply() -> None:
            for i, j in ready:
                total = sums[i][j]
                total.set(
                    lanes.fma(total.get(), a[i], b[j], self.operand, keep_tail=lanes.length is not None)
                )

        # The shorter side first: it stays in registers while the longer one passes by.
        sides = sorted([(a, a_rows, self.a), (b, b_rows, self.b)], key=lambda side: len(side[1]))
        for loaded, rows, element in sides:
            for row in rows:
                x = lanes.load(row, element)
                row.set(row + lanes.width * ELEMENTS[element].size)
                multiply()
                loaded.append(lanes.widen(x, element, self.operand))
                ready = [
                    (i, j)
                    for i in range(len(a))
                    for j in range(len(b))
                    if (i if loaded is a else j) == len(loaded) - 1
                ]
        multiply()
