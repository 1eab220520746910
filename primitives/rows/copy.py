"""Copies from any strides to any others, and conversions between float types."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.integers import ceil_div
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.elementwise import CopyDriver, ElementDriver
from brgemm.kernels.drivers.walk import Numbers
from brgemm.primitives.common.operation import Call
from brgemm.primitives.rows.walking import SHORT, Axis, Problem, Walking, lmul_for, walked_call, write

MOVED = {1: "int8", 2: "int16", 4: "int32"}  # by size. A wider element is moved as several pieces
PIECE = 4  # bytes


@dataclass(frozen=True)
class Copy(Walking):
    """Its operands are out and src. A new result is in C order; or with `options.out_dtype`, lies as src."""

    def check(self, *given: Any) -> Call:
        src = arrays.read("src", given[1])
        wanted = self.options.out_dtype
        dtype = arrays.dtype_of(wanted) if wanted else src.dtype
        return walked_call(given[0], [src], src.shape, dtype, like=[src] if wanted else [])

    def inner_axes(self, call: Call) -> list[Axis]:
        pieces = call.dtype.itemsize // PIECE
        return [Axis(pieces, (PIECE, PIECE))] if pieces > 1 else []

    def types(self, problem: Problem) -> tuple[str, ...]:
        out, src = problem.types
        if out != src:
            return super().types(problem)
        if src == "complex64":
            raise UnsupportedError("there is no kernel for complex64, which need not be aligned to its size")
        return (MOVED[_moved_size(problem)],)

    def own_parameters(self) -> bytes:
        return Numbers.pack(first=0, second=0)

    def driver(self, problem: Problem) -> Routine:
        target = self.options.target
        types = self.types(problem)
        if problem.types[0] != problem.types[1]:
            return ElementDriver("", types, target.isa.lmuls[-1])
        columns, rows, *_ = problem.axes
        size = _moved_size(problem)
        opposed = columns.strides[0] == rows.strides[1] == size
        if problem.is_crossed and opposed and min(columns.size, rows.size) >= SHORT:
            return CopyDriver(types[0], lmul_for(target, 1), transposes=True)
        return CopyDriver(types[0], lmul_for(target, ceil_div(columns.size * size, PIECE)))

    def on_numpy(self, call: Call, result: Array) -> None:
        write(result, np.asarray(call.inputs[0]))


def _moved_size(problem: Problem) -> int:
    return min(PIECE, arrays.dtype_of(problem.types[0]).itemsize)
