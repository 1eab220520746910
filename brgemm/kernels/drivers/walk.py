"""The walk over strided operands that norms, element-wise work and copies share.

Its first axis is the columns, along which vectors lie, and its second is the rows. Those two are cut into
blocks, and each piece of a job is an equal part of the blocks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

from brgemm.isa.elements import ELEMENTS, narrow
from brgemm.isa.ir import Function, Int, Value, Variable
from brgemm.isa.records import Float, Struct, Word, Words
from brgemm.isa.vector import Lanes
from brgemm.runtime.operands import MOST_AXES
from brgemm.runtime.shares import Share

WALK_AXES = MOST_AXES + 1  # a copy walks along the words of a wide element too


class Course(Struct):
    """A job's parameters. Each operand's `Steps` follow, and then any of the driver's own."""

    axes: Word  # at least 2
    sizes: Annotated[Words, WALK_AXES]
    free: Word  # this axis's size is multiplied ...
    source: Word  # ... by that of this one in the output's header
    block_columns: Word
    block_rows: Word


class Steps(Struct):
    type: Word  # its place among the driver's types
    strides: Annotated[Words, WALK_AXES]


class Numbers(Struct):
    """An activation's two parameters; or a norm's epsilon."""

    first: Float
    second: Float


def first_true(f: Function, conditions: list[Value]) -> Iterator[int]:
    """Emit the caller's loop body as if, elif ... else. Gives each branch's number."""
    with f.block() as skip_if:
        for index, condition in enumerate(conditions):
            with f.when(condition):
                yield index
                skip_if(f.value(1, "i1"))
        yield len(conditions)


@dataclass(frozen=True)
class Row:
    """One operand's part of the current row. Its address is null if it is absent."""

    address: Variable
    step: Value | None  # bytes from column to column, unless all operands are known to be contiguous
    pitch: Value  # from row to row
    type: Value
    types: tuple[str, ...]

    def each_type(self) -> Iterator[str]:
        """Emit the caller's loop body for each type that the operand may have."""
        conditions = [self.type.eq(index) for index in range(len(self.types) - 1)]
        return (self.types[index] for index in first_true(self.address.f, conditions))

    def read(self, lanes: Lanes, column: Int, type: str) -> Value:
        """A vector, as it is stored."""
        f = lanes.f
        element = ELEMENTS[type]
        if self.step is None:
            return lanes.load(self.address + column * element.size, type)
        address = self.address + self.step * column
        ways = (
            lambda step: lanes.load(address, type),
            lambda step: address.load(element.ir),
            lambda step: lanes.load_strided(address, step, type),
        )
        x = f.variable(lanes.zero(type))
        for way in first_true(f, [self.step.eq(element.size), self.step.eq(0)]):
            x.set(ways[way](self.step))
        return x.get()

    def write(self, lanes: Lanes, column: Int, x: Value, type: str) -> None:
        size = ELEMENTS[type].size
        if self.step is None:
            lanes.store(self.address + column * size, x)
            return
        address = self.address + self.step * column
        for is_strided in first_true(lanes.f, [self.step.eq(size)]):
            if is_strided:
                lanes.store_strided(address, self.step, x)
            else:
                lanes.store(address, x)

    def load(self, lanes: Lanes, column: Int) -> Value:
        """A vector, as float32."""
        x = lanes.f.variable(lanes.zero("float32"))
        for type in self.each_type():
            x.set(lanes.widen(self.read(lanes, column, type), type, "float32"))
        return x.get()

    def store(self, lanes: Lanes, column: Int, x: Value) -> None:
        """From float32 to a float type."""
        for type in self.each_type():
            self.write(lanes, column, narrow(x, type), type)


@dataclass(frozen=True)
class Block:
    rows: Value
    columns: Value
    operands: list[Row]  # the output first

    @contextmanager
    def each_row(self) -> Iterator[list[Row]]:
        with self.rows.f.loop(self.rows):
            yield self.operands
            for row in self.operands:
                row.address.set(row.address + row.pitch)


class Walk(Share):
    """Starts a driver of `count` operands, each of which has one of `types`."""

    def __init__(self, count: int, types: tuple[str, ...]) -> None:
        super().__init__()
        self.headers = self.operands(count)
        self.course = Course(self.parameters)
        self._steps = [Steps.at(self.parameters + Course.SIZE, index) for index in range(count)]
        self.own = self.parameters + (Course.SIZE + count * Steps.SIZE)  # the driver's own parameters
        self._types = types

    def _size(self, axis: Int) -> Value:
        course = self.course
        return course.sizes[axis] * self.f.where(
            course.free.eq(axis), self.headers[0].sizes[course.source], 1
        )

    @contextmanager
    def each_block(self, *, strided: bool) -> Iterator[Block]:
        """The driver's outer loops. Unless `strided`, every operand's columns are contiguous."""
        f, course = self.f, self.course
        sizes = self._size(0), self._size(1)
        most = course.block_columns.get(), course.block_rows.get()
        counts = [f.ceil_div(size, step) for size, step in zip(sizes, most, strict=True)]
        total = f.variable(counts[0] * counts[1])
        with f.loop(course.axes, counter=f.variable(2)) as axis:
            total.set(total * self._size(axis))

        with self.equal_part(total.get(), 1) as (number, _):
            addresses = [f.variable(header.data) for header in self.headers]
            rest = f.variable(number)

            def advance(axis: Int, count: Value, unit: Int) -> Value:
                """Take this axis's digit from the block's number, and move there."""
                higher = rest / count
                index = (rest - higher * count) * unit
                rest.set(higher)
                for address, steps in zip(addresses, self._steps, strict=True):
                    address.set(address + index * steps.strides[axis])
                return index

            columns, rows = (f.min(most[i], sizes[i] - advance(i, counts[i], most[i])) for i in range(2))
            with f.loop(course.axes, counter=f.variable(2)) as axis:
                advance(axis, self._size(axis), 1)
            operands = [
                Row(
                    address=address,
                    step=steps.strides[0].get() if strided else None,
                    pitch=steps.strides[1].get(),
                    type=steps.type.get(),
                    types=self._types,
                )
                for address, steps in zip(addresses, self._steps, strict=True)
            ]
            yield Block(rows, columns, operands)
