"""The one loop nest: sums += a @ b, for a tile of sums that stay in registers.

    for each run of `unroll` steps along k, then of 4, then of 1      `Nest.multiply`
      for each step                                                   a schedule, in schedules.py
        load a vector of b for each column of the tile                a product, in product.py
        for each row: load a scalar of a, and accumulate

Each sum takes its terms in order, so the tile's shape and the schedule cannot change its bits.
"""

from dataclasses import dataclass, replace
from typing import Any

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, element
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.vector import Lanes
from brgemm.kernels.micro.block_products import PartProduct
from brgemm.kernels.micro.product import Product, StepProduct
from brgemm.kernels.micro.schedules import AsNeeded, ByParts, Factors, Frame, Prefetcher, Schedule, StepAhead

SUM_BYTES = 4  # but for those of int16 src


@dataclass(frozen=True)
class TileShape:
    """The sums that a nest keeps in registers: `rows` by `vectors` groups of `lmul` registers."""

    rows: int
    vectors: int
    lmul: int
    panel: int  # vectors in one panel of b; further ones are in the next panel
    unroll: int  # steps in an iteration of the main loop
    product: Product
    ragged: bool = False  # the last vector ends at a column that is given at run time


def edge(shape: TileShape, isa: Isa, columns: int) -> TileShape:
    """The tile for the last few columns. Cost follows LMUL, not vl, so it gets the least that will do."""
    lmul = min(isa.least_lmul(columns), shape.lmul)
    vectors, rest = divmod(columns, lmul * isa.lanes)
    # Where a ragged end is free, one kernel serves both cases.
    return replace(
        shape, vectors=vectors + bool(rest), lmul=lmul, ragged=bool(rest) or isa.backend.free_tails
    )


class Nest:
    """A tile of sums over `columns` columns. They start at zero, and stay in registers until `store`."""

    short_run = 4  # steps in the loop that follows the unrolled one

    def __init__(self, f: Function, isa: Isa, shape: TileShape, columns: Int) -> None:
        self.f = f
        self.isa = isa
        self.shape = shape
        self.type = shape.product.sums
        whole = isa.vector(f, shape.lmul)
        last = whole.first(columns - (shape.vectors - 1) * whole.width) if shape.ragged else whole
        self.lanes: list[Lanes] = [whole] * (shape.vectors - 1) + [last]
        self.sums = [[f.variable(whole.zero(self.type)) for _ in self.lanes] for _ in range(shape.rows)]
        f.keep_order = isa.backend.hand_scheduled

    def load(self, address: Value, stride: Int) -> None:
        """Start the sums from a matrix whose rows are `stride` bytes apart."""
        for row in self.sums:
            for j, (total, lanes) in enumerate(zip(row, self.lanes, strict=True)):
                total.set(lanes.load(address + ELEMENTS[self.type].size * j * lanes.width, self.type))
            address = address + stride

    def store(self, address: Value, stride: Int) -> None:
        for row in self.sums:
            for j, (total, lanes) in enumerate(zip(row, self.lanes, strict=True)):
                lanes.store(address + ELEMENTS[self.type].size * j * lanes.width, total.get())
            address = address + stride

    def multiply(self, factors: Factors, k: Int, prefetcher: Prefetcher | None = None) -> None:
        """Add one product over k >= 1 steps. Unless b is staged, k must be whole blocks of its format."""
        f, shape = self.f, self.shape
        block = shape.product.format.steps
        is_padded = element(shape.product.format.in_words).is_integer
        left = f.variable((k + (block - 1)) & -block if is_padded else k)
        frame = Frame(self.isa, self.sums, self.lanes, shape.panel, shape.unroll, factors, left, prefetcher)
        schedule = self._schedule(frame)
        counts = sorted({max(count, block) for count in (shape.unroll, self.short_run, 1)}, reverse=True)
        with f.block() as stop_if:
            for count in counts:
                if isinstance(k, int):  # a loop that a known k never enters is left out
                    iterations, k = divmod(k, count)
                    if not iterations:
                        continue
                again = f.variable(left >= count)
                with f.repeat(again):
                    schedule.iteration(count)
                    again.set(left >= count)
                if count == shape.unroll:  # blocks along k are mostly whole runs
                    stop_if(left.eq(0))

    def _schedule(self, frame: Frame) -> Schedule[Any]:
        shape = self.shape
        product = self.shape.product
        if isinstance(product, PartProduct):
            return ByParts(product, frame)
        assert isinstance(product, StepProduct)
        if not self.isa.in_order:
            return AsNeeded(product, frame)
        room_for_b = (shape.rows + 2) * shape.vectors * shape.lmul <= self.isa.registers
        return StepAhead(product, frame, early_b=room_for_b and product.row_a_step)
