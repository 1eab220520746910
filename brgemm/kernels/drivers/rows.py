"""The work between a model's products: norms, softmax, activations, and element-wise sums and products."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, narrow
from brgemm.isa.ir import Function, Operand, Value
from brgemm.isa.records import Float, Struct
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.micro import activations
from brgemm.runtime.operands import ArrayHeader
from brgemm.runtime.shares import CHECKPOINT_ELEMENTS, Share

T = TypeVar("T")
NORMS = ("layer_norm", "rms_norm")
WHOLE_ROW = (*NORMS, "softmax", "scale_rows")  # the others treat each element alone
BINARY = ("add", "multiply")
OPERATIONS = (*WHOLE_ROW, *BINARY, *(name for name in activations.FUNCTIONS if name))
RUN = 512  # elements in a "row" of an element-wise operation
MOST_LMUL = 4  # which leaves an activation eight register groups
MOST_MEAN = 4.0  # standard deviations. Past this, a layer norm computes its mean again
LEAST_EXPONENT = -87.0  # below this, exp is not a normal float32


class Operands(NamedTuple, Generic[T]):
    """All are contiguous, and of one type."""

    out: T
    src: T
    other: T  # a norm's weight, if any; each row's scale; or a second operand, like src or with no axes
    bias: T  # a norm's, if any; or each row's shift


class Parameters(Struct):
    first: Float  # an activation's two parameters; or a norm's epsilon ...
    second: Float  # ... and what is added to each of its weights


@dataclass(frozen=True)
class RowDriver(Routine):
    """Runs one of OPERATIONS along the last axis, in float32. Each piece is an equal share of the rows."""

    operation: str
    type: str

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f, parameters = share.f, Parameters(share.parameters)
        operands = Operands(*share.operands(len(Operands._fields)))
        total = f.variable(1)
        with f.loop(operands.src.ndim) as axis:
            total.set(total * operands.src.sizes[axis])
        columns = operands.src.size(-1) if self.operation in WHOLE_ROW else f.value(RUN)
        rows = f.ceil_div(total, columns)
        lanes = isa.vector(f, min(isa.lmuls[-1], MOST_LMUL))

        step = f.ceil_div(CHECKPOINT_ELEMENTS, columns)
        with share.equal_part(rows, step) as (start, count), f.loop(count) as index:
            offset = (start + index) * columns
            row = _Row(self.type, lanes, operands, parameters, offset, f.min(columns, total - offset))
            row.compute(self.operation)
        return f


class _Row:
    """Emits the work on the `length` elements from `offset` on."""

    def __init__(
        self,
        type: str,
        lanes: Lanes,
        operands: Operands[ArrayHeader],
        parameters: Parameters,
        offset: Value,
        length: Value,
    ) -> None:
        self.f, self.type, self.lanes, self.length = lanes.f, type, lanes, length
        self.size = ELEMENTS[type].size
        self.out, self.src = (x.data + offset * self.size for x in (operands.out, operands.src))
        self.other, self.bias, self.offset = operands.other, operands.bias, offset
        self.first, self.second = parameters.first.get(), parameters.second.get()

    def compute(self, operation: str) -> None:
        if operation in NORMS:
            self._norm(centred=operation == "layer_norm")
        elif operation == "softmax":
            self._softmax()
        elif operation == "scale_rows":
            channel = self.offset / self.length % self.other.size(-1)
            scale, shift = (self._number(x.data + channel * self.size) for x in (self.other, self.bias))
            self._map(lambda x, *_: x * scale + shift)
        elif operation in BINARY:
            self._binary(Value.__add__ if operation == "add" else Value.__mul__)
        else:
            self._map(lambda x, *_: activations.FUNCTIONS[operation](x, self.first, self.second))

    def _load(self, lanes: Lanes, row: Value, column: Value) -> Value:
        return lanes.widen(lanes.load(row + column * self.size, self.type), self.type, "float32")

    def _number(self, address: Value) -> Value:
        """One element, in every lane."""
        stored = self.f.value(address.load(ELEMENTS[self.type].ir), self.lanes.type(self.type))
        return self.lanes.widen(stored, self.type, "float32")

    def _first_element(self) -> Value:
        return self.f.emit("float", f"extractelement {self._number(self.src)}, i32 0")

    def _map(self, function: Callable[[Value, Lanes, Value], Value]) -> None:
        """Write `function(x, lanes, column)` for each vector x of the row."""
        for column, lanes in self.lanes.sweep(self.length):
            y = function(self._load(lanes, self.src, column), lanes, column)
            lanes.store(self.out + column * self.size, narrow(y, self.type))

    def _padded(self, lanes: Lanes, x: Value, filler: Operand) -> Value:
        """`x`, with `filler` in the lanes past the row's end."""
        if lanes.length is None:
            return x
        index = self.f.call(lanes.type("int32"), "@llvm.stepvector")
        return self.f.where(index < self.f.value(lanes.length).cast("trunc", "i32"), x, filler)

    def _sum(self, term: Callable[[Value], Value], *, squared: bool = False) -> Value:
        """The sum over the row of `term(x)`, or of its square."""
        total = self.f.variable(self.lanes.zero("float32"))
        for column, lanes in self.lanes.sweep(self.length):
            y = self._padded(lanes, term(self._load(lanes, self.src, column)), 0.0)
            total.set(self.lanes.fma(total.get(), y, y, "float32") if squared else total + y)
        return self.lanes.sum(total.get())

    def _norm(self, *, centred: bool) -> None:
        f, one = self.f, self.f.value(1, "float")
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
                mean.set(f.where(is_finite, mean.get(), self._first_element()))
                mean.set(mean + self._sum(deviation) / count)
                variance.set(self._sum(deviation, squared=True) / count)
        scale = one / f.call("float", "@llvm.sqrt", variance + self.first)
        weight, bias = self.other.data.get(), self.bias.data.get()

        def normalised(x: Value, lanes: Lanes, column: Value) -> Value:
            y = f.variable(deviation(x) * scale)
            with f.when(weight.ne(0)):
                y.set(y * (self._load(lanes, weight, column) + self.second))
            with f.when(bias.ne(0)):
                y.set(y + self._load(lanes, bias, column))
            return y.get()

        self._map(normalised)

    def _softmax(self) -> None:
        f = self.f
        peaks = f.variable(f.value(-activations.FLOAT32_MAX, self.lanes.type("float32")))
        for column, lanes in self.lanes.sweep(self.length):
            x = self._padded(lanes, self._load(lanes, self.src, column), peaks)
            peaks.set(f.where(x > peaks, x, peaks))
        peak = f.call("float", "@llvm.vector.reduce.fmax", peaks)

        def weight(x: Value) -> Value:
            return f.where(x - peak < LEAST_EXPONENT, 0.0, activations._exp(x - peak))

        scale = f.value(1, "float") / self._sum(weight)
        self._map(lambda x, *_: weight(x) * scale)

    def _binary(self, combine: Callable[[Value, Value], Value]) -> None:
        with self.f.when(self.other.ndim.eq(0)):
            number = self._number(self.other.data)
            self._map(lambda x, *_: combine(x, number))
        with self.f.when(self.other.ndim.ne(0)):
            row = self.other.data + self.offset * self.size
            self._map(lambda x, lanes, column: combine(x, self._load(lanes, row, column)))
