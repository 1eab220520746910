"""What the operations on the one walk share: its axes, their order, its blocks and its threads."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from brgemm import arrays, strides
from brgemm.arrays import FLOAT32, Array
from brgemm.errors import UnsupportedError
from brgemm.integers import ceil_div, round_up
from brgemm.isa.capabilities import FLOATS, Way
from brgemm.isa.targets import STREAMS, Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.elementwise import TILE_COLUMNS, TILE_ROWS
from brgemm.kernels.drivers.walk import WALK_AXES, Course, Steps
from brgemm.primitives.common.checks import check_out, float_types, float_way
from brgemm.primitives.common.operation import Call, Operation, Variations
from brgemm.primitives.common.plan import PlainPlan, size_class, threads_worth, vector_cycles
from brgemm.runtime.job import Arrays, Work
from brgemm.runtime.operands import MOST_AXES
from brgemm.runtime.shares import CHECKPOINT_ELEMENTS
from brgemm.runtime.shortcuts import EXACT, Variation
from brgemm.strides import Sizes

# An element takes about as long as this many multiply-adds, if memory sets the pace or if arithmetic does.
LIGHT, HEAVY = 12, 30
SHORT = 8  # with fewer columns, starting each row costs more than strided access along another axis
SMALL_BLOCK = 256  # elements. Finding a block takes about as long as walking this many
BLOCKS_A_THREAD = 16  # so that equal numbers of blocks are nearly equal work


class Axis(NamedTuple):
    size: int
    strides: Sizes  # of each operand
    free: bool = False  # it holds the result's slowest axis, and `size` is the largest of a class


class Problem(NamedTuple):
    operation: "Walking"
    types: tuple[str, ...]  # of each operand. An absent one has the result's
    axes: tuple[Axis, ...]  # the columns, the rows, and any others
    source: int  # the result's slowest axis, as a negative number; or 0 if no axis is free
    counts: range  # the sizes that it may have

    @property
    def is_crossed(self) -> bool:
        """Whether an operand lies along the rows, rather than the columns."""
        columns, rows, *_ = self.axes
        return any(0 < abs(b) < abs(a) for a, b in zip(columns.strides, rows.strides, strict=True))

    def __str__(self) -> str:
        sizes = " x ".join(str(axis.size) for axis in reversed(self.axes))
        return f"{type(self.operation).__name__} of up to {sizes} {self.types[1]}"


class Walking(Operation[Call, Problem]):
    """An operation whose inputs broadcast to its result. A job suits any size of the slowest axis's class."""

    WHOLE_ROWS: ClassVar[bool] = False  # the last axis is the columns, is contiguous, and is never cut

    @abstractmethod
    def driver(self, problem: Problem) -> Routine: ...

    def cost(self) -> int:
        """Of an element."""
        return LIGHT

    def own_parameters(self) -> bytes:
        """What the driver finds at `Walk.own`."""
        return b""

    def types(self, problem: Problem) -> tuple[str, ...]:
        """Those that the driver tells apart."""
        return float_choices(self.options.target, problem.types)

    def way(self, problem: Problem) -> Way:
        return float_way(self.options.target, self.types(problem))

    def inner_axes(self, call: Call) -> list[Axis]:
        """Any that lie inside an element."""
        return []

    def problem(self, call: Call, out_strides: Sizes) -> Problem | None:
        shape = call.driver_shape or call.shape
        by_axis = list(zip(out_strides, *(_broadcast(x, len(shape)) for x in call.inputs), strict=True))
        if self.WHOLE_ROWS and shape[-1] > 1 and out_strides[-1] != call.dtype.itemsize:
            return None
        long = [axis for axis in range(-len(shape), -self.WHOLE_ROWS) if shape[axis] > 1]
        long.sort(key=lambda axis: abs(out_strides[axis]))
        source = long[-1] if long else 0
        counts = size_class(shape[source] if long else 1, per_octave=2)
        axes = [Axis(counts[-1] if at == source else shape[at], by_axis[at], at == source) for at in long]
        axes = _merged([*self.inner_axes(call), *axes])
        if self.WHOLE_ROWS:
            axes.insert(0, Axis(shape[-1], by_axis[-1]))
        axes += [Axis(1, (0,) * (1 + len(call.inputs)))] * (2 - len(axes))
        dtypes = call.dtype, *(call.dtype if x is None else x.dtype for x in call.inputs)
        return Problem(self, tuple(map(arrays.type_name, dtypes)), self._arranged(axes), source, counts)

    def _arranged(self, axes: list[Axis]) -> tuple[Axis, ...]:
        """Chooses the columns and the rows, from axes in the order of the result's memory."""
        columns, *others = axes
        if not self.WHOLE_ROWS and columns.size < SHORT <= others[0].size:
            columns, others[0] = others[0], columns
        # Rows that share their cache lines come first, and then enough of them to make a block worth finding.
        choices = [
            axis
            for at, step in enumerate(columns.strides)
            for axis in sorted(others, key=lambda axis: abs(axis.strides[at]))
            if 0 < abs(axis.strides[at]) < abs(step)
        ]
        large = [axis for axis in others if axis.size * columns.size >= SMALL_BLOCK]
        # Of those, a few rows that src holds end to end are best: no operand jumps from block to block.
        row_bytes = columns.size * columns.strides[1]
        choices += [axis for axis in large if axis.size <= STREAMS and axis.strides[1] == row_bytes] + large
        rows = choices[0] if choices else max(others, key=lambda axis: axis.size)
        others.remove(rows)
        return columns, rows, *others

    def plan(self, problem: Problem, cpus: int) -> PlainPlan:
        target = self.options.target
        columns, rows, *_ = problem.axes
        elements = math.prod(axis.size for axis in problem.axes)
        least = elements // problem.counts[-1] * problem.counts[0]
        worth = threads_worth(vector_cycles(least * self.cost(), target), target)
        if self.WHOLE_ROWS:
            worth = min(worth, least // columns.size)
        threads = min(worth, cpus)

        block = min(
            CHECKPOINT_ELEMENTS, elements if threads == 1 else ceil_div(least, threads * BLOCKS_A_THREAD)
        )
        block_columns = columns.size if self.WHOLE_ROWS else min(columns.size, round_up(block, SMALL_BLOCK))
        block_rows = max(1, block // block_columns)
        tiled = problem.is_crossed and not self.WHOLE_ROWS
        if tiled:
            block_rows = min(rows.size, TILE_ROWS)
            block_columns = TILE_ROWS // block_rows * TILE_COLUMNS

        work = Work(
            driver=self.driver(problem),
            operands=len(problem.types),
            multiply_adds=elements * self.cost(),
            between_checkpoints=block_rows * block_columns * self.cost(),
            threads=threads,
            pieces=threads,
            scratch=TILE_ROWS * TILE_COLUMNS * FLOAT32.itemsize if tiled else 0,
            scalable=worth > 1,
        )
        return PlainPlan(work, self._record(problem, block_columns, block_rows))

    def _record(self, problem: Problem, block_columns: int, block_rows: int) -> bytes:
        axes = problem.axes
        types = self.types(problem)
        unused = [0] * (WALK_AXES - len(axes))
        course = Course.pack(
            axes=len(axes),
            sizes=[axis.size // problem.counts[-1] if axis.free else axis.size for axis in axes] + unused,
            free=next((index for index, axis in enumerate(axes) if axis.free), -1),
            source=max(0, -1 - problem.source),
            block_columns=block_columns,
            block_rows=block_rows,
        )
        steps = (
            Steps.pack(
                type=types.index(type) if type in types else 0,
                strides=[axis.strides[position] for axis in axes] + unused,
            )
            for position, type in enumerate(problem.types)
        )
        return b"".join([course, *steps, self.own_parameters()])

    def variations(self, call: Call, problem: Problem, given: Arrays) -> Variations[Problem]:
        axis = problem.source
        if not axis or call.driver_shape:
            return [(problem, EXACT)]
        shapes = call.shape, *(() if x is None else x.shape for x in given[1:])
        along = (
            at for at, shape in enumerate(shapes) if len(shape) >= -axis and shape[axis] == call.shape[axis]
        )
        return [(problem, Variation({(position, axis): 0 for position in along}, problem.counts))]


def _broadcast(array: Array | None, ndim: int) -> Sizes:
    """Its strides along the result's axes."""
    own = (
        [] if array is None else [b if a > 1 else 0 for a, b in zip(array.shape, array.strides, strict=True)]
    )
    return (*[0] * (ndim - len(own)), *own)


def _merged(axes: list[Axis]) -> list[Axis]:
    """An axis joins the one before it, if every operand steps on evenly from that one's end."""
    merged = axes[:1]
    for axis in axes[1:]:
        last = merged[-1]
        if axis.strides == tuple(stride * last.size for stride in last.strides):
            merged[-1] = Axis(last.size * axis.size, last.strides, axis.free)
        else:
            merged.append(axis)
    return merged


def walked_call(out: Any, inputs: Arrays, shape: Sizes, dtype: np.dtype[Any], *, like: Arrays) -> Call:
    """For inputs that broadcast to `shape`. A new result lies as the first of `like` with all its axes."""
    out = check_out(out, shape, dtype)
    inputs = [None if x is None else arrays.copyable("an operand", x) for x in inputs]
    size = math.prod(shape)
    if len(shape) > MOST_AXES and size:
        long = [*(length for length in shape[:-2] if length > 1), *shape[-2:]]
        seen = math.prod(long[: 1 - MOST_AXES]), *long[1 - MOST_AXES :]
        inputs = [
            x
            if x is None or x.ndim <= 2
            else arrays.copyable("an operand", np.broadcast_to(x, shape)).reshape(seen)
            for x in inputs
        ]
        return Call(inputs=inputs, out=out, shape=shape, dtype=dtype, multiply_adds=size, driver_shape=seen)
    whole = (x for x in like if x is not None and x.shape == shape)
    model = next((x for x in whole if not strides.overlap(shape, x.strides, x.itemsize)), None)
    order = None if model is None or model.flags.c_contiguous else strides.order_of(model.strides)
    return Call(inputs=inputs, out=out, shape=shape, dtype=dtype, multiply_adds=size, order=order)


def float_choices(target: Target, types: Iterable[str]) -> tuple[str, ...]:
    """A driver is made either for float32, or for every float type that the target has."""
    if others := {*types} - {*FLOATS}:
        raise UnsupportedError(f"there is no kernel for element-wise work on {min(others)}")
    return ("float32",) if {*types} == {"float32"} else tuple(dict.fromkeys([*float_types(target), *types]))


def lmul_for(target: Target, words: int) -> int:
    """For rows of so many 32-bit words. A group costs as much however few of its lanes are active."""
    return target.isa.least_lmul(max(words, 2 * target.isa.lanes))


def widened(array: Array) -> Array:
    """For NumPy to compute on: 16-bit floats become float32."""
    return arrays.cast(array, FLOAT32) if arrays.type_name(array.dtype) in FLOATS else array


def write(result: Array, values: Any) -> None:
    """What NumPy computed, which has the driver's shape."""
    result[...] = arrays.cast(np.asarray(values), result.dtype).reshape(result.shape)
