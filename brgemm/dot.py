"""The dot-product micro-kernel, for weights whose IC is contiguous."""

from dataclasses import dataclass

from brgemm.emitter import TILE_PARAMETERS
from brgemm.isa.elements import ELEMENTS, accumulator
from brgemm.isa.ir import Function, Value
from brgemm.isa.targets import Isa
from brgemm.isa.vector import Lanes
from brgemm.routine import Routine, lanes_of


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
        a, c = f.variable(f["a"]), f.variable(f["c"])
        b_rows = [f["b"] + j * f["ldb"] for j in range(self.columns)]
        bias = [(f["init"] + 4 * j).load(ELEMENTS[type].ir) for j in range(self.columns)]

        def load(lanes: Lanes, row: Value, index: Value, element: str) -> Value:
            x = lanes.load(row + index * ELEMENTS[element].size, element)
            return lanes.widen(x, element, self.operand)

        with f.loop(f["groups"]):
            a_rows = [a + i * f["lda"] for i in range(self.rows)]
            sums = [[f.variable(whole.zero(type)) for _ in b_rows] for _ in a_rows]
            for index, lanes in whole.sweep(f["k"]):
                b = [load(lanes, row, index, self.b) for row in b_rows]
                for a_row, totals in zip(a_rows, sums, strict=True):
                    x = load(lanes, a_row, index, self.a)
                    for total, y in zip(totals, b, strict=True):
                        total.set(lanes.fma(total.get(), x, y, self.operand, keep_tail=lanes is not whole))
            for totals in sums:
                for j, total in enumerate(totals):
                    (c + 4 * j).store(whole.sum(total.get()) + bias[j])
                c.set(c + f["ldc"])
            a.set(a + f["a_move"])
        return f
