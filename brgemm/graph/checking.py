"""Runs operations' own checks on stand-ins, to learn their results and bind their jobs with nothing run."""

from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from brgemm.arrays import Array, address_of
from brgemm.graph.views import Place
from brgemm.primitives.common.operation import Operation
from brgemm.runtime.fallbacks import Fallback
from brgemm.runtime.job import Job
from brgemm.runtime.operands import header
from brgemm.strides import Sizes, dense
from brgemm.tensors import FIRST_ADDRESS, MEMORY

T = TypeVar("T")
AnyOperation: TypeAlias = Operation[Any, Any]
FROM_VALUES = Fallback("its checks read the values of an operand", requested=False)
COPIES = Fallback("an operand must be copied or converted first", requested=False)


class Shared(Generic[T]):
    """What identical layers have in common, made once for all calls with equal operations and operands."""

    def __init__(self, make: Callable[[AnyOperation, Sequence[Any], bool], T]) -> None:
        self._make = make
        self._made: dict[Hashable, T] = {}

    def get(self, operation: AnyOperation, given: Sequence[Any], keys: Sequence[Hashable]) -> T:
        """`make` is told if there is a key. A list has none, nor has an array that is no operand."""
        key = operation.kind(), *keys
        try:
            found = self._made.get(key)
        except TypeError:
            return self._make(operation, given, False)
        if found is None:
            found = self._made[key] = self._make(operation, given, True)
        return found


def literal(item: Any) -> Any:
    """A key for what is not an array. As numbers, -0.0 would equal 0.0 and NaN would never come again."""
    if isinstance(item, float | complex | np.inexact):
        return type(item), repr(item)
    return list(item) if isinstance(item, tuple) else (type(item), item)


def array_at(place: Place, base: int) -> Array:
    """A view of memory that the caller keeps alive. `base` is the address of the buffer's base."""
    offset = base + place.buffer.offset + place.offset - FIRST_ADDRESS
    return np.ndarray(place.shape, place.dtype, MEMORY, offset, place.strides)


def _zeros(shape: Sizes, strides: Sizes, dtype: np.dtype[Any]) -> Array:
    """Its pages take no memory until they are touched."""
    reaches = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    memory = np.zeros(sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
    return np.ndarray(shape, dtype, memory, -sum(x for x in reaches if x < 0), strides)


def _stand_in(operand: Any) -> Any:
    if not isinstance(operand, Place):
        return operand
    base = operand.buffer.base
    if isinstance(base, int):
        return _zeros(operand.shape, operand.strides, operand.dtype)
    if operand.offset == 0 and (base.shape, base.strides) == (operand.shape, operand.strides):
        return base
    return array_at(operand, address_of(base))


class Bound(NamedTuple):
    job: Job | Fallback
    headers: Array | None = None


class Checked:
    """One call, which stands for all whose operands lie alike. `given` has places where a call has arrays.

    Attributes:
        best_strides: Of the result, if only other operations will see it.
        offsets: For each given input that the driver reads in place, by position: where it starts to.
        copied: The positions of those that it does not.
        from_values: The checks must be made on each call.
    """

    def __init__(self, operation: AnyOperation, given: Sequence[Any], has_key: bool) -> None:
        stand_ins = [_stand_in(x) for x in given]
        self.call = operation.check(*stand_ins)
        self.best_strides = dense(self.call.shape, self.call.dtype.itemsize, operation.best_order(self.call))
        self.offsets: dict[int, int] = {}
        self.copied: list[int] = []
        self._operation = operation
        self._bound: dict[Sizes, Bound | None] = {}
        self.from_values = self.call.from_values or not has_key
        for position, read in zip_longest(range(1, len(given)), self.call.inputs[: len(given) - 1]):
            if not isinstance(given[position], Place) or 0 in given[position].shape:
                continue
            if read is None:
                self.from_values = True
            elif np.may_share_memory(read, stand_ins[position]):
                self.offsets[position] = address_of(read) - address_of(stand_ins[position])
            elif read.size:
                self.copied.append(position)

    def bind(self, out_strides: Sizes) -> Bound | None:
        """None if the result cannot lie so."""
        if out_strides not in self._bound:
            self._bound[out_strides] = self._bind(out_strides)
        return self._bound[out_strides]

    def _bind(self, out_strides: Sizes) -> Bound | None:
        call = self.call
        if self.from_values or self.copied:
            return Bound(FROM_VALUES if self.from_values else COPIES)
        binding = self._operation.bind(call, out_strides)
        if binding is None or isinstance(binding.job, Fallback):
            return None if binding is None else Bound(binding.job)
        operands = call.operands(_zeros(call.shape, out_strides, call.dtype))
        return Bound(binding.job, np.frombuffer(b"".join(header(x, 0) for x in operands), np.int64))
