"""Dynamic quantisation: a float32 tensor to uint8, by a scale and a zero point that follow from its range."""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Value, Variable
from brgemm.isa.records import Pointer, Signature, Word
from brgemm.jit.routine import Routine
from brgemm.kernels.epilogue import convert


class QuantizeTensorArguments(Signature, returns="i64"):
    out: Pointer
    src: Pointer
    count: Word


@dataclass(frozen=True)
class QuantizeTensor(Routine):
    """ONNX's DynamicQuantizeLinear. Returns the scale's bits, and the zero point in the byte above them."""

    lmul: int

    def emit(self, isa: Isa) -> Function:
        given = QuantizeTensorArguments()
        f = given.f
        isa.accept_longer_vectors(f)
        whole = isa.vector(f, self.lmul)

        def widen_range(ends: list[Variable], x: Value) -> None:
            for end, name in zip(ends, ("@llvm.minnum", "@llvm.maxnum"), strict=True):
                end.set(f.call(x.type, name, end, x))

        ends = [f.variable(whole.zero("float32")) for _ in range(2)]
        low, high = scalars = [f.variable(f.value(0, "float")) for _ in range(2)]
        done, spilled = f.variable(0), f.stack(f"[{2 * whole.width} x float]")
        with f.loop(given.count - (whole.width - 1), whole.width, done) as i:
            widen_range(ends, whole.load(given.src + 4 * i, "float32"))
        for index, end in enumerate(ends):
            whole.store(spilled + 4 * index * whole.width, end.get())
        for start, count, counter in (
            (spilled, f.value(2 * whole.width), None),
            (given.src, given.count, done),
        ):
            with f.loop(count, 1, counter) as i:
                widen_range(scalars, (start + 4 * i).load("float"))

        scale = f.where(high.eq(low), 1.0, (high - low) / 255.0)
        zero = 0.0 - low / scale
        # Adding 2**23 rounds half to even. A NaN, from an infinite range, becomes 255.
        zero = f.where(zero < 255.0, zero, 255.0) + 2.0**23 - 2.0**23
        for i, lanes in whole.sweep(given.count):
            x = lanes.load(given.src + 4 * i, "float32")
            lanes.store(given.out + i, convert(lanes, x / scale, "uint8", zero))
        f.leave(scale.cast("bitcast", "i32").cast("zext", "i64") | zero.cast("fptosi", "i64") << 32)
        return f
