"""The order of the instructions in one iteration of the nest's loop, for each kind of core."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Deferred, Int, Value, Variable
from brgemm.isa.targets import LINE
from brgemm.isa.vector import Lanes
from brgemm.kernels.micro.block_products import PartProduct
from brgemm.kernels.micro.parts import StoredPart
from brgemm.kernels.micro.product import Product, StepProduct

P = TypeVar("P", bound=Product)


@dataclass(frozen=True)
class Factors:
    """Where the two matrices of one product are. Strides are in bytes."""

    a: Value
    lda: Int  # from row to row
    a_run: Int  # from one run of `unroll` elements of a row to the next
    b: Value
    ldb: Int  # from one stored row to the next
    b_panel: Int = 0  # from panel to panel, for a tile that is wider than one


@dataclass(frozen=True)
class Prefetcher:
    """Touches a step's worth of lines every `pace` steps, and moves on by `stride` bytes a step."""

    address: Variable
    stride: Value
    pace: int


@dataclass(frozen=True)
class Frame:
    """What the nest gives a schedule for one product."""

    isa: Isa
    sums: list[list[Variable]]  # by row and vector
    lanes: list[Lanes]  # of each vector in a row
    panel: int  # vectors in one panel of b
    unroll: int
    factors: Factors
    left: Variable  # steps
    prefetcher: Prefetcher | None


def row_pointers(first: Value, stride: Int, count: int) -> list[Variable]:
    rows = [first.f.variable(first)]
    while len(rows) < count:
        rows.append(first.f.variable(rows[-1] + stride))
    return rows


class Schedule(ABC, Generic[P]):
    """The loop's state: a pointer into each row of a, and the steps that are `left`."""

    def __init__(self, product: P, frame: Frame) -> None:
        self.f = frame.left.f
        self.product = product
        self.frame = frame
        self.factors = frame.factors
        self.sums = frame.sums
        self.left = frame.left
        self.a_pointers = row_pointers(self.factors.a, self.factors.lda, len(self.sums))

    @abstractmethod
    def iteration(self, count: int) -> None:
        """Emit `count` steps, move the pointers past them, and take them off `left`."""

    def prefetch(self, size: float, steps: int) -> None:
        """Touch the next `size` bytes, and move on by so many steps."""
        if ahead := self.frame.prefetcher:
            for line in range(math.ceil(size / LINE)):
                self.frame.lanes[0].prefetch(ahead.address + line * LINE)
            ahead.address.set(ahead.address + ahead.stride * steps)


class _BySteps(Schedule[StepProduct]):
    """For a product whose steps are all alike. It has two pointers into b."""

    def __init__(self, product: StepProduct, frame: Frame) -> None:
        super().__init__(product, frame)
        factors = frame.factors
        self.lanes = frame.lanes
        self.b_pointers = row_pointers(factors.b, factors.ldb, 2)
        vector_bytes = self.lanes[0].width * ELEMENTS[self.product.format.stored].size
        self.b_offsets: list[Int] = []
        for j in range(len(self.lanes)):
            panel, within = divmod(j, frame.panel)
            self.b_offsets.append((panel * factors.b_panel if panel else 0) + within * vector_bytes)

    def a_offset(self, step: int) -> Int:
        runs, within = divmod(step, self.frame.unroll)
        return (runs * self.factors.a_run if runs else 0) + within * ELEMENTS[self.product.a].size

    def stored_rows(self, count: int) -> int:
        return count // self.product.format.steps * self.product.format.rows

    def later_row(self, row: Value, stride: Int) -> Deferred:
        return Deferred(self.f, "ptr", lambda: row.get() + stride)

    def load_b(self, j: int, row: Value) -> Value:
        return self.product.load_b(self.lanes[j], row + self.b_offsets[j])

    def b_from_memory(self, j: int, rows: list[Deferred], count: int) -> Iterator[Value]:
        return self.product.decode_b(self.lanes[j], lambda index: self.load_b(j, rows[index]), count)

    def accumulate(self, i: int, j: int, a: Value, b: Value) -> None:
        total = self.sums[i][j]
        total.set(self.product.accumulate(self.lanes[j], total.get(), a, b))

    def end_step(self, step: int, count: int) -> None:
        if not self.f.keep_order:
            self.f.barrier()  # or LLVM would hoist later steps' loads until the sums spill
        if (ahead := self.frame.prefetcher) and step % ahead.pace == 0:
            step_bytes = sum(lanes.width for lanes in self.lanes) * self.product.format.size
            self.prefetch(step_bytes, min(ahead.pace, count))


class AsNeeded(_BySteps):
    """Loads each factor just before its use. An out-of-order core looks ahead by itself."""

    def iteration(self, count: int) -> None:
        a_rows = [pointer.get() for pointer in self.a_pointers]
        b_rows = [self.later_row(self.b_pointers[0].get(), 0)]
        for _ in range(self.stored_rows(count)):
            b_rows.append(self.later_row(b_rows[-1], self.factors.ldb))
        streams = [self.b_from_memory(j, b_rows, count) for j in range(len(self.lanes))]

        for step in range(0, count, self.product.depth):
            b = [next(stream) for stream in streams]
            for i, a_row in enumerate(a_rows):
                a = self.product.load_a(a_row + self.a_offset(step))
                for j, vector in enumerate(b):
                    self.accumulate(i, j, a, vector)
            self.end_step(step, count)

        self.left.set(self.left - count)
        a_hop = self.a_offset(count)
        for pointer, a_row in zip(self.a_pointers, a_rows, strict=True):
            pointer.set(a_row + a_hop)
        self.b_pointers[0].set(b_rows[-1])


class StepAhead(_BySteps):
    """For an in-order core, which stalls on a load's result: each step loads the next one's factors.

    That is always done for a, and for b if `early_b`. Such a core has room for about one scalar instruction
    beside each multiply-add, so the loop's own arithmetic is spread between them.
    """

    def __init__(self, product: StepProduct, frame: Frame, *, early_b: bool) -> None:
        super().__init__(product, frame)
        self.a = [self.f.variable(self.product.load_a(pointer)) for pointer in self.a_pointers]
        vectors = range(len(self.lanes)) if early_b else ()
        self.b = [self.f.variable(self.load_b(j, self.factors.b)) for j in vectors]

    def _b_from_register(self, j: int, count: int) -> Iterator[Value]:
        return self.product.decode_b(self.lanes[j], lambda _: self.b[j].get(), count)

    def iteration(self, count: int) -> None:
        if count == self.product.depth and self.b:
            self._lone_step()
        else:
            self._overlapped_steps(count)

    def _lone_step(self) -> None:
        """This loop mostly runs once, so it branches round its loads instead of overlapping them."""
        depth = self.product.depth
        b_pointer = self.b_pointers[0]
        b = [next(self._b_from_register(j, depth)) for j in range(len(self.b))]
        for i, a in enumerate(self.a):
            for j, vector in enumerate(b):
                self.accumulate(i, j, a.get(), vector)
        self.left.set(self.left - depth)
        with self.f.when(self.left > 0):
            b_pointer.set(b_pointer + self.factors.ldb)
            for j, register in enumerate(self.b):
                register.set(self.load_b(j, b_pointer))
            for a, pointer in zip(self.a, self.a_pointers, strict=True):
                pointer.set(pointer + self.a_offset(depth))
                a.set(self.product.load_a(pointer))

    def _overlapped_steps(self, count: int) -> None:
        ldb = self.factors.ldb
        depth = self.product.depth
        last_row = len(self.sums) - 1
        later = partial(Deferred, self.f, "i64")
        remaining = later(lambda: self.left - count)
        # After the very last step there is nothing to load ahead, so the pointers stay on valid elements.
        unless_last = later(lambda: (remaining > 0).cast("sext", "i64"))  # a mask
        a_hop = later(lambda: unless_last.get() & self.a_offset(count))
        b_hop = later(lambda: unless_last & ldb if self.b else self.f.value(ldb))
        bookkeeping = deque([remaining, unless_last, a_hop, b_hop])

        a_rows = [pointer.get() for pointer in self.a_pointers]
        next_a_rows = [self.later_row(a_row, a_hop) for a_row in a_rows]
        stored = self.stored_rows(count)
        b_rows = [self.later_row(pointer.get(), 0) for pointer in self.b_pointers[: 2 if self.b else 1]]
        while len(b_rows) < stored + 2:
            b_rows.append(self.later_row(b_rows[-1], b_hop if len(b_rows) == stored else ldb))
        streams = [
            self._b_from_register(j, count) if self.b else self.b_from_memory(j, b_rows, count)
            for j in range(len(self.lanes))
        ]

        for index, step in enumerate(range(0, count, depth)):
            steps_after = (count - step) // depth - 1
            b = [next(stream) for stream in streams]
            for i, a in enumerate(self.a):
                for j, vector in enumerate(b):
                    self.accumulate(i, j, a.get(), vector)
                    if self.b and i == min(j, last_row):
                        self.b[j].set(self.load_b(j, b_rows[index + 1]))
                next_a = a_rows[i] + self.a_offset(step + depth) if steps_after else next_a_rows[i]
                a.set(self.product.load_a(next_a))
                if steps_after == 1:
                    next_a_rows[i].place()
                if self.b and i == min(2, last_row):
                    b_rows[index + 2].place()
                elif bookkeeping and i > 0:
                    bookkeeping.popleft().place()
            if bookkeeping and self.b and last_row < 2:  # so short a tile has no other room for it
                bookkeeping.popleft().place()
            self.end_step(step, count)

        self.left.set(remaining)
        for pointer, address in zip(
            self.a_pointers + self.b_pointers, next_a_rows + b_rows[-2:], strict=True
        ):
            pointer.set(address)


class ByParts(Schedule[PartProduct]):
    """For a block format. The loop goes from part to part, and the product orders the work within one."""

    def __init__(self, product: PartProduct, frame: Frame) -> None:
        self.lanes = frame.lanes[0].first(None).holding_constants()
        super().__init__(product, frame)
        self.panel = frame.panel * self.lanes.width  # columns
        self.b_pointer = self.f.variable(self.factors.b)

    def iteration(self, count: int) -> None:
        format = self.product.format
        stretch = min(count, max(format.part, self.frame.unroll))  # whole parts, and whole runs of a
        b = self.b_pointer.get()
        if count == stretch:
            self._stretch(b, 0, stretch)
        else:  # a long block
            with self.f.loop(format.parts, stretch // format.part) as first_part:
                self._stretch(b, first_part, stretch)
        self.b_pointer.set(b + count // format.steps * format.rows * self.panel)
        self.left.set(self.left - count)

    def _stretch(self, b: Value, first_part: Int, steps: int) -> None:
        product = self.product
        format = product.format
        run = self.frame.unroll
        a_rows = [pointer.get() for pointer in self.a_pointers]
        for start in range(0, steps, format.part):
            blocks, part = divmod(start // format.part, format.parts)
            runs = [
                product.a_offset(step, run, self.factors.a_run)
                for step in range(start, start + format.part, run)
            ]
            block = b + blocks * format.rows * self.panel
            parts = [self._part(block, first_part + part, j) for j in range(len(self.frame.lanes))]
            self.prefetch(format.part * format.size * len(parts) * self.lanes.width, format.part)
            product.multiply(self.sums, [[row + at for at in runs] for row in a_rows], parts, self.frame.isa)
        for pointer, row in zip(self.a_pointers, a_rows, strict=True):
            pointer.set(row + product.a_offset(steps, run, self.factors.a_run))

    def _part(self, block: Value, index: Int, vector: int) -> StoredPart:
        panel, within = divmod(vector, self.frame.panel)
        block = block + panel * self.factors.b_panel if panel else block
        column = within * self.lanes.width
        return StoredPart(
            self.product.format,
            self.frame.isa,
            self.lanes,
            block,
            index=index,
            panel=self.panel,
            column=column,
        )
