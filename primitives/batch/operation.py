"""A public kernel's Python call, on the shell."""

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
from brgemm.primitives.common.operation import Call, Operation, Variations
from brgemm.primitives.common.plan import size_class
from brgemm.runtime.job import Arrays
from brgemm.runtime.shortcuts import EXACT
from brgemm.strides import Sizes


class Problem(NamedTuple):
    descriptor: Descriptor
    products: int  # the most in the call's class


class _Matrix(NamedTuple):
    rows: int
    columns: int
    ld: int


@dataclass(frozen=True)
class _Batch:
    """One side of a call, with all its matrices in one array."""

    data: Array
    matrix: _Matrix
    starts: Any = None  # the byte at which each starts, unless `data` is a stack of them

    @property
    def count(self) -> int:
        return len(self.data if self.starts is None else self.starts)

    def at(self, index: int) -> Array:
        if self.starts is None:
            return np.asarray(self.data[index])
        rows, columns, ld = self.matrix
        size = self.data.itemsize
        return np.ndarray((rows, columns), self.data.dtype, self.data, self.starts[index], (ld * size, size))


@dataclass(frozen=True, kw_only=True)
class BatchCall(Call):
    a: _Batch
    b: _Batch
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
        left = _read_batch("a", a, d.dtype, _Matrix(d.m, d.k, d.lda), d.batch, a_offsets)
        right = _read_batch("b", b, d.b_dtype, _Matrix(d.k, d.n, d.ldb), d.batch, b_offsets)
        if left.count != right.count:
            raise InvalidArgumentError(
                f"a has {left.count} matrices and b has {right.count}: they must be as many"
            )

        out = arrays.writable("c", c)
        _typed("c", out, d.out_dtype)
        out = _window("c", out, _Matrix(d.m, d.n, d.ldc), 2)
        _check_overflow(d, left.count, bias, out)
        starts = None if d.batch == "stride" else np.stack([left.starts, right.starts], axis=1)
        return BatchCall(
            inputs=(left.data, right.data, bias, starts),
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

    def variations(self, call: BatchCall, problem: Problem, given: Arrays) -> Variations[Problem]:
        """A shortcut reads no values, so it could not tell whether a bias or c makes integers overflow."""
        d = self.descriptor
        adds_integers = element(d.dtype).is_integer and (d.bias or (d.beta and d.is_exact))
        return [] if adds_integers else [(problem, EXACT)]

    def on_numpy(self, call: BatchCall, result: Array) -> None:
        d = self.descriptor
        bias = call.inputs[2]
        integers = element(d.dtype).is_integer
        sums = sums_of(d.dtype)
        working = np.dtype("float64" if sums == "int32" else sums)  # exact for any int32 sum, and has a BLAS
        y: Array = np.zeros(result.shape, working)
        for i in range(call.a.count):
            left, right = (arrays.cast(batch.at(i), working) for batch in (call.a, call.b))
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


def _read_batch(name: str, value: Any, type: str, matrix: _Matrix, kind: str, offsets: Any) -> _Batch:
    if kind == "stride":
        return _Batch(_with_stride(_window(name, _typed(name, value, type), matrix, 3), matrix.ld), matrix)
    if kind == "address":
        return _stacked(name, value, type, matrix)
    flat = arrays.copyable(name, _typed(name, value, type)).ravel()
    starts = arrays.read_whole("offsets", offsets)
    last = flat.size - ((matrix.rows - 1) * matrix.ld + matrix.columns)
    if starts.ndim != 1 or (starts.size and starts.dtype.kind not in "iu"):
        raise invalid(f"{name}'s offsets", offsets, "must be a list of integers")
    if (outside := starts[(starts < 0) | (starts.astype(np.float64) > last)]).size:
        raise invalid(f"an offset into {name}", int(outside[0]), f"must be from 0 to {last}, to fit")
    return _Batch(flat, matrix, starts.astype(np.int64) * flat.itemsize)


def _stacked(name: str, value: Any, type: str, matrix: _Matrix) -> _Batch:
    """A list of matrices, with each distinct one copied once."""
    if not hasattr(value, "__len__") or getattr(value, "ndim", 3) != 3:
        raise invalid(name, value, "must be a list of matrices")
    listed = [_with_stride(_window(name, _typed(name, x, type), matrix, 2), matrix.ld) for x in value]
    distinct = {x.ctypes.data: x for x in listed}  # their strides are the same
    stack = np.empty((len(distinct), matrix.rows, matrix.ld), arrays.dtype_of(type))
    for copy, x in zip(stack, distinct.values(), strict=True):
        copy[:, : matrix.columns] = x
    start = {address: index * stack.strides[0] for index, address in enumerate(distinct)}
    return _Batch(stack, matrix, np.array([start[x.ctypes.data] for x in listed], np.int64))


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


def _window(name: str, array: Array, matrix: _Matrix, ndim: int) -> Array:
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
