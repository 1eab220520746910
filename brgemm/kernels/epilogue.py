"""What happens to accumulators on their way to the output."""

from collections.abc import Iterator
from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, narrow, widen
from brgemm.isa.ir import Function, Operand, Value
from brgemm.isa.records import Float, Pointer, Signature, Struct, Word
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.activations import FUNCTIONS


def convert(lanes: Lanes, y: Value, to: str, zero_point: Operand) -> Value:
    """From float32 to the output type. Integers are rounded half to even, shifted, and saturated."""
    if not (limits := ELEMENTS[to].limits):
        return narrow(y, to)
    f = lanes.f
    zero = f.value(zero_point, "float")
    low, high = (limit - zero for limit in limits)
    y = f.where(y > low, f.where(y < high, y, high), low)  # NaN goes to the low end
    return (lanes.round(y) + zero.cast("fptosi", "i32")).cast("trunc", ELEMENTS[to].ir)


class FinishSettings(Struct):
    """What is the same in every call of a job's epilogue."""

    first: Float  # the activation's two parameters
    second: Float
    zero_point: Float  # of an 8-bit output


class FinishArguments(Signature):
    """Strides are in bytes. An operand that is null is skipped."""

    sums: Pointer  # (rows, n)
    ld_sums: Word
    out: Pointer
    ld_out: Word
    rows: Word
    n: Word
    scale: Pointer  # float32, one for each column
    bias: Pointer  # the same
    mul: Pointer  # (rows, n)
    ld_mul: Word
    mul_size: Word  # bytes an element: 4 for float32, or 2 for the output's type
    add: Pointer
    ld_add: Word
    add_size: Word
    settings: Pointer  # to FinishSettings

    @classmethod
    def call(cls, callee: Value, **arguments: Operand) -> Value:
        """A call need not name the operands that it skips."""
        skipped = dict.fromkeys(
            ["scale", "bias", "mul", "ld_mul", "mul_size", "add", "ld_add", "add_size"], 0
        )
        return super().call(callee, **{**skipped, **arguments})


@dataclass(frozen=True)
class Finish(Routine):
    """out = activation(sums * scale + bias) * mul + add, on a few tiles that are still in L1."""

    sums: str
    out: str
    activation: str
    lmul: int

    def emit(self, isa: Isa) -> Function:
        given = FinishArguments()
        f, settings = given.f, FinishSettings(given.settings)
        first, second, zero_point = settings.first.get(), settings.second.get(), settings.zero_point.get()
        for column, lanes in isa.vector(f, self.lmul).sweep(given.n):
            with f.loop(given.rows) as row:
                sums = lanes.load(given.sums + row * given.ld_sums + 4 * column, self.sums)
                y = f.variable(widen(sums, self.sums, "float32"))
                with f.when(given.scale.ne(0)):
                    y.set(y * lanes.load(given.scale + 4 * column, "float32"))
                with f.when(given.bias.ne(0)):
                    y.set(y + lanes.load(given.bias + 4 * column, "float32"))
                y.set(FUNCTIONS[self.activation](y.get(), first, second))
                with f.when(given.mul.ne(0)):
                    for x in self._floats(lanes, given.mul + row * given.ld_mul, column, given.mul_size):
                        y.set(y * x)
                with f.when(given.add.ne(0)):
                    for x in self._floats(lanes, given.add + row * given.ld_add, column, given.add_size):
                        y.set(y + x)
                address = given.out + row * given.ld_out + ELEMENTS[self.out].size * column
                lanes.store(address, convert(lanes, y.get(), self.out, zero_point))
        return f

    def _floats(self, lanes: Lanes, row: Value, column: Value, size: Value) -> Iterator[Value]:
        """Emit the caller's loop body for each type that `mul` or `add` can have, with its values."""
        if ELEMENTS[self.out].size != 2:
            yield lanes.load(row + 4 * column, "float32")
            return
        for type in ("float32", self.out):
            with lanes.f.when(size.eq(ELEMENTS[type].size)):
                yield lanes.widen(lanes.load(row + ELEMENTS[type].size * column, type), type, "float32")
