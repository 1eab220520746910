"""Layer norm, RMS norm and softmax, along the last axis."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import FLOAT32, Array
from brgemm.errors import invalid, real
from brgemm.kernels.drivers.rows import RowDriver
from brgemm.kernels.drivers.walk import Numbers
from brgemm.kernels.micro.activations import FLOAT32_MAX
from brgemm.primitives.common.checks import read_floats
from brgemm.primitives.common.operation import Call
from brgemm.primitives.rows.walking import HEAVY, Problem, Walking, walked_call, widened, write


def read_rows(x: Any, least_axes: int = 1) -> Array:
    """The operand of an operation on whole rows."""
    src = read_floats("x", x)
    if src.ndim < least_axes:
        raise invalid("the shape of x", src.shape, f"must have at least {least_axes} of its axes")
    return arrays.with_rows(src)


def read_beside(src: Array, name: str, value: Any) -> Array:
    """A weight or a table. One in float64 does not send the work on a narrower src to NumPy."""
    array = read_floats(name, value, np.dtype(np.float64) if src.itemsize > FLOAT32.itemsize else FLOAT32)
    if array.itemsize > FLOAT32.itemsize >= src.itemsize:
        array = arrays.cast(array, FLOAT32)
    return arrays.with_rows(array) if array.ndim else array


@dataclass(frozen=True)
class Norm(Walking):
    """Its operands are out, src, weight and bias."""

    WHOLE_ROWS = True

    name: str  # "layer_norm" or "rms_norm"
    eps: float

    def __post_init__(self) -> None:
        if not 0 <= real("eps", self.eps) <= FLOAT32_MAX:
            raise invalid("eps", self.eps, "must be finite in float32, and not negative")

    def check(self, *given: Any) -> Call:
        out, x, weight, bias = given
        src = read_rows(x)
        inputs: list[Array | None] = [src]
        for name, value in (("weight", weight), ("bias", bias)):
            vector = None if value is None else read_beside(src, name, value)
            if vector is not None and vector.shape != src.shape[-1:]:
                raise invalid(f"the shape of {name}", vector.shape, f"must be {src.shape[-1:]}")
            inputs.append(vector)
        return walked_call(out, inputs, src.shape, src.dtype, like=[src])

    def own_parameters(self) -> bytes:
        return Numbers.pack(first=float(self.eps), second=0)

    def driver(self, problem: Problem) -> RowDriver:
        return RowDriver(self.name, self.types(problem))

    def on_numpy(self, call: Call, result: Array) -> None:
        if not result.size:
            return
        src, weight, bias = call.inputs
        x = widened(np.asarray(src)).astype(np.float64)
        for _ in range(2 if self.name == "layer_norm" else 0):  # the second mends the first's rounding
            x -= x.mean(-1, keepdims=True)
        y = x / np.sqrt((x * x).mean(-1, keepdims=True) + float(self.eps))
        y = y if weight is None else y * widened(weight)
        write(result, y if bias is None else y + widened(bias))


@dataclass(frozen=True)
class Softmax(Walking):
    """Its operands are out and src."""

    WHOLE_ROWS = True

    def check(self, *given: Any) -> Call:
        src = read_rows(given[1])
        return walked_call(given[0], [src], src.shape, src.dtype, like=[src])

    def cost(self) -> int:
        return HEAVY

    def driver(self, problem: Problem) -> RowDriver:
        return RowDriver("softmax", self.types(problem))

    def on_numpy(self, call: Call, result: Array) -> None:
        x = widened(np.asarray(call.inputs[0]))
        weights = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
        write(result, weights / weights.sum(-1, keepdims=True))
