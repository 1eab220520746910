"""`Value`: what a traced function has in place of an array."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partialmethod
from typing import Any, NoReturn, Protocol

import numpy as np

from brgemm import arrays, strides
from brgemm.errors import TraceError
from brgemm.graph import views
from brgemm.graph.views import Buffer, Place, View
from brgemm.isa.capabilities import FLOATS
from brgemm.primitives.common import recording
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm.matmul import matmul
from brgemm.primitives.rows.arithmetic import Arithmetic
from brgemm.primitives.rows.copy import Copy
from brgemm.strides import Sizes

# NumPy's own code for these uses nothing but a value's methods.
BY_METHODS = {np.reshape, np.transpose, np.swapaxes, np.moveaxis, np.squeeze, np.split, np.array_split}
BY_METHODS |= {np.shape, np.ndim, np.size}


class Owner(Protocol):
    """The trace that a value belongs to."""

    options: Options
    joined: dict[tuple[int, ...], tuple[Value, list[Value]]]  # see `_concatenate`

    def value_of(self, array: Any) -> Value: ...
    def write(self, part: Value, destination: Value) -> None: ...


class _NoSuchAttribute(TraceError, AttributeError):
    pass


class Value:
    """It has a shape and a type, but no elements. A view has a `parent`; any other value is a root."""

    __slots__ = ("computed", "dtype", "owner", "parent", "shape", "successor", "view", "views")

    def __init__(self, owner: Owner, shape: Sizes, dtype: np.dtype[Any], *, computed: bool = False) -> None:
        self.owner = owner
        self.shape = shape
        self.dtype = dtype
        self.computed = computed  # by the program, so that nothing outside it could see a write
        self.parent: Value | None = None
        self.view: View | None = None
        self.views: list[Value] = []
        self.successor: Value | None = None  # what an operator such as `+=` has made of it

    def current(self) -> Value:
        """What this stands for now, in the trace that is under way."""
        if self.owner is not recording.thread.recorder:  # type: ignore[comparison-overlap]
            raise TraceError.here(
                "this value belongs to a trace that is over, or is another thread's: return it"
            )
        return self if self.successor is None else self.successor.current()

    @property
    def root(self) -> Value:
        return self if self.parent is None else self.parent.root

    def seen(self, view: View, child: Value | None = None) -> Value:
        """A view of it: a new value, or `child` from now on."""
        if child is None:
            child = Value(self.owner, view.shape, self.dtype)
        child.parent = self
        child.view = view
        self.views.append(child)
        return child

    # An ndarray's interface.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Value:
        return self.transpose()

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Value:
        return self.current().seen(views.indexed(self.shape, index if type(index) is tuple else (index,)))

    def reshape(self, *shape: Any, order: str = "C") -> Value:
        if order != "C":
            self._unsupported(f"a reshape in order {order!r}")
        return self.current().seen(views.reshaped(self.shape, _integers(shape)))

    def transpose(self, *axes: Any) -> Value:
        order = _integers(axes) if axes and axes[0] is not None else tuple(range(self.ndim))[::-1]
        return self.current().seen(views.transposed(self.shape, order))

    def swapaxes(self, first: int, second: int) -> Value:
        order = list(range(self.ndim))
        order[self._axis(first)], order[self._axis(second)] = second, first
        return self.transpose(order)

    def squeeze(self, axis: Any = None) -> Value:
        return self.reshape(_without_elements(self).squeeze(axis).shape)

    def ravel(self) -> Value:
        return self.reshape(-1)

    def copy(self) -> Value:
        return self.reshape(self.shape)

    def astype(self, dtype: Any, *, copy: bool = True) -> Value:
        name = arrays.parse_type("dtype", dtype)
        if name == arrays.type_name(self.dtype):
            return self.copy()
        if not {name, arrays.type_name(self.dtype)} <= {*FLOATS, "float64"}:
            self._unsupported(f"a conversion of {arrays.type_name(self.dtype)} to {name}")
        return Copy(replace(self.owner.options, out_dtype=name)).run((None, self))  # type: ignore[no-any-return]

    def _axis(self, axis: int) -> int:
        if not -self.ndim <= axis < self.ndim:
            raise TraceError.here(f"a value of shape {self.shape} has no axis {axis}")
        return axis % self.ndim

    def _arithmetic(self, name: str, other: Any, *, swapped: bool = False) -> Value:
        self.current()
        if isinstance(other, int | float | np.number):
            dtype = self.dtype if self.dtype == arrays.BFLOAT16 else np.result_type(self.dtype, other)
            other = arrays.cast(np.array(other), dtype)
        given = (None, other, self) if swapped else (None, self, other)
        return Arithmetic(self.owner.options, name).run(given)  # type: ignore[no-any-return]

    def _in_place(self, name: str, other: Any) -> Value:
        """Every name of this value sees the result, as with an array. Its views and its caller could not."""
        old = self.current()
        shared = old.views or not old.computed
        new = old._arithmetic(name, other)
        if shared or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise TraceError.here("a program cannot change this value in place: write `x = x + y`")
        old.successor = new
        return new

    __add__ = partialmethod(_arithmetic, "add")
    __sub__ = partialmethod(_arithmetic, "subtract")
    __mul__ = partialmethod(_arithmetic, "multiply")
    __truediv__ = partialmethod(_arithmetic, "divide")
    __radd__ = partialmethod(_arithmetic, "add", swapped=True)
    __rsub__ = partialmethod(_arithmetic, "subtract", swapped=True)
    __rmul__ = partialmethod(_arithmetic, "multiply", swapped=True)
    __rtruediv__ = partialmethod(_arithmetic, "divide", swapped=True)
    __iadd__ = partialmethod(_in_place, "add")
    __isub__ = partialmethod(_in_place, "subtract")
    __imul__ = partialmethod(_in_place, "multiply")
    __itruediv__ = partialmethod(_in_place, "divide")

    def __neg__(self) -> Value:
        return self._arithmetic("multiply", -1)

    def __matmul__(self, other: Any) -> Any:
        return matmul(self.current(), other)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "__call__" and not keywords:
            if ufunc in (np.add, np.subtract, np.multiply, np.divide):
                swapped = inputs[0] is not self
                return self._arithmetic(ufunc.__name__, inputs[0 if swapped else 1], swapped=swapped)
            if ufunc is np.matmul:
                return matmul(*inputs)
        return self._unsupported(f"np.{ufunc.__name__}{' into an array' * ('out' in keywords)}")

    def __array_function__(self, function: Any, _: object, arguments: Any, keywords: Any) -> Any:
        ours = function.__wrapped__ if function in BY_METHODS else FUNCTIONS.get(function)
        if ours is None or keywords.keys() & {"out", "dtype"}:
            self._unsupported(f"np.{function.__name__}")
        return ours(*arguments, **keywords)

    # What would freeze data, or is not an operation.

    def _unsupported(self, what: str = "this operator", *_: object) -> NoReturn:
        self.current()
        raise TraceError.here(f"{what} is not an operation of a program: do it outside")

    def _read(self, *_: object, **__: object) -> NoReturn:
        self.current()
        raise TraceError.here(
            "a value has no elements while its program is traced, so Python and NumPy cannot read them: "
            "return it, or pass what depends on it as an argument"
        )

    __bool__ = __int__ = __float__ = __complex__ = __index__ = __array__ = __reduce__ = _read
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = _read
    __pow__ = __mod__ = __floordiv__ = __abs__ = partialmethod(_unsupported, "this operator")
    __setitem__ = partialmethod(_unsupported, "assigning to elements")
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise _NoSuchAttribute.here(f"a value of a program has no `{name}`: use it outside")

    def __repr__(self) -> str:
        return f"Value({self.shape}, {arrays.type_name(self.dtype)})"


def _integers(given: tuple[Any, ...]) -> Sizes:
    """From `f(2, 3)` or `f((2, 3))`."""
    listed = len(given) == 1 and isinstance(given[0], tuple | list | range | np.ndarray)
    return tuple(map(operator.index, given[0] if listed else given))


def _without_elements(value: Value) -> arrays.Array:
    """For NumPy to work out a shape."""
    return np.broadcast_to(False, value.shape)


def _concatenate(given: Sequence[Any], axis: int | None = 0) -> Value:
    """Each part is copied into its slice, unless its operation can write it there."""
    owner = next(x for x in given if isinstance(x, Value)).current().owner
    parts = [owner.value_of(x) for x in given]
    if axis is None:
        return _concatenate([part.ravel() for part in parts])
    axis = parts[0]._axis(axis)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise TraceError.here(f"shapes {[x.shape for x in parts]} must differ only along axis {axis}")
    types = {x.dtype.newbyteorder("=") for x in parts}
    dtype = types.pop() if len(types) == 1 else np.result_type(*types - {arrays.BFLOAT16}, np.float32)
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    whole = Value(owner, tuple(shape), dtype)
    # One that only adds a part to an earlier one, as in DenseNet, can hold that where it lies.
    key = axis, *map(id, parts)
    owner.joined[key] = whole, parts
    earlier = owner.joined.get(key[:-1])
    parts = [earlier[0], parts[-1]] if earlier else list(_rejoined(parts, axis))
    spans = itertools.pairwise(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    # The whole lies as the first part to be copied does, so that is the largest.
    for part, span in sorted(zip(parts, spans, strict=True), key=lambda pair: -pair[0].size):
        same = part if part.dtype == dtype else part.astype(dtype)
        owner.write(same, whole[(*[slice(None)] * axis, slice(*span))])
    return whole


def _rejoined(parts: list[Value], axis: int) -> Iterator[Value]:
    """Neighbours that a value was split into become that value again, so that it can be written in place."""
    for _, neighbours in itertools.groupby(parts, key=lambda part: id(part.root)):
        pieces = list(neighbours)
        yield from [pieces[0].root] if _make_up_root(pieces, axis) else pieces


def _make_up_root(pieces: list[Value], axis: int) -> bool:
    root = pieces[0].root
    length = 0
    steps = strides.dense(root.shape, root.dtype.itemsize)

    def place_of(value: Value) -> Place | None:
        if value.parent is None or value.view is None:
            return Place(Buffer(0), 0, root.shape, steps, root.dtype)
        return (parent := place_of(value.parent)) and value.view.apply(parent)

    for place in map(place_of, pieces):
        if not place or place.strides != steps or place.offset != length * steps[axis]:
            return False
        length += place.shape[axis]
    return root.shape == (*pieces[0].shape[:axis], length, *pieces[0].shape[axis + 1 :])


def _stack(arrays: Sequence[Any], axis: int = 0) -> Value:
    return _concatenate([np.expand_dims(x, axis) for x in arrays], axis)


def _expand_dims(a: Value, axis: Any) -> Value:
    return a.reshape(np.expand_dims(_without_elements(a), axis).shape)


def _broadcast_to(array: Value, shape: Any) -> Value:
    return array.current().seen(views.broadcast(array.shape, _integers((shape,))))


FUNCTIONS: dict[object, Callable[..., Value]] = {
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.expand_dims: _expand_dims,
    np.broadcast_to: _broadcast_to,
}
