"""What operations on contiguous arrays share, when each thread takes an equal part of the elements."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from brgemm import arrays, strides
from brgemm.isa.capabilities import Way
from brgemm.jit.routine import Routine
from brgemm.primitives.common.checks import float_way
from brgemm.primitives.common.operation import Call, Operation
from brgemm.primitives.common.plan import size_class, threads_worth, vector_cycles
from brgemm.runtime.job import Arrays, Work
from brgemm.runtime.shares import CHECKPOINT_ELEMENTS
from brgemm.runtime.shortcuts import Variation
from brgemm.strides import Sizes


class Problem(NamedTuple):
    operation: Operation  # type: ignore[type-arg]
    src: str  # types
    out: str
    elements: range  # of src
    operands: int

    def __str__(self) -> str:
        return f"{type(self.operation).__name__} of up to {self.elements[-1]} {self.src}"


class EqualShares(Operation[Call, Problem]):
    def problem(self, call: Call, out_strides: Sizes) -> Problem | None:
        src = call.inputs[0]
        assert src is not None
        shape, size = call.driver_shape or call.shape, call.dtype.itemsize
        if strides.reshaped(shape, out_strides, (math.prod(shape),), size) != (size,):
            return None
        types = arrays.type_name(src.dtype), arrays.type_name(call.dtype)
        return Problem(self, *types, size_class(src.size, per_octave=1), 1 + len(call.inputs))

    def way(self, problem: Problem) -> Way:
        return float_way(self.options.target, [problem.src])

    def work(self, driver: Routine, problem: Problem, cpus: int, *, steps: int) -> Work:
        """For a driver that takes about `steps` vector instructions an element."""
        target = self.options.target
        worth = threads_worth(vector_cycles(problem.elements[0] * steps, target), target)
        return Work(
            driver=driver,
            operands=problem.operands,
            multiply_adds=problem.elements[-1] * steps,
            between_checkpoints=CHECKPOINT_ELEMENTS * steps,
            threads=min(worth, cpus),
            pieces=min(worth, cpus),
            scalable=worth > 1,
        )

    def variations(self, call: Call, problem: Problem, given: Arrays) -> Iterable[tuple[Problem, Variation]]:
        """Each axis that is longer than 1 may have any size, while the elements stay in their class."""
        labels = {(0, axis): label for axis, label in self.result_axes(call).items()}
        for position, array in enumerate(given[1:], 1):
            if array is not None:
                long_axes = (axis for axis in range(-array.ndim, 0) if array.shape[axis] > 1)
                labels |= {(position, axis): self.label(position, axis) for axis in long_axes}
        return [(problem, Variation(labels, problem.elements))]

    def label(self, position: int, axis: int) -> int:
        """The axis of src that an input's axis runs along."""
        return axis

    def result_axes(self, call: Call) -> dict[int, int]:
        """The same, for those of the result's axes that may vary."""
        return {axis: axis for axis in range(-len(call.shape), 0) if call.shape[axis] > 1}
