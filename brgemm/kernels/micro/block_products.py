"""Products for weights in a block format. They go a part at a time, since a part has one scale."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, product

from brgemm.isa.backend import Isa
from brgemm.isa.formats import BLOCK_FORMATS, BlockFormat
from brgemm.isa.ir import Int, Value, Variable
from brgemm.isa.vector import ByteDot
from brgemm.kernels.micro.parts import StoredPart, ahead, dot_order
from brgemm.kernels.micro.product import Product

Sums = Sequence[Sequence[Variable]]  # by row and vector


@dataclass(frozen=True)
class RoundedPart:
    """How `steps` of one row of src lie when they have been rounded, in the order of their use."""

    steps: int

    @property
    def size(self) -> int:
        return self.steps + 12

    def start(self, address: Value) -> Variable:
        """The sum of the levels, times minus `ByteDot.centre`."""
        return Variable(address, "i32")

    def level(self, address: Value, step: int) -> Value:
        """The address of an int8."""
        return address + (4 + step)

    def scale(self, address: Value) -> Variable:
        return Variable(address + (4 + self.steps), "float")

    def total(self, address: Value) -> Variable:
        """Of the rounded values. It multiplies the weights' offset."""
        return Variable(address + (8 + self.steps), "float")


@dataclass(frozen=True)
class PartProduct(Product):
    @property
    def format(self) -> BlockFormat:
        return BLOCK_FORMATS[self.b]

    @property
    def sums(self) -> str:
        return "float32"

    @abstractmethod
    def a_offset(self, step: int, run: int, run_bytes: Int) -> Int:
        """Where a step that starts a part is, in a row of a. Packed src comes in runs."""

    @abstractmethod
    def multiply(self, sums: Sums, a: Sequence[Sequence[Value]], b: Sequence[StoredPart], isa: Isa) -> None:
        """Add one part to the sums. `a` has, for each row, the address of each run in the part."""


@dataclass(frozen=True)
class Dequantized(PartProduct):
    """Each weight becomes float32 in a register, so the sums are those of a layer of such floats."""

    def most_rows(self, isa: Isa, vectors: int, lmul: int) -> int:
        format = self.format
        lasting = ("scale" in format.fields) + bool(format.centre or "zero" in format.fields)
        passing = 3 if isa.in_order or lmul > 1 else 1
        return min(2, isa.tile_rows(vectors, lmul, lasting + passing))

    def a_offset(self, step: int, run: int, run_bytes: Int) -> Int:
        runs, within = divmod(step, run)
        return (runs * run_bytes if runs else 0) + 4 * within

    def multiply(self, sums: Sums, a: Sequence[Sequence[Value]], b: Sequence[StoredPart], isa: Isa) -> None:
        f = b[0].lanes.f
        lead = int(isa.in_order)
        run = self.format.part // len(a[0])
        steps = range(self.format.part)
        scalars = ahead(([(row[k // run] + 4 * (k % run)).load("float") for row in a] for k in steps), lead)
        for column, *weights in zip(scalars, *(part.weights(batch=2) for part in b), strict=True):
            for row, scalar in zip(sums, column, strict=True):
                for total, part, weight in zip(row, b, weights, strict=True):
                    total.set(part.lanes.fma(total.get(), scalar, weight, "float32"))
            if not f.keep_order:
                f.barrier()


@dataclass(frozen=True)
class BlockSums(PartProduct):
    """Rounded src times the levels, exactly and in integers. Then the part's two scales, once."""

    SCALARS_AHEAD = 3  # on an in-order core

    @property
    def rounded(self) -> RoundedPart:
        return RoundedPart(self.format.part)

    def most_rows(self, isa: Isa, vectors: int, lmul: int) -> int:
        return isa.backend.vector.DOT.most_rows(self.format.bits, lmul)

    def step_cost(self, isa: Isa, rows: float) -> float:
        """Of one step of a vector of columns, in float32 multiply-adds. From the X60 model and Zen 3."""
        unpacking = 2 if self.format.table else {2: 0.8, 4: 0.4, 8: 0.2}.get(self.format.bits, 2)
        each_row = 0.7 if self.format.bits <= 4 else 1.2
        return (unpacking + rows * each_row) / math.sqrt(isa.backend.vector.DOT.DEPTH)

    def a_offset(self, step: int, run: int, run_bytes: Int) -> Int:
        return step // self.format.part * self.rounded.size

    def multiply(self, sums: Sums, a: Sequence[Sequence[Value]], b: Sequence[StoredPart], isa: Isa) -> None:
        (part,) = b  # a tile is one vector wide
        rows, totals = [row[0] for row in a], [row[0] for row in sums]
        if part.lanes.DOT.ROWS_IN_TURN:
            self._scale(part, rows, totals, self._dots(part, rows, None, isa))
            return
        # With few registers, it is the unpacked levels that stay in them, while the rows pass by.
        levels = list(part.levels(alongside=1))
        for row, total in zip(rows, totals, strict=True):
            self._scale(part, [row], [total], self._dots(part, [row], levels, isa))
            part.lanes.f.barrier()

    def _dots(
        self, part: StoredPart, rows: list[Value], levels: list[Value] | None, isa: Isa
    ) -> list[ByteDot]:
        """Each row's sums. `levels` are the part's, if they have been unpacked already."""
        format = self.format
        dot = part.lanes.DOT
        rounded = self.rounded
        centre = dot.centre(format.bits, isa.extensions)
        starts = [rounded.start(row).get() if centre else None for row in rows]
        places = (rounded.level(row, step) for step, row in product(dot_order(format), rows))
        scalars = ahead(
            (place.load(f"i{8 * dot.DEPTH}") for place in places), self.SCALARS_AHEAD * isa.in_order
        )
        scalars = chain([next(scalars)], scalars)  # the first arrive while the sums are started
        dots = [dot(part.lanes, format.bits, start, alongside=len(rows)) for start in starts]
        if levels is None:
            part.load_numbers()
        for vector in levels or part.levels(alongside=len(rows)):
            for one in dots:
                one.add(next(scalars), vector)
            for one in dots:
                one.settle()
        return dots

    def _scale(
        self, part: StoredPart, rows: list[Value], totals: list[Variable], dots: list[ByteDot]
    ) -> None:
        src_scales = [self.rounded.scale(row).get() for row in rows]
        scale = part.scale()
        for src_scale, total, dot in zip(src_scales, totals, dots, strict=True):
            if scale is not None and self.format.has_any_scale:  # which a sum of levels might overflow
                total.set(part.lanes.fma(total.get(), scale * src_scale, dot.result(), "float32"))
                continue
            x = dot.result() if scale is None else dot.result() * scale
            total.set(part.lanes.fma(total.get(), src_scale, x, "float32"))
        if (offset := part.offset(scale)) is not None:
            for row, total in zip(rows, totals, strict=True):
                total.set(part.lanes.fma(total.get(), self.rounded.total(row).get(), offset, "float32"))
