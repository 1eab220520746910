"""Products for weights in a block format. They go a part at a time, since a part has one scale."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from brgemm.isa.backend import Isa
from brgemm.isa.formats import BLOCK_FORMATS, FLOAT8, BlockFormat
from brgemm.isa.ir import Int, Value, Variable
from brgemm.kernels.parts import StoredPart, ahead, dot_order
from brgemm.kernels.product import Product

Sums = Sequence[Sequence[Variable]]  # by row and vector


@dataclass(frozen=True)
class RoundedPart:
    """How `steps` of one row of src lie when they have been rounded, in the order of their use."""

    steps: int

    @property
    def size(self) -> int:
        return self.steps + 12

    def start(self, address: Value) -> Variable:
        """The sum of the levels, times minus the centre of the weights' levels."""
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
        passing = 4 if format.levels in FLOAT8 else 3
        return min(2, isa.tile_rows(vectors, lmul, lasting + passing))

    def a_offset(self, step: int, run: int, run_bytes: Int) -> Int:
        runs, within = divmod(step, run)
        return (runs * run_bytes if runs else 0) + 4 * within

    def multiply(self, sums: Sums, a: Sequence[Sequence[Value]], b: Sequence[StoredPart], isa: Isa) -> None:
        f, lead, run = b[0].lanes.f, int(isa.in_order), self.format.part // len(a[0])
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
        return isa.backend.vector.DOT.most_rows(self.format.bits, lmul) // vectors

    def step_cost(self, isa: Isa, rows: float) -> float:
        """Of one step of a vector of columns, in float32 multiply-adds. From the X60 model and Zen 3."""
        unpacking, each_row = {4: (0.4, 0.7), 8: (0.2, 1.2)}.get(self.format.bits, (2, 1.2))
        return (unpacking + rows * each_row) / math.sqrt(isa.backend.vector.DOT.DEPTH)

    def a_offset(self, step: int, run: int, run_bytes: Int) -> Int:
        return step // self.format.part * self.rounded.size

    def multiply(self, sums: Sums, a: Sequence[Sequence[Value]], b: Sequence[StoredPart], isa: Isa) -> None:
        format, f, rows = self.format, b[0].lanes.f, [row[0] for row in a]
        dot, alongside, order = b[0].lanes.DOT, len(rows) * len(b), dot_order(format)
        starts = [self.rounded.start(row).get() if format.centre else None for row in rows]
        dots = [[dot(part.lanes, format.bits, start, alongside) for part in b] for start in starts]
        for part in () if isa.backend.prefetches else b:
            part.load_numbers()
        loads = (
            self.rounded.level(row, step).load(f"i{8 * dot.DEPTH}") for step, row in product(order, rows)
        )
        scalars = ahead(loads, self.SCALARS_AHEAD * isa.in_order)

        streams: list[Iterator[Value]] = [part.levels(alongside) for part in b]
        for levels in zip(*streams, strict=True):
            for row_dots in dots:
                scalar = next(scalars)
                for one, vector in zip(row_dots, levels, strict=True):
                    one.add(scalar, vector)
            for row_dots in dots:
                for one in row_dots:
                    one.settle()
            if not f.keep_order:
                f.barrier()

        for j, part in enumerate(b):
            src_scales, scale = [self.rounded.scale(row).get() for row in rows], part.scale()
            for src_scale, row_sums, row_dots in zip(src_scales, sums, dots, strict=True):
                x = row_dots[j].result()
                x = x if scale is None else x * scale
                row_sums[j].set(part.lanes.fma(row_sums[j].get(), src_scale, x, "float32"))
            if (offset := part.offset(scale)) is not None:
                for row, row_sums in zip(rows, sums, strict=True):
                    total = self.rounded.total(row).get()
                    row_sums[j].set(part.lanes.fma(row_sums[j].get(), total, offset, "float32"))
