"""Element-wise work on 8-bit levels, each of which stands for `(level - zero_point) * scale`."""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.capabilities import BYTES
from brgemm.isa.elements import ELEMENTS, widen
from brgemm.isa.ir import Function, Value
from brgemm.isa.records import Float, Struct, Word
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.rows import padded
from brgemm.kernels.drivers.walk import Row, Walk
from brgemm.kernels.micro.epilogue import convert
from brgemm.runtime.shares import Share


@dataclass(frozen=True)
class RangeDriver(Routine):
    """Operands: out and a float32 vector. Writes the scale, and the zero point before it is rounded, that fit
    the vector's range and 0 into uint8.
    """

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f, (out, src) = share.f, share.operands(2)
        whole = isa.vector(f, isa.lmuls[-1])
        lows, highs = (f.variable(whole.zero("float32")) for _ in range(2))
        data = src.data.get()
        for index, lanes in whole.sweep(src.size(-1)):
            x = padded(lanes, lanes.load(data + 4 * index, "float32"), 0.0)
            # A NaN fails both comparisons, and so is passed over.
            lows.set(f.where(x < lows, x, lows))
            highs.set(f.where(x > highs, x, highs))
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
                    y = src.read(lanes, column, "float32") / scale
                    out.write(
                        lanes, column, convert(lanes, y, self.type, zero.cast("sitofp", "float")), self.type
                    )
                else:
                    out.write(lanes, column, _centred(src, lanes, column, zero) * scale, "float32")
        return walk.f


def _centred(src: Row, lanes: Lanes, column: Value, zero: Value) -> Value:
    """Levels less their int16 zero point, as float32."""
    levels, wide = src.read(lanes, column, "int8"), lanes.f.variable(lanes.zero("int16"))
    for type in src.each_type():
        wide.set(widen(levels, type, "int16") - zero)
    return wide.cast("sitofp", "float")


@dataclass(frozen=True)
class TableDriver(Routine):
    """Replaces each byte by its entry among the 256 of the driver's own parameters. Operands: out and src."""

    lmul: int

    def emit(self, isa: Isa) -> Function:
        walk = Walk(2, ("uint8",))
        with walk.each_block(strided=True) as block, block.each_row() as (out, src):
            for column, lanes in isa.vector(walk.f, self.lmul).sweep(block.columns):
                out.write(
                    lanes, column, lanes.load_indexed(walk.own, src.read(lanes, column, "uint8")), "uint8"
                )
        return walk.f


class Terms(Struct):
    """A factor turns an input's levels into the result's. A product has only the left one."""

    left_factor: Float
    right_factor: Float
    left_zero: Word
    right_zero: Word
    out_zero: Float


@dataclass(frozen=True)
class LevelsDriver(Routine):
    """The sum or the product of two arrays of levels, as levels. Operands: out, left and right."""

    multiplies: bool
    lmul: int

    def emit(self, isa: Isa) -> Function:
        walk = Walk(3, BYTES)
        terms = Terms(walk.own)
        zeros = [zero.cast("trunc", "i16") for zero in (terms.left_zero, terms.right_zero)]
        left_factor, right_factor = terms.left_factor.get(), terms.right_factor.get()
        out_zero = terms.out_zero.get()
        with walk.each_block(strided=True) as block, block.each_row() as (out, *inputs):
            for column, lanes in isa.vector(walk.f, self.lmul).sweep(block.columns):
                a, b = (_centred(row, lanes, column, zero) for row, zero in zip(inputs, zeros, strict=True))
                y = (
                    a * b * left_factor
                    if self.multiplies
                    else lanes.fma(a * left_factor, right_factor, b, "float32")
                )
                for type in out.each_type():
                    out.write(lanes, column, convert(lanes, y, type, out_zero), type)
        return walk.f
