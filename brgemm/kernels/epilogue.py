"""What happens to accumulators on their way to the output."""

from collections.abc import Callable
from dataclasses import dataclass

from brgemm.isa.elements import ELEMENTS, narrow, widen
from brgemm.isa.ir import Function, Operand, Value, Variable
from brgemm.isa.targets import Isa
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine, lanes_of, signature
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


@dataclass(frozen=True)
class Finish(Routine):
    """out = activation(sums * scale + bias) * mul + add, on a few tiles that are still in L1.

    Null operands are skipped. `scale` and `bias` are float32, one per column. `mul` and `add` are
    float32 or, if their size is 2, the output's type. `numbers` holds the activation's two parameters and
    the zero point.
    """

    sums: str
    out: str
    activation: str
    lmul: int

    def emit(self, isa: Isa) -> Function:
        f = Function(
            signature(
                "*sums ld_sums *out ld_out rows n *scale *bias "
                "*mul ld_mul mul_size *add ld_add add_size *numbers"
            )
        )
        first, second, zero_point = ((f["numbers"] + 4 * i).load("float") for i in range(3))

        def apply(
            y: Variable, name: str, combine: Callable[[Value, Value], Value], row: Value | None = None
        ) -> None:
            with f.when(f[name].ne(0)):
                start = f[name] if row is None else f[name] + row * f[f"ld_{name}"]
                if row is None or ELEMENTS[self.out].size != 2:
                    y.set(combine(y, lanes.load(start + 4 * column, "float32")))
                    return
                for element in ("float32", self.out):
                    size = ELEMENTS[element].size
                    with f.when(f[f"{name}_size"].eq(size)):
                        y.set(
                            combine(
                                y, lanes.widen(lanes.load(start + size * column, element), element, "float32")
                            )
                        )

        for column, lanes in lanes_of(f, isa, self.lmul).sweep(f["n"]):
            with f.loop(f["rows"]) as row:
                sums = lanes.load(f["sums"] + row * f["ld_sums"] + 4 * column, self.sums)
                y = f.variable(widen(sums, self.sums, "float32"))
                apply(y, "scale", Value.__mul__)
                apply(y, "bias", Value.__add__)
                y.set(FUNCTIONS[self.activation](y.get(), first, second))
                apply(y, "mul", Value.__mul__, row)
                apply(y, "add", Value.__add__, row)
                address = f["out"] + row * f["ld_out"] + ELEMENTS[self.out].size * column
                lanes.store(address, convert(lanes, y.get(), self.out, zero_point))
        return f
