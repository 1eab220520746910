"""Where a value lies, and the views that move no data: reshapes, transposes, slices and broadcasts."""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from brgemm import strides
from brgemm.arrays import Array
from brgemm.errors import TraceError
from brgemm.strides import Sizes


@dataclass(eq=False, slots=True)
class Buffer:
    base: int | Array  # as in a `sequence.Reference`
    size: int = 0  # bytes, in the arena
    offset: int = 0  # there, once that is planned


class Place(NamedTuple):
    buffer: Buffer
    offset: int
    shape: Sizes
    strides: Sizes
    dtype: np.dtype[Any]


class Reshape(NamedTuple):
    shape: Sizes

    def apply(self, place: Place) -> Place | None:
        """None if the elements must be copied first."""
        steps = strides.reshaped(place.shape, place.strides, self.shape, place.dtype.itemsize)
        return None if steps is None else Place(place.buffer, place.offset, self.shape, steps, place.dtype)

    def undo(self, place: Place, shape: Sizes) -> Place | None:
        """Where a value of that shape must lie, for this view of it to be at `place`."""
        return Reshape(shape).apply(place)


class Strided(NamedTuple):
    """Each of its axes moves along one of the parent's, by so many elements. A new axis moves by 0."""

    shape: Sizes
    axes: Sizes
    steps: Sizes
    start: Sizes = ()  # the parent's index of the first element

    def apply(self, place: Place) -> Place:
        offset = place.offset + sum(map(operator.mul, self.start, place.strides))
        steps = [
            step and step * place.strides[axis] for axis, step in zip(self.axes, self.steps, strict=True)
        ]
        return Place(place.buffer, offset, self.shape, tuple(steps), place.dtype)

    def undo(self, place: Place, shape: Sizes) -> Place | None:
        """Only a transpose can be undone."""
        if self.steps != (1,) * len(shape) or self != transposed(shape, self.axes):
            return None
        return transposed(self.shape, tuple(map(self.axes.index, range(len(shape))))).apply(place)


View: TypeAlias = Reshape | Strided


def reshaped(shape: Sizes, new_shape: Sizes) -> Reshape:
    """One of the new sizes may be -1."""
    size = math.prod(shape)
    known = -math.prod(new_shape)
    if new_shape.count(-1) == 1 and known > 0:
        new_shape = tuple([size // known if x == -1 else x for x in new_shape])
    if math.prod(new_shape) != size or min(new_shape, default=0) < 0:
        raise TraceError.here(f"a value of shape {shape} cannot be reshaped to {new_shape}")
    return Reshape(new_shape)


def transposed(shape: Sizes, axes: Sizes) -> Strided:
    wrapped = tuple([axis + len(shape) if axis < 0 else axis for axis in axes])
    if sorted(wrapped) != list(range(len(shape))):
        raise TraceError.here(f"{axes} is not an order of the axes of a value of shape {shape}")
    return Strided(tuple([shape[axis] for axis in wrapped]), wrapped, (1,) * len(shape))


def broadcast(shape: Sizes, whole: Sizes) -> Strided:
    if not strides.broadcasts(shape, whole) or min(whole, default=0) < 0:
        raise TraceError.here(f"a value of shape {shape} does not broadcast to {whole}")
    axes = range(len(shape) - len(whole), len(shape))
    return Strided(whole, tuple(axes), tuple([int(axis >= 0 and shape[axis] != 1) for axis in axes]))


def indexed(shape: Sizes, index: tuple[Any, ...]) -> Strided:
    """NumPy's basic indexing."""
    if not all(x is None or x is ... or isinstance(x, slice | np.integer) or type(x) is int for x in index):
        raise TraceError.here(
            "a program's index takes integers, slices, None and ...; for rows, use a lookup"
        )
    ellipses = index.count(...)
    unnamed = len(shape) - (len(index) - index.count(None) - ellipses)
    if unnamed < 0 or ellipses > 1:
        raise TraceError.here(f"a value of shape {shape} has too few axes for this index")
    at = index.index(...) if ellipses else len(index)
    axes: list[Any] = []
    start: list[int] = []
    for item in (*index[:at], *[slice(None)] * unnamed, *index[at + 1 :]):
        axis = len(start)
        if item is None:
            axes.append((1, axis, 0))
        elif isinstance(item, slice):
            taken = range(shape[axis])[item]
            axes.append((len(taken), axis, taken.step))
            start.append(taken.start if taken else 0)
        elif -shape[axis] <= item < shape[axis]:
            start.append(int(item) % shape[axis])
        else:
            raise TraceError.here(f"index {item} is past axis {axis} of a value of shape {shape}")
    sizes, along, steps = zip(*axes, strict=True) if axes else ((), (), ())
    return Strided(sizes, along, steps, tuple(start) if any(start) else ())
