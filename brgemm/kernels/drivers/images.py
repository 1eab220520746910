"""Pooling, resizing and padding. Each result reduces a window of src, which tables describe."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Function, Value
from brgemm.isa.records import Float, Struct, Word
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.epilogue import convert
from brgemm.runtime.operands import ArrayHeader
from brgemm.runtime.shares import Share

T = TypeVar("T")
# What each reduction starts from. As in NumPy, "max" keeps a NaN, and "fmax" passes over it.
NEUTRAL = {"sum": 0.0, "max": -math.inf, "fmax": math.nan}
# What vectors run along: contiguous channels, channels that lie apart in src, or a line's pixels.
DIRECTIONS = ("channels", "planes", "pixels")
WIDEST = 128  # lanes of any vector here. A table has so many spare entries, which vectors may read


class Windows(NamedTuple, Generic[T]):
    """For the results along one axis. A table has a row of 32-bit entries for each field."""

    first: T  # int32: the position in src of the first tap
    taps: T  # int32: how many there are
    lead: T  # float32: in a sum, the weight of the first tap ...
    other: T  # ... and that of each other


class Axis(Struct):
    size: Word  # in the result
    block: Word  # of positions in one unit of work
    src: Word  # strides, in bytes
    out: Word
    tap: Word  # from one tap to the next, in src
    most_taps: Word


class Parameters(Struct):
    units: Word
    images: Axis
    channels: Axis
    lines: Axis
    pixels: Axis
    fill: Float  # the maximum of a window with no taps
    scale: Float  # a sum of bytes gives `sum(weight * (src - src_zero)) * scale + out_zero`
    src_zero: Float
    out_zero: Float


@dataclass(frozen=True)
class ImageDriver(Routine):
    """Its operands are out, src, and the tables of the lines and of the pixels."""

    reduction: str
    type: str
    direction: str

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f = share.f
        parameters = Parameters(share.parameters)
        out, src, line_table, pixel_table = share.operands(4)
        with share.equal_part(parameters.units.get(), 1) as (unit, _):
            pixels, lines, channels, images = _spans(parameters, unit)
            image = src.data + images.src_at(0)
            out_line = out.data + images.out_at(0) + lines.out_at(0)
            reducer = _Reducer(self, parameters, _window(line_table, lines.start), lines, pixels)
            along, across = (pixels, channels) if self.direction == "pixels" else (channels, pixels)
            with f.loop(across.count) as position:
                if self.direction != "pixels":
                    window = _window(pixel_table, pixels.start + position)
                for index, lanes in self._vectors(isa, along.count):
                    if self.direction == "pixels":
                        window = _window(pixel_table, pixels.start + index, lanes.first(None))
                    source = image + channels.src_at(index if along is channels else position)
                    y = reducer.reduce(lanes, source, window, channels.src)
                    lanes.store(out_line + across.out_at(position) + along.out_at(index), y)
        return f

    def _vectors(self, isa: Isa, count: Value) -> Iterator[tuple[Value, Lanes]]:
        """Emit the caller's loop body for `count` lanes. Wide vectors share the cost of looping."""
        f = count.f
        done = f.variable(0)
        lanes = isa.vector(f, isa.lmuls[-1] if self.direction == "channels" else 1)
        if self.direction == "channels" and not isa.backend.free_tails:
            wide = isa.vector(f, 4)
            with f.loop(count - (wide.width - 1), wide.width, done) as index:
                yield index, wide
        with f.loop(count, lanes.width, done) as index:
            yield index, lanes.first(f.min(count - index, lanes.width))


class _Span:
    """The positions along an axis that one unit of work has."""

    def __init__(self, axis: Axis, block: Value) -> None:
        self.start = block * axis.block
        self.count = block.f.min(axis.block, axis.size - self.start)
        self.src, self.out = axis.src.get(), axis.out.get()
        self.tap = axis.tap.get()
        self.most_taps = axis.most_taps.get()

    def src_at(self, index: Value | int) -> Value:
        return (self.start + index) * self.src

    def out_at(self, index: Value | int) -> Value:
        return (self.start + index) * self.out


def _spans(parameters: Parameters, unit: Value) -> Iterator[_Span]:
    """Units go along a line first, so that each finds in the cache the lines that the last one read."""
    for axis in (parameters.pixels, parameters.lines, parameters.channels, parameters.images):
        blocks = unit.f.ceil_div(axis.size, axis.block)
        yield _Span(axis, unit % blocks)
        unit = unit / blocks


def _window(table: ArrayHeader, position: Value, lanes: Lanes | None = None) -> Windows[Value]:
    """One entry of a table, or a vector of them. Integers are widened to words."""

    def field(row: int, type: str) -> Value:
        address = table.data + row * table.strides[1] + position * ELEMENTS[type].size
        x = lanes.load(address, type) if lanes else address.load(ELEMENTS[type].ir)
        return x if x.is_float else x.cast("sext", "i64")

    return Windows(*map(field, range(4), ("int32", "int32", "float32", "float32")))


class _Reducer:
    """Emits the loops over a window's taps, for results on one line."""

    def __init__(
        self, driver: ImageDriver, parameters: Parameters, line: Windows[Value], lines: _Span, pixels: _Span
    ) -> None:
        self.driver = driver
        self.line = line
        self.lines, self.pixels = lines, pixels
        self.element = ELEMENTS[driver.type]
        self.fill = parameters.fill.get()
        self.scale = parameters.scale.get()
        self.src_zero, self.out_zero = parameters.src_zero.get(), parameters.out_zero.get()
        self.sums = driver.reduction == "sum"
        self.working = driver.type if self.element.is_byte and not self.sums else "float32"

    def reduce(self, lanes: Lanes, source: Value, pixel: Windows[Value], channel_stride: Value) -> Value:
        """A vector of results. `source` is the first pixel of the first channel that it reads."""
        f = lanes.f
        line = self.line
        limits = ELEMENTS[self.working].limits
        neutral = f.value(limits[0] if limits else NEUTRAL[self.driver.reduction], ELEMENTS[self.working].ir)
        fill = self.fill.cast("fptosi", "i32").cast("trunc", "i8") if limits else self.fill
        start = neutral if self.sums else f.where((pixel.taps * line.taps).eq(0), fill, neutral)
        total = f.variable(f.value(start, lanes.type(self.working)))
        source = source + line.first * self.lines.src
        first = pixel.first * self.pixels.src
        each_lane_has_a_window = self.driver.direction == "pixels"

        with f.loop(line.taps) as row:
            part = f.variable(lanes.zero("float32")) if self.sums else total
            with f.loop(self.pixels.most_taps if each_lane_has_a_window else pixel.taps) as tap:
                address = source + row * self.lines.tap
                offset = first + tap * self.pixels.tap
                if each_lane_has_a_window:
                    inside = pixel.taps > tap
                    x = lanes.gather(address, f.where(inside, offset, first), self.driver.type)
                    x = f.where(inside, self._widened(lanes, x), neutral)
                else:
                    x = self._widened(lanes, self._channels(lanes, address + offset, channel_stride))
                part.set(self._combined(lanes, part.get(), x, pixel, tap))
            if self.sums:
                total.set(self._combined(lanes, total.get(), part.get(), line, row))

        if limits:
            return total.get()
        y = total * self.scale if self.element.is_byte else total.get()
        return convert(lanes, y, self.driver.type, self.out_zero)

    def _channels(self, lanes: Lanes, address: Value, stride: Value) -> Value:
        if self.driver.direction == "channels":
            return lanes.load(address, self.driver.type)
        assert lanes.length is not None
        lane = lanes.f.call(lanes.type("int32"), "@llvm.stepvector").cast("zext", "i64")
        return lanes.gather(address, lanes.f.where(lane < lanes.length, lane, 0) * stride, self.driver.type)

    def _widened(self, lanes: Lanes, x: Value) -> Value:
        x = lanes.widen(x, self.driver.type, self.working)
        return x - self.src_zero if self.sums and self.element.is_byte else x

    def _combined(self, lanes: Lanes, total: Value, x: Value, window: Windows[Value], tap: Value) -> Value:
        f = lanes.f
        if self.sums:
            is_first = f.value(tap, window.taps.type).eq(0)
            return lanes.fma(total, f.where(is_first, window.lead, window.other), x, "float32")
        if self.element.is_byte:
            return f.call(x.type, "@llvm.umax" if self.element.is_unsigned else "@llvm.smax", total, x)
        if self.driver.reduction == "fmax":
            return f.call(x.type, "@llvm.maxnum", total, x)
        return f.where((x > total) | x.ne(x), x, total)
