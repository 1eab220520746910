"""`Rows`: norms, softmax, activations and element-wise arithmetic, for the front ends. It is not public."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import FLOAT32, Array
from brgemm.errors import invalid, real
from brgemm.isa.capabilities import FLOATS
from brgemm.isa.targets import Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.rows import (
    BINARY,
    NORMS,
    OPERATIONS,
    WHOLE_ROW,
    Parameters,
    RowDriver,
)
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import Activation
from brgemm.kernels.micro.epilogue import post_ops
from brgemm.primitives.common.checks import check_out, float_types
from brgemm.primitives.common.operation import Call
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import PlainPlan
from brgemm.primitives.rows.shared import EqualShares, Problem
from brgemm.runtime.operands import MOST_AXES
from brgemm.runtime.shortcuts import Shortcuts

# Roughly the vector instructions that an element takes, in the cheapest operations and in the others.
LIGHT_STEPS, HEAVY_STEPS = 6, 24
LIGHT = (*BINARY, "scale_rows", "relu", "clamp", "leaky_relu")


class Rows:
    """One operation, on ndarrays of float32, float16 or bfloat16 of any shape. It computes in float32.

    | `operation` | `rows(src, other, bias)` is |
    |---|---|
    | "layer_norm", "rms_norm" | that norm of the last axis, times `other + weight_offset`, plus `bias` |
    | "softmax" | the softmax of the last axis |
    | "scale_rows" | `src * other[:, None] + bias[:, None]`, as in a batch norm |
    | "add", "multiply" | `src` with `other`, which has its shape or no axes |
    | an activation | that activation |

    `eps` is added to a norm's variance. `threads` and `target` are as for a layer. NumPy never stands in:
    where there is no kernel a call raises UnsupportedError, and the framework's own code should run.
    """

    def __init__(
        self,
        operation: Activation,
        *,
        eps: float = 0.0,
        weight_offset: float = 0.0,
        threads: int | None = None,
        target: str | None = None,
    ) -> None:
        if isinstance(operation, str) and operation in (*WHOLE_ROW, *BINARY):
            split = operation, real("eps", eps), real("weight_offset", weight_offset)
        else:
            split = activations.split(activations.check(operation or ""))
        self._operation = RowOperation(Options.check(target=target, threads=threads, impl="jit"), *split)
        self.operation = self._operation.name
        self._shortcuts = Shortcuts()

    def __call__(
        self, src: Array, other: Array | None = None, bias: Array | None = None, out: Array | None = None
    ) -> Array:
        """The result, in `out` if that is given. Operands that are not contiguous are copied."""
        given = out, src, other, bias
        result: Array | None = self._shortcuts.run(given)
        return self._operation.run(given, self._shortcuts) if result is None else result


@dataclass(frozen=True)
class RowOperation(EqualShares):
    """Its operands are out, src, other and bias."""

    name: str
    first: float  # the driver's parameters
    second: float

    def check(self, *given: Any) -> Call:
        out, src, other, bias = given
        name = self.name
        if arrays.type_name(src.dtype) not in FLOATS:
            raise invalid("the type of src", src.dtype, f"must be one of {', '.join(FLOATS)}")
        if src.ndim < (name in WHOLE_ROW) + (name == "scale_rows"):
            raise invalid("the shape of src", src.shape, "must have more axes")
        per_column = [None, src.shape[-1:]] if name in NORMS else [None]
        vectors = [src.shape[-2:-1]] if name == "scale_rows" else per_column
        others = [src.shape, ()] if name in BINARY else vectors
        for operand, array, shapes in (("other", other, others), ("bias", bias, vectors)):
            shape = None if array is None else array.shape
            if shape not in shapes:
                raise invalid(f"the shape of {operand}", shape, f"must be {' or '.join(map(str, shapes))}")
            if array is not None and array.dtype != src.dtype:
                raise invalid(f"the type of {operand}", array.dtype, "must be that of src")

        seen = src.shape if src.ndim <= MOST_AXES else (math.prod(src.shape[:-2]), *src.shape[-2:])
        inputs = [None if x is None else np.require(x, requirements=["C", "A"]) for x in (src, other, bias)]
        return Call(
            inputs=[x.reshape(seen) if x is not None and x.shape == src.shape else x for x in inputs],
            out=check_out(out, src.shape, src.dtype),
            shape=src.shape,
            dtype=src.dtype,
            multiply_adds=src.size,
            driver_shape=seen,
        )

    def plan(self, problem: Problem, cpus: int) -> PlainPlan:
        steps = LIGHT_STEPS if self.name in LIGHT else HEAVY_STEPS
        work = self.work(RowDriver(self.name, problem.src), problem, cpus, steps=steps)
        return PlainPlan(work, Parameters.pack(first=self.first, second=self.second))

    def on_numpy(self, call: Call, result: Array) -> None:
        x, other, bias = (None if x is None else arrays.cast(x, FLOAT32) for x in call.inputs)
        if call.multiply_adds:
            result[...] = arrays.cast(self._formula(x, other, bias), call.dtype).reshape(call.shape)

    def _formula(self, x: Any, other: Any, bias: Any) -> Any:
        if self.name in NORMS:
            x = x - x.mean(-1, keepdims=True) if self.name == "layer_norm" else x
            y = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.first)
            return post_ops(y, ("", 0, 0), mul=None if other is None else other + self.second, add=bias)
        if self.name == "softmax":
            weights = np.exp(x - x.max(-1, keepdims=True))
            return weights / weights.sum(-1, keepdims=True)
        if self.name == "scale_rows":
            return x * other[:, None] + bias[:, None]
        if self.name in BINARY:
            return x + other if self.name == "add" else x * other
        return activations.FUNCTIONS[self.name](x, self.first, self.second)

    def label(self, position: int, axis: int) -> int:
        return -2 if self.name == "scale_rows" and position > 1 else axis


def routines(target: Target) -> set[Routine]:
    """All that `Rows` can need on a target."""
    return {RowDriver(operation, type) for operation in OPERATIONS for type in float_types(target)}
