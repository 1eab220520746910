"""Element-wise work on 8-bit levels, each of which stands for `(level - zero_point) * scale`."""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, widen
from brgemm.isa.ir import Function, Value
from brgemm.isa.records import Float, Struct, Word
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.rows import padded
from brgemm.kernels.drivers.walk import Walk, first_true
from brgemm.kernels.micro.epilogue import convert
from brgemm.runtime.shares import Share

ORDINARY = 2.0**60  # a scale within this factor of 1 leaves `_divided` far from overflow and underflow


@dataclass(frozen=True)
class RangeDriver(Routine):
    """Operands: out and a float32 vector. Writes the scale, and the zero point before it is rounded, that fit
    the vector's range and 0 into uint8.
    """

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f = share.f
        out, src = share.operands(2)
        whole = isa.vector(f, isa.lmuls[-1])
        lows, highs = (f.variable(whole.zero("float32")) for _ in range(2))
        data = src.data.get()
        for index, lanes in whole.sweep(src.size(-1)):
            x = padded(lanes, lanes.load(data + 4 * index, "float32"), 0.0)
            lows.set(f.call(x.type, "@llvm.minnum", lows, x))  # which passes over a NaN
            highs.set(f.call(x.type, "@llvm.maxnum", highs, x))
        low = f.call("float", "@llvm.vector.reduce.fmin", lows)
        high = f.call("float", "@llvm.vector.reduce.fmax", highs)

        scale = f.where(high.eq(low), 1.0, (high - low) / 255.0)
        zero = 0.0 - low / scale
        out.data.get().store(scale)
        (out.data + out.strides[0]).store(f.where(zero < 255.0, zero, 255.0))  # an infinite range gives NaN
        return f


@dataclass(frozen=True)
class ScaleDriver(Routine):
    """Between float32 and levels, with ONNX's bits. Operands: out, src, one scale and one zero point."""

    type: str  # of the levels
    quantizes: bool

    def emit(self, isa: Isa) -> Function:
        walk = Walk(4, (self.type,))
        scale = walk.headers[2].data.load("float")
        zero = widen(walk.headers[3].data.load(ELEMENTS[self.type].ir), self.type, "int16")
        with walk.each_block(strided=True) as block, block.each_row() as (out, src, *_):
            for column, lanes in isa.vector(walk.f, isa.lmuls[-1]).sweep(block.columns):
                if self.quantizes:
                    y = _divided(lanes, src.read(lanes, column, "float32"), scale)
                    y = convert(lanes, y, self.type, zero.cast("sitofp", "float"))
                else:
                    y = _centred(src.read(lanes, column, self.type), self.type, zero) * scale
                out.write(lanes, column, y, self.type if self.quantizes else "float32")
        return walk.f


def _divided(lanes: Lanes, x: Value, scale: Value) -> Value:
    """`x / scale`, wherever its bits could decide a level. NaN may stand for a huge negative quotient.

    A product with the reciprocal, corrected once by its exact remainder, is the correctly rounded quotient.
    That is several times as fast as a division.
    """
    f = lanes.f
    y = x.f.variable(x)
    for is_extreme in first_true(f, [(scale > 1 / ORDINARY) & (scale < ORDINARY)]):
        if is_extreme:
            y.set(x / scale)
        else:
            reciprocal = scale.like(1.0) / scale
            saturating = scale * 256.0
            finite = f.where(x > saturating, saturating, x)
            guess = finite * reciprocal
            y.set(lanes.fma(guess, reciprocal, lanes.fma(finite, 0.0 - scale, guess, "float32"), "float32"))
    return y.get()


def _centred(levels: Value, type: str, zero: Value) -> Value:
    """Levels less their int16 zero point, as float32."""
    return (widen(levels, type, "int16") - zero).cast("sitofp", "float")


@dataclass(frozen=True)
class TableDriver(Routine):
    """Replaces each byte by its entry among the 256 of the driver's own parameters. Operands: out and src."""

    lmul: int
    strided: bool

    def emit(self, isa: Isa) -> Function:
        walk = Walk(2, ("uint8",))
        with walk.each_block(strided=self.strided) as block, block.each_row() as (out, src):
            for column, lanes in isa.vector(walk.f, self.lmul).sweep(block.columns):
                out.write(
                    lanes, column, lanes.load_indexed(walk.own, src.read(lanes, column, "uint8")), "uint8"
                )
        return walk.f


class Term(Struct):
    """Of one operand, as if its levels were uint8."""

    flip: Word  # the bit that makes them so
    zero_point: Word
    factor: Float  # turns an input's levels into the result's. A product has only the left one


@dataclass(frozen=True)
class LevelsDriver(Routine):
    """The sum or the product of two arrays of levels. Operands: out, left and right, each with a `Term`."""

    multiplies: bool
    lmul: int
    strided: bool

    def emit(self, isa: Isa) -> Function:
        walk = Walk(3, ("uint8",))
        terms = [Term.at(walk.own, index) for index in range(3)]
        out_flip, *flips = (term.flip.cast("trunc", "i8") for term in terms)
        out_zero, *zeros = (term.zero_point.cast("trunc", "i8").cast("zext", "i16") for term in terms)
        _, left_factor, right_factor = (term.factor.get() for term in terms)
        with walk.each_block(strided=self.strided) as block, block.each_row() as (out, *inputs):
            for column, lanes in isa.vector(walk.f, self.lmul).sweep(block.columns):
                a, b = (
                    _centred(row.read(lanes, column, "uint8") ^ flip, "uint8", zero)
                    for row, flip, zero in zip(inputs, flips, zeros, strict=True)
                )
                if self.multiplies:
                    y = a * b * left_factor
                else:
                    y = lanes.fma(a * left_factor, right_factor, b, "float32")
                levels = convert(lanes, y, "uint8", out_zero.cast("sitofp", "float"))
                out.write(lanes, column, levels ^ out_flip, "uint8")
        return walk.f
