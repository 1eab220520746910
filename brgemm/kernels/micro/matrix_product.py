"""The matrix unit's product, and its twin in RVV for threads that cannot have the unit.

Both factors lie in runs of the unit's depth: the rows of a take turns, and so do the columns of b. So `lda`
and `ldb` are not read. The unit reads whole registers of a, and so up to one past a tile's last row.
"""

import math
from dataclasses import dataclass
from typing import Any

from brgemm.integers import ceil_div
from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, widen
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.matrix_unit import BLOCK, PANEL_BLOCKS, Blocks, MatrixUnit
from brgemm.isa.targets import MAX_ROWS, Costs
from brgemm.kernels.micro.nest import SUM_BYTES, Nest, TileShape
from brgemm.kernels.micro.product import Product
from brgemm.kernels.micro.schedules import Frame, Schedule

RUNS_AN_ITERATION = 8  # on the unit. In RVV, one run is long enough


@dataclass(frozen=True)
class MatrixProduct(Product):
    """Bytes as they are. A plan has the twin, which runs anywhere. `Tile.for_matrix_unit` gives the other."""

    on_unit: bool = False

    def most_rows(self, isa: Isa, vectors: int, lmul: int) -> int:
        return MAX_ROWS

    def step_cost(self, isa: Isa, costs: Costs, rows: float) -> float:
        """Cycles on the unit, whose loads and multiply-adds do not overlap."""
        blocks = math.ceil(rows * self.format.steps / (isa.vlen // 8))
        return (blocks * PANEL_BLOCKS + (blocks + PANEL_BLOCKS) * costs.load) / self.format.steps


def matrix_tile(unit: MatrixUnit, isa: Isa, src: str, weights: str) -> TileShape:
    """The tallest. It serves a narrow last panel too, which is padded."""
    product = MatrixProduct(src, unit.format(weights), operand=src)
    return TileShape(MAX_ROWS, 1, unit.panel // isa.lanes, 1, unit.depth, product, ragged=True)


class ByRuns(Schedule[MatrixProduct]):
    def __init__(self, product: MatrixProduct, frame: Frame) -> None:
        super().__init__(product, frame)
        self.depth = product.format.steps
        self.blocks = Blocks(self.f, frame.isa, self.depth)
        self.b_pointer = self.f.variable(self.factors.b)

    def iteration(self, count: int) -> None:
        for _ in range(0, count, self.depth):
            (self._on_unit if self.product.on_unit else self._in_vectors)()
        self.left.set(self.left - count)

    def _move_on(self) -> None:
        self.a_pointers[0].set(self.a_pointers[0] + self.factors.a_run)
        self.b_pointer.set(self.b_pointer + PANEL_BLOCKS * self.blocks.register_bytes)

    def _on_unit(self) -> None:
        columns = self.blocks.factors(self.b_pointer.get(), PANEL_BLOCKS)
        rows = self.blocks.factors(self.a_pointers[0].get(), len(self.sums))
        self._move_on()
        types = self.product.a, self.product.format.in_words
        for a, sums in zip(rows, self.sums, strict=True):
            for b, total in zip(columns, sums, strict=True):
                total.set(self.blocks.multiply_add(total.get(), a, b, types))

    def _in_vectors(self) -> None:
        """A strided load brings two steps of b. Each scalar of a is loaded a step before it is used."""
        f = self.f
        lanes = self.frame.lanes[0]
        shift = "lshr" if ELEMENTS[self.product.format.in_words].is_unsigned else "ashr"

        def load_a(row: int, step: int) -> Value:
            return widen((self.a_pointers[0] + (row * self.depth + step)).load("i8"), self.product.a, "int16")

        scalars = [load_a(row, 0) for row in range(len(self.sums))]
        for step in range(self.depth):
            if step % 2 == 0:
                pair = lanes.load_strided(self.b_pointer + step, f.value(self.depth), "int16")
            high = pair if step % 2 else pair << 8
            b = f.emit(high.type, f"{shift} {high}, {high.like(8).name}")
            for row, (total,) in enumerate(self.sums):
                total.set(lanes.fma(total.get(), scalars[row], b, "int16"))
                if step + 1 < self.depth:
                    scalars[row] = load_a(row, step + 1)
        self._move_on()


class TwinNest(Nest):
    def _schedule(self, frame: Frame) -> Schedule[Any]:
        assert isinstance(self.shape.product, MatrixProduct)
        return ByRuns(self.shape.product, frame)


class UnitNest(TwinNest):
    """Its sums are square blocks, which `load` must start. In memory they lie in rows, as usual."""

    def __init__(self, f: Function, isa: Isa, shape: TileShape, columns: Int) -> None:
        super().__init__(f, isa, shape, columns)
        self.blocks = Blocks(f, isa, shape.product.format.steps)
        self.short_run = 2 * self.blocks.depth
        self.side = side = self.blocks.side
        unset = Value(f, BLOCK, "poison")
        self.sums = [
            [f.variable(unset) for _ in range(PANEL_BLOCKS)] for _ in range(ceil_div(shape.rows, side))
        ]
        self.widths = [f.min(f.max(f.value(columns) - j * side, 0), side) for j in range(PANEL_BLOCKS)]

    def _rows(self, address: Value, stride: Int, column: int) -> list[list[Value]]:
        """The address of each row, block by block, in one column of blocks."""
        rows = [address + column * self.side * SUM_BYTES]
        while len(rows) < self.shape.rows:
            rows.append(rows[-1] + stride)
        return [rows[first : first + self.side] for first in range(0, len(rows), self.side)]

    def load(self, address: Value, stride: Int) -> None:
        is_bias = self.f.value(stride).eq(0)
        with self.f.when(is_bias):
            for j, width in enumerate(self.widths):
                block = self.blocks.load_sums(self._rows(address, 0, j)[0], width)
                for sums in self.sums:
                    sums[j].set(block)
        with self.f.when(is_bias.eq(0)):
            for j, width in enumerate(self.widths):
                for sums, rows in zip(self.sums, self._rows(address, stride, j), strict=True):
                    sums[j].set(self.blocks.load_sums(rows, width))

    def store(self, address: Value, stride: Int) -> None:
        for j, width in enumerate(self.widths):
            place = address + j * self.side * SUM_BYTES
            for first, sums in zip(range(0, self.shape.rows, self.side), self.sums, strict=True):
                for row in self.blocks.rows_of(sums[j].get(), min(self.side, self.shape.rows - first)):
                    self.blocks.store_row(place, row, width)
                    place = place + stride
