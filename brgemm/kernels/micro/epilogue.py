"""What happens to sums on their way to the output."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, limits, narrow, widen
from brgemm.isa.ir import Function, Operand, Value
from brgemm.isa.records import Float, Pointer, Signature, Struct, Word
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.activations import FUNCTIONS, Activation, X, split

PIECEWISE_LINEAR = ("", "relu", "clamp")
TOGETHER = 4  # rows, whose steps hide each other's latency on an in-order core


@dataclass(frozen=True)
class Perhaps:
    """An operand of the epilogue whose presence is known only at run time."""

    present: Value
    load: Callable[[], Value]


Choice: TypeAlias = Callable[[dict[str, Perhaps]], Mapping[str, X]]


def post_ops(
    sums: X,
    activation: tuple[str, X, X],
    *,
    row_scale: X = None,
    scale: X = None,
    old: X = None,
    bias: X = None,
    mul: X = None,
    add: X = None,
) -> X:
    """The one epilogue: `activation(sums * scale * row_scale + old + bias) * mul + add`.

    Like an activation, it both emits vector code and computes on NumPy arrays. An operand is a number, a
    vector, an array, a `Perhaps` or None. `activation` is as `activations.split` gives it.
    """
    name, *parameters = activation
    y = _combined(sums, operator.mul, scale, row_scale)
    y = FUNCTIONS[name](_combined(y, operator.add, old, bias), *parameters)
    return _combined(_combined(y, operator.mul, mul), operator.add, add)


def _combined(y: X, operation: Callable[[X, X], X], *operands: X) -> X:
    for operand in operands:
        if isinstance(operand, Perhaps):
            result = y.f.variable(y)
            with y.f.when(operand.present):
                result.set(operation(y, operand.load()))
            y = result.get()
        elif operand is not None:
            y = operation(y, operand)
    return y


def convert(lanes: Lanes, y: Value, to: str, zero_point: Operand) -> Value:
    """From float32 to the output type. Integers are rounded half to even, shifted, and saturated."""
    if not ELEMENTS[to].limits:
        return narrow(y, to)
    zero = lanes.f.value(zero_point, "float")
    low, high = (limit - zero for limit in limits(to))
    return shifted(lanes.round_within(y, low, high), zero.cast("fptosi", "i16"))


def shifted(steps: Value, zero_point: Value) -> Value:
    """Bytes, from what `round_within` gave and an int16."""
    return (steps.cast("trunc", "i16") + zero_point).cast("trunc", "i8")


class FinishSettings(Struct):
    """What is the same in every call of a job's epilogue."""

    first: Float  # the activation's two parameters
    second: Float
    zero_point: Float  # of an 8-bit output
    add_first: Word  # `add` comes before the activation, as in ResNet. There must be one

    @classmethod
    def of(cls, activation: Activation, zero_point: int = 0, *, add_first: bool = False) -> bytes:
        _, first, second = split(activation)
        return cls.pack(first=first, second=second, zero_point=zero_point, add_first=add_first)


class FinishArguments(Signature, optional_from="row_scale"):
    """Strides are in bytes. An operand that is null is skipped."""

    sums: Pointer  # (rows, n)
    ld_sums: Word
    out: Pointer
    ld_out: Word
    rows: Word
    n: Word
    settings: Pointer  # to FinishSettings
    row_scale: Pointer  # float32, one for each row
    ld_row_scale: Word
    scale: Pointer  # float32, one for each column
    bias: Pointer  # the same
    mul: Pointer  # (rows, n)
    ld_mul: Word
    mul_size: Word  # bytes an element: 4 for float32, or 2 for the output's type
    add: Pointer
    ld_add: Word
    add_size: Word


@dataclass(frozen=True)
class Finish(Routine):
    """`post_ops`, on a few tiles that are still in the cache. It writes each row from end to end.

    An int32 output is a copy of the sums.
    """

    sums: str
    out: str
    activation: str
    lmul: int

    def emit(self, isa: Isa) -> Function:
        given = FinishArguments()
        f = given.f
        if self.activation in PIECEWISE_LINEAR:
            # So little arithmetic would be outweighed by asking, for each vector, about absent operands.
            bare = given.bias.eq(0) & given.mul.eq(0) & given.add.eq(0)
            with f.when(bare & given.scale.eq(0) & given.row_scale.eq(0)):
                sizes = (given.n * ELEMENTS[type].size for type in (self.sums, self.out))
                with f.when(given.ld_sums.eq(next(sizes)) & given.ld_out.eq(next(sizes))):  # one long row
                    given.n.set(given.n * given.rows)
                    given.rows.set(1)
                self._loop(given, isa, lambda _: {})
                f.leave()
            with f.when(bare & given.scale.eq(0)):
                self._loop(
                    given, isa, lambda operands: {"row_scale": operands["row_scale"].load()}, tapers=True
                )
                f.leave()
            if self.sums == "int32":
                with f.when(bare & given.row_scale.eq(0)):
                    if ELEMENTS[self.out].is_byte and isa.in_order:
                        with f.when(given.rows >= 2 * TOGETHER):
                            self._requantize(given, isa)
                            f.leave()
                    self._loop(given, isa, lambda operands: {"scale": operands["scale"].load()})
                    f.leave()
        self._loop(given, isa, dict)
        return f

    def _loop(self, given: FinishArguments, isa: Isa, choose: Choice, *, tapers: bool = False) -> None:
        """`choose` picks the operands that this loop applies. Tapering is more code, for short rows."""
        f = given.f
        settings = FinishSettings(given.settings)
        activation = self.activation, settings.first.get(), settings.second.get()
        zero_point = settings.zero_point.get()
        add_first = settings.add_first.ne(0)
        whole = isa.vector(f, self.lmul)
        row_step = f.where(given.row_scale.ne(0), given.ld_row_scale, 0)
        with f.loop(given.rows) as row:
            for column, lanes in (whole.tapering_sweep if tapers else whole.sweep)(given.n):
                y = lanes.load(given.sums + ELEMENTS[self.sums].size * column, self.sums)
                if self.out != "int32":
                    operands = choose(self._operands(given, lanes, row, column, add_first))
                    y = post_ops(widen(y, self.sums, "float32"), activation, **operands)
                    y = convert(lanes, y, self.out, zero_point)
                lanes.store(given.out + ELEMENTS[self.out].size * column, y)
            given.sums.set(given.sums + given.ld_sums)
            given.out.set(given.out + given.ld_out)
            given.row_scale.set(given.row_scale + row_step)

    def _requantize(self, given: FinishArguments, isa: Isa) -> None:
        """For scales alone. Each of the rows that go together runs through its own part, as a stream."""
        f = given.f
        settings = FinishSettings(given.settings)
        activation = self.activation, settings.first.get(), settings.second.get()
        zero = settings.zero_point.get()
        low, high = (limit - zero for limit in limits(self.out))
        shift = zero.cast("fptosi", "i16")
        part = f.ceil_div(given.rows, TOGETHER)
        with f.loop(part) as row:
            rows = [row + f.min(part * index, given.rows - part) for index in range(TOGETHER)]  # may overlap
            starts = [given.sums + x * given.ld_sums for x in rows]
            outs = [given.out + x * given.ld_out for x in rows]
            for column, lanes in isa.vector(f, self.lmul).sweep(given.n):
                sums = [lanes.load(start + 4 * column, self.sums) for start in starts]
                scale = lanes.load(given.scale + 4 * column, "float32")
                scaled = [post_ops(widen(x, self.sums, "float32"), activation, scale=scale) for x in sums]
                steps = [lanes.round_within(y, low, high) for y in scaled]
                for out, levels in zip(outs, [shifted(x, shift) for x in steps], strict=True):
                    lanes.store(out + column, levels)

    def _operands(
        self, given: FinishArguments, lanes: Lanes, row: Value, column: Value, add_first: Value
    ) -> dict[str, Perhaps]:
        def by_column(start: Value) -> Perhaps:
            return Perhaps(start.ne(0), lambda: lanes.load(start + 4 * column, "float32"))

        def by_cell(start: Value, stride: Value, size: Value) -> Perhaps:
            return Perhaps(start.ne(0), lambda: self._floats(lanes, start + row * stride, column, size))

        add = by_cell(given.add, given.ld_add, given.add_size)
        return {
            "row_scale": Perhaps(given.row_scale.ne(0), lambda: given.row_scale.load("float")),
            "scale": by_column(given.scale),
            "old": Perhaps(add_first, add.load),
            "bias": by_column(given.bias),
            "mul": by_cell(given.mul, given.ld_mul, given.mul_size),
            "add": Perhaps(add.present ^ add_first, add.load),
        }

    def _floats(self, lanes: Lanes, row: Value, column: Value, size: Value) -> Value:
        """Part of `mul` or `add`, of either type that they can have."""
        if ELEMENTS[self.out].size != 2:
            return lanes.load(row + 4 * column, "float32")
        x = lanes.f.variable(lanes.zero("float32"))
        for type in ("float32", self.out):
            with lanes.f.when(size.eq(ELEMENTS[type].size)):
                x.set(lanes.widen(lanes.load(row + ELEMENTS[type].size * column, type), type, "float32"))
        return x.get()
