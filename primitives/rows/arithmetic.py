"""Arithmetic and activations, element by element."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import BFLOAT16, FLOAT32, Array
from brgemm.errors import invalid
from brgemm.kernels.drivers.elementwise import ARITHMETIC, ElementDriver
from brgemm.kernels.drivers.walk import Numbers
from brgemm.kernels.micro import activations
from brgemm.primitives.common.checks import read_floats
from brgemm.primitives.common.operation import Call
from brgemm.primitives.rows.walking import (
    HEAVY,
    LIGHT,
    Problem,
    Walking,
    lmul_for,
    walked_call,
    widened,
    write,
)

CHEAP = ("add", "subtract", "multiply", "", "relu", "clamp", "leaky_relu")


@dataclass(frozen=True)
class Arithmetic(Walking):
    """Its operands are out, left and right. They broadcast, and their types are promoted, as in NumPy."""

    name: str  # one of ARITHMETIC

    def check(self, *given: Any) -> Call:
        out, *operands = given
        numbers_type = arrays.float_type(*operands)  # which a Python number takes
        left, right = (arrays.read("an operand", x, numbers_type) for x in operands)
        shape = broadcast_shape(left, right)
        return walked_call(out, (left, right), shape, self._promoted(left, right), like=(left, right))

    def _promoted(self, left: Array, right: Array) -> np.dtype[Any]:
        if left.dtype == right.dtype == BFLOAT16:
            return BFLOAT16
        types = [FLOAT32 if x.dtype == BFLOAT16 else x.dtype for x in (left, right)]
        try:
            return np.result_type(ARITHMETIC[self.name](*(np.empty(0, type) for type in types)))
        except TypeError:
            raise invalid(
                "the operands' type", left.dtype.name, f"must be one that NumPy can {self.name}"
            ) from None

    def cost(self) -> int:
        return LIGHT if self.name in CHEAP else HEAVY

    def driver(self, problem: Problem) -> ElementDriver:
        return _driver(self, self.name, problem)

    def on_numpy(self, call: Call, result: Array) -> None:
        left, right = (np.asarray(x) for x in call.inputs)
        wide = FLOAT32 if call.dtype == BFLOAT16 else call.dtype
        write(result, ARITHMETIC[self.name](arrays.cast(left, wide), arrays.cast(right, wide)))


@dataclass(frozen=True)
class Activate(Walking):
    """`options.activation`. Its operands are out and src."""

    def check(self, *given: Any) -> Call:
        src = read_floats("x", given[1])
        return walked_call(given[0], [src], src.shape, src.dtype, like=[src])

    def cost(self) -> int:
        return LIGHT if activations.split(self.options.activation)[0] in CHEAP else HEAVY

    def own_parameters(self) -> bytes:
        _, first, second = activations.split(self.options.activation)
        return Numbers.pack(first=first, second=second)

    def driver(self, problem: Problem) -> ElementDriver:
        return _driver(self, activations.split(self.options.activation)[0], problem)

    def on_numpy(self, call: Call, result: Array) -> None:
        name, *parameters = activations.split(self.options.activation)
        x = widened(np.asarray(call.inputs[0])).ravel()
        if x.size:
            write(result, activations.FUNCTIONS[name](x, *parameters))


def broadcast_shape(*operands: Array) -> tuple[int, ...]:
    shapes = [x.shape for x in operands]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise invalid("the list of the operands' shapes", shapes, "they must broadcast together") from None


def _driver(operation: Walking, name: str, problem: Problem) -> ElementDriver:
    """Only cheap work in float32 has a driver for short rows. The rest would wait for its own latency."""
    target = operation.options.target
    types = operation.types(problem)
    fits_rows = name in CHEAP and types == ("float32",)
    return ElementDriver(
        name, types, lmul_for(target, problem.axes[0].size) if fits_rows else target.isa.lmuls[-1]
    )
