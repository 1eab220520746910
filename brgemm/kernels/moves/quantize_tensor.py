"""Quantises a whole float32 tensor to bytes, with the same bits as ONNX's operators."""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Function
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.epilogue import convert
from brgemm.runtime.shares import CHECKPOINT_ELEMENTS, Share

ZERO_POINT_AT = 4  # in the result of `ChooseScale`, after the scale's bytes


@dataclass(frozen=True)
class ChooseScale(Routine):
    """The scale and the zero point that fit a vector's range, and 0, into uint8. Operands: out, src."""

    lmul: int

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f, (out, src) = share.f, share.operands(2)
        whole = isa.vector(f, self.lmul)
        lows, highs = (f.variable(whole.zero("float32")) for _ in range(2))
        for index, lanes in whole.sweep(src.size(-1)):
            x = lanes.load(src.data + 4 * index, "float32")
            if lanes.length is not None:
                position = f.call(lanes.type("int32"), "@llvm.stepvector")
                x = f.where(position < f.value(lanes.length).cast("trunc", "i32"), x, 0.0)
            # A NaN fails both comparisons, and so is passed over.
            lows.set(f.where(x < lows, x, lows))
            highs.set(f.where(x > highs, x, highs))
        low = f.call("float", "@llvm.vector.reduce.fmin", lows)
        high = f.call("float", "@llvm.vector.reduce.fmax", highs)

        scale = f.where(high.eq(low), 1.0, (high - low) / 255.0)
        zero = 0.0 - low / scale
        # Adding 2**23 rounds half to even. A NaN, from an infinite range, becomes 255.
        zero = f.where(zero < 255.0, zero, 255.0) + 2.0**23 - 2.0**23
        out.data.get().store(scale)
        (out.data + ZERO_POINT_AT).store(zero.cast("fptoui", "i8"))
        return f


@dataclass(frozen=True)
class QuantizeTensor(Routine):
    """`round(src / scale) + zero_point`, saturated. Operands: out and src, both vectors, then those two."""

    lmul: int
    type: str = "uint8"

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f, (out, src, scale, zero_point) = share.f, share.operands(4)
        divisor = scale.data.load("float")
        zero = zero_point.data.load(ELEMENTS[self.type].ir).cast(
            "uitofp" if self.type == "uint8" else "sitofp", "float"
        )
        with share.equal_part(src.size(-1), CHECKPOINT_ELEMENTS) as (start, count):
            for index, lanes in isa.vector(f, self.lmul).sweep(count):
                x = lanes.load(src.data + 4 * (start + index), "float32")
                lanes.store(out.data + start + index, convert(lanes, x / divisor, self.type, zero))
        return f
