"""A public kernel's Python call, on the shell."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from brgemm import arrays
from brgemm.arrays import FLOAT32, Array
from brgemm.errors import InvalidArgumentError, invalid
from brgemm.isa.capabilities import Way, way_for
from brgemm.isa.elements import ELEMENTS, element, limits, sums_of
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.descriptor import Descriptor
from brgemm.kernels.micro.epilogue import post_ops
from brgemm.primitives.batch.plan import BatchPlan
from brgemm.primitives.common.operation import Call, Operation
from brgemm.primitives.common.plan import size_class
from brgemm.runtime.job import Arrays
from brgemm.runtime.shortcuts import EXACT, Variation
from brgemm.strides import Sizes


class Problem(NamedTuple):
    descriptor: Descriptor
    products: int  # the most in the call's class


@dataclass(frozen=True, kw_only=True)
class BatchCall(Call):
    a: "_Batch"
    b: "_Batch"
    ldc: int

    @property
    def result_strides(self) -> Sizes:
        return self.ldc * self.dtype.itemsize, self.dtype.itemsize

    def new_result(self) -> Array:
        """A copy of c, which the kernel may read."""
        assert self.out is not None
        return _with_stride(self.out, self.ldc, copy=True)


@dataclass(frozen=True)
class BatchProduct(Operation[BatchCall, Problem]):
    """Its operands are c, a, b, bias and offsets."""

    descriptor: Descriptor

    def check(self, *given: Any) -> BatchCall:
        c, a, b, bias, offsets = given
        d = self.descriptor
        if (offsets is None) == (d.batch == "offset"):
            raise invalid(
                "offsets", offsets, f'must be given exactly when batch is "offset", and it is "{d.batch}"'
            )
        if (bias is None) == d.bias:
            raise invalid(
                "bias", bias, f"must be given exactly when the descriptor has one, and bias={d.bias}"
            )
        if bias is not None:
            bias = _typed("bias", bias, sums_of(d.dtype))
            if bias.shape != (d.n,):
                raise invalid("the shape of bias", bias.shape, f"must be ({d.n},)")
            bias = arrays.with_rows(bias)
        try:
            a_offsets, b_offsets = (None, None) if offsets is None else offsets
        except (TypeError, ValueError):
            raise invalid("offsets", offsets, "must be a pair: (a_offsets, b_offsets)") from None
        left = _Batch("a", a, d.dtype, (d.m, d.k, d.lda), d.batch, a_offsets)
        right = _Batch("b", b, d.b_dtype, (d.k, d.n, d.ldb), d.batch, b_offsets)
        if left.count != right.count:
            raise InvalidArgumentError(
                f"a has {left.count} matrices and b has {right.count}: they must be as many"
            )

        out = arrays.writable("c", c)
        _typed("c", out, d.out_dtype)
        out = _window("c", out, (d.m, d.n, d.ldc), 2)
        _check_overflow(d, left.count, bias, out)
        (a_data, a_starts), (b_data, b_starts) = left.in_one_array(), right.in_one_array()
        starts = None if a_starts is None or b_starts is None else np.stack([a_starts, b_starts], axis=1)
        return BatchCall(
            inputs=(a_data, b_data, bias, starts),
            out=out,
            shape=(d.m, d.n),
            dtype=arrays.dtype_of(d.out_dtype),
            multiply_adds=max(left.count, 1) * d.m * d.n * d.k,  # an empty batch still has its epilogue
            a=left,
            b=right,
            ldc=d.ldc,
        )

    def problem(self, call: BatchCall, out_strides: Sizes) -> Problem | None:
        axes = zip(call.shape, out_strides, call.result_strides, strict=True)
        if any(size > 1 and stride != wanted for size, stride, wanted in axes):
            return None
        return Problem(self.descriptor, size_class(max(call.a.count, 1), per_octave=1)[-1])

    def way(self, problem: Problem) -> Way:
        return way_for(self.options.target, self.descriptor.dtype, self.descriptor.b_dtype)

    def plan(self, problem: Problem, cpus: int) -> BatchPlan:
        return BatchPlan(self.descriptor, self.options.target, self.way(problem), problem.products, cpus)

    def variations(
        self, call: BatchCall, problem: Problem, given: Arrays
    ) -> Iterable[tuple[Problem, Variation]]:
        """A shortcut reads no values, so it could not tell whether a bias or c makes integers overflow."""
        d = self.descriptor
        adds_integers = element(d.dtype).is_integer and (d.bias or (d.beta and d.is_exact))
        return [] if adds_integers else [(problem, EXACT)]

    def on_numpy(self, call: BatchCall, result: Array) -> None:
        d, bias = self.descriptor, call.inputs[2]
        integers, sums = element(d.dtype).is_integer, sums_of(d.dtype)
        working = np.dtype("float64" if sums == "int32" else sums)  # exact for any int32 sum, and has a BLAS
        y: Array = np.zeros(result.shape, working)
        for i in range(call.a.count):
            left, right = (arrays.cast(batch.matrix(i), working) for batch in (call.a, call.b))
            y += (left - d.a_zero_point) @ (right - d.b_zero_point)
        if integers and bias is not None:
            y, bias = y + bias, None
        if d.is_exact:
            result[...] = (y + result if d.beta else y).astype(np.int64)
            return
        old = arrays.cast(result, FLOAT32) * d.beta if d.beta else None
        activation = activations.split(d.activation)
        y = post_ops(arrays.cast(y, FLOAT32), activation, scale=d.alpha, old=old, bias=bias)
        result[...] = arrays.rounded(y, d.out_dtype, d.out_zero_point)


def _check_overflow(d: Descriptor, count: int, bias: Array | None, c: Array) -> None:
    """Integer sums start from the bias, and from an exact c that is kept."""
    if element(d.dtype).is_integer:
        start = arrays.integer_peak(bias) + arrays.integer_peak(c if d.beta and d.is_exact else None)
        most = d.longest_sum(start)
        sums = sums_of(d.dtype)
        if count * d.k > most or start > limits(sums)[1]:
            rule = f"{sums} can overflow beyond {most}" + f", as bias and c add up to {start}" * bool(start)
            raise invalid("count * k", count * d.k, rule)


class _Batch:
    """One side of a call, checked against its (rows, columns, leading dimension)."""

    def __init__(
        self, name: str, value: Any, type: str, matrix: tuple[int, int, int], kind: str, offsets: Any
    ) -> None:
        rows, columns, ld = matrix
        self._kind, self._matrix, self._type, self.table = kind, matrix, type, None
        if kind == "address":
            if not hasattr(value, "__len__") or getattr(value, "ndim", 3) != 3:
                raise invalid(name, value, "must be a list of matrices")
            self.arrays = [_with_stride(_window(name, _typed(name, x, type), matrix, 2), ld) for x in value]
            self.count = len(value)
        elif kind == "stride":
            stack = _with_stride(_window(name, _typed(name, value, type), matrix, 3), ld)
            self.arrays, self.count = [stack], len(stack)
        else:
            flat = arrays.copyable(name, _typed(name, value, type)).ravel()
            starts = arrays.read_whole("offsets", offsets)
            last = flat.size - ((rows - 1) * ld + columns)
            if starts.ndim != 1 or (starts.size and starts.dtype.kind not in "iu"):
                raise invalid(f"{name}'s offsets", offsets, "must be a list of integers")
            if (outside := starts[(starts < 0) | (starts.astype(np.float64) > last)]).size:
                raise invalid(
                    f"an offset into {name}",
                    int(outside[0]),
                    f"must be from 0 to {last}, to fit",
                )
            self.arrays = [flat]
            self.count = len(starts)
            self.table = starts.astype(np.int64)

    def in_one_array(self) -> tuple[Array, Array | None]:
        """What holds the matrices; and unless that is a stack of them, the byte at which each starts."""
        if self._kind == "stride":
            return self.arrays[0], None
        if self.table is not None:
            return self.arrays[0], self.table * ELEMENTS[self._type].size
        rows, columns, ld = self._matrix
        distinct = {x.ctypes.data: x for x in self.arrays}  # their strides are the same
        stack = np.empty((len(distinct), rows, ld), arrays.dtype_of(self._type))
        for copy, x in zip(stack, distinct.values(), strict=True):
            copy[:, :columns] = x
        start = {address: index * stack.strides[0] for index, address in enumerate(distinct)}
        return stack, np.array([start[x.ctypes.data] for x in self.arrays], np.int64)

    def matrix(self, i: int) -> Array:
        if self._kind != "offset":
            return self.arrays[i] if self._kind == "address" else np.asarray(self.arrays[0][i])
        assert self.table is not None
        (rows, columns, ld), flat = self._matrix, self.arrays[0][self.table[i] :]
        return np.lib.stride_tricks.as_strided(flat, (rows, columns), (ld * flat.itemsize, flat.itemsize))


def _typed(name: str, value: Any, type: str) -> Array:
    ends = ELEMENTS[type].limits
    array = arrays.read(name, value, None if ends else arrays.dtype_of(type))
    if ends and isinstance(value, list | tuple) and array.dtype.kind == "i":
        if ((array < ends[0]) | (array > ends[1])).any():
            raise invalid(name, value, f"must hold integers that fit {type}")
        array = array.astype(type)
    if arrays.type_name(array.dtype) != type:
        raise invalid(
            f"the type of {name}", arrays.type_name(array.dtype), f"must be the descriptor's {type}"
        )
    return array


def _window(name: str, array: Array, matrix: tuple[int, int, int], ndim: int) -> Array:
    """The part that the kernel uses, of an array as wide as the matrix or as its leading dimension."""
    rows, columns, ld = matrix
    if array.ndim != ndim or array.shape[-2:] not in ((rows, columns), (rows, ld)):
        raise invalid(
            f"the shape of {name}", array.shape, f"must be ({'count, ' * (ndim == 3)}{rows}, {columns})"
        )
    return array[..., :columns]


def _with_stride(array: Array, ld: int, *, copy: bool = False) -> Array:
    """The array itself if its rows are `ld` elements apart, else a copy in which they are."""
    fits = arrays.has_rows(array) and (array.shape[-2] == 1 or array.strides[-2] == ld * array.itemsize)
    if fits and array.dtype.isnative and array.flags.aligned and not copy:
        return array
    arrays.copyable("an operand", array)
    spaced = np.empty((*array.shape[:-1], ld), array.dtype.newbyteorder("="))[..., : array.shape[-1]]
    spaced[...] = array
    return spaced
