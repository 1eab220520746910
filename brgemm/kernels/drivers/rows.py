"""Work on whole contiguous rows, in float32: norms, softmax and rotary embedding."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Int, Operand, Value
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.walk import Numbers, Row, Walk
from brgemm.kernels.micro import activations

NORMS = ("layer_norm", "rms_norm")
MOST_MEAN = 4.0  # standard deviations. Past this, a layer norm computes its mean again
LEAST_EXPONENT = -87.0  # below this, exp is not a normal float32


@dataclass(frozen=True)
class RowDriver(Routine):
    """One of NORMS, or "softmax". Operands: out and src; and a norm's weight and bias, if it has them."""

    name: str
    types: tuple[str, ...]

    def emit(self, isa: Isa) -> Function:
        walk = Walk(4 if self.name in NORMS else 2, self.types)
        with walk.each_block(strided=False) as block, block.each_row() as (out, src, *others):
            row = _Passes(isa.vector(walk.f, isa.lmuls[-1]), block.columns, out, src)
            if self.name in NORMS:
                row.norm(*others, epsilon=Numbers(walk.own).first, centred=self.name == "layer_norm")
            else:
                row.softmax()
        return walk.f


def padded(lanes: Lanes, x: Value, filler: Operand) -> Value:
    """`x`, with `filler` in the lanes that are not active."""
    if lanes.length is None:
        return x
    index = lanes.f.call(lanes.type("int32"), "@llvm.stepvector")
    return lanes.f.where(index < lanes.f.value(lanes.length).cast("trunc", "i32"), x, filler)


class _Passes:
    """Emits the passes over one row."""

    def __init__(self, lanes: Lanes, length: Value, out: Row, src: Row) -> None:
        self.f = lanes.f
        self.lanes = lanes
        self.length = length
        self.out = out
        self.src = src

    def _sum(self, term: Callable[[Value], Value], *, squared: bool = False, kept: bool = False) -> Value:
        """The sum over the row of `term(x)`, or of its square. Terms that are `kept` go to out."""
        total = self.f.variable(self.lanes.zero("float32"))
        for column, lanes in self.lanes.sweep(self.length):
            y = padded(lanes, term(self.src.load(lanes, column)), 0.0)
            total.set(self.lanes.fma(total.get(), y, y, "float32") if squared else total + y)
            if kept:
                self.out.store(lanes, column, y)
        return self.lanes.sum(total.get())

    def norm(self, weight: Row, bias: Row, *, epsilon: Value, centred: bool) -> None:
        f = self.f
        count = self.length.cast("sitofp", "float")
        mean = f.variable(self._sum(lambda x: x) / count) if centred else None

        def deviation(x: Value) -> Value:
            return x if mean is None else x - mean

        # A second pass, since the mean of the squares less the square of the mean can lose every digit.
        variance = f.variable(self._sum(deviation, squared=True) / count)
        if mean is not None:
            # Where the mean dwarfs the spread, its rounding errors would show. Differences from it are
            # small and exact, so their mean corrects it. After an overflow, the first element serves instead.
            spread_shows = variance * MOST_MEAN**2 > mean * mean
            is_finite = variance < math.inf
            with f.when(f.where(is_finite & spread_shows, 0, 1).ne(0)):
                first = f.emit("float", f"extractelement {self.src.load(self.lanes.first(1), 0)}, i32 0")
                mean.set(f.where(is_finite, mean.get(), first))
                mean.set(mean + self._sum(deviation) / count)
                variance.set(self._sum(deviation, squared=True) / count)
        scale = f.value(1, "float") / f.call("float", "@llvm.sqrt", variance + epsilon)

        for column, lanes in self.lanes.sweep(self.length):
            y = f.variable(deviation(self.src.load(lanes, column)) * scale)
            with f.when(weight.address.ne(0)):
                y.set(y * weight.load(lanes, column))
            with f.when(bias.address.ne(0)):
                y.set(y + bias.load(lanes, column))
            self.out.store(lanes, column, y.get())

    def softmax(self) -> None:
        f = self.f
        peaks = f.variable(f.value(-activations.FLOAT32_MAX, self.lanes.type("float32")))
        for column, lanes in self.lanes.sweep(self.length):
            x = padded(lanes, self.src.load(lanes, column), peaks)
            peaks.set(f.where(x > peaks, x, peaks))
        peak = f.call("float", "@llvm.vector.reduce.fmax", peaks)

        def weight(x: Value) -> Value:
            below = x.like(peak) - x
            return f.where(below > -LEAST_EXPONENT, 0.0, activations.decay(below))

        kept = self.out.types == ("float32",)  # in 16 bits they would be rounded twice
        scale = f.value(1, "float") / self._sum(weight, kept=kept)
        for column, lanes in self.lanes.sweep(self.length):
            y = self.out.load(lanes, column) if kept else weight(self.src.load(lanes, column))
            self.out.store(lanes, column, y * scale)


@dataclass(frozen=True)
class RopeDriver(Routine):
    """Operands: out, src, cos, sin, and the first position as an int64. It refuses one outside the tables."""

    interleaved: bool
    types: tuple[str, ...]

    def emit(self, isa: Isa) -> Function:
        walk = Walk(5, self.types)
        f = walk.f
        result, _, *tables, position = walk.headers
        start = position.data.load()
        pairs = tables[0].size(-1)
        with f.when((start < 0) | (start > tables[0].sizes[1] - result.sizes[1])):
            walk.refuse()
        whole = isa.vector(f, min(isa.lmuls[-1], 2))  # a head is short, and six vectors are live
        with walk.each_block(strided=False) as block:
            for row, table in zip(block.operands[2:4], tables, strict=True):
                row.address.set(row.address + start * table.stride(-2))
            with block.each_row() as (out, src, cos, sin, _):
                for pair, lanes in whole.sweep(pairs):
                    x, y = self._load(src, lanes, pair, pairs)
                    c, s = cos.load(lanes, pair), sin.load(lanes, pair)
                    self._store(out, lanes, pair, pairs, x * c - y * s, y * c + x * s)
                for column, lanes in whole.sweep(block.columns - 2 * pairs):
                    out.store(lanes, 2 * pairs + column, src.load(lanes, 2 * pairs + column))
        return f

    def _load(self, src: Row, lanes: Lanes, pair: Value, pairs: Value) -> list[Value]:
        if not self.interleaved:
            return [src.load(lanes, pair), src.load(lanes, pairs + pair)]
        type = lanes.type("float32")
        mixed = src.load(_doubled(lanes), 2 * pair)
        both = lanes.f.call(f"{{{type}, {type}}}", "@llvm.vector.deinterleave2", mixed)
        return [lanes.f.emit(type, f"extractvalue {both}, {index}") for index in range(2)]

    def _store(self, out: Row, lanes: Lanes, pair: Value, pairs: Value, x: Value, y: Value) -> None:
        if self.interleaved:
            wide = _doubled(lanes)
            out.store(wide, 2 * pair, lanes.f.call(wide.type("float32"), "@llvm.vector.interleave2", x, y))
        else:
            out.store(lanes, pair, x)
            out.store(lanes, pairs + pair, y)


def _doubled(lanes: Lanes) -> Lanes:
    length: Int | None = None if lanes.length is None else 2 * lanes.length
    return replace(lanes, lmul=2 * lanes.lmul, length=length)
