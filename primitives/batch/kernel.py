"""Public batch-reduce kernels: checked calls from Python, and function pointers for native callers."""

import ctypes
import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError, UnsupportedError, integer, invalid
from brgemm.isa.capabilities import way_for
from brgemm.isa.elements import ELEMENTS, INT32_MAX, accumulator, element
from brgemm.isa.targets import Target
from brgemm.jit import compiler
from brgemm.kernels.drivers.batch import Operands
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.batch_reduce import BatchReduce
from brgemm.kernels.micro.descriptor import SIGNATURES, Descriptor
from brgemm.kernels.micro.epilogue import post_ops
from brgemm.primitives.batch.plan import make_job
from brgemm.primitives.common.strips import size_class
from brgemm.runtime import cpus, fallbacks, selection
from brgemm.runtime.fallbacks import Fallback
from brgemm.runtime.job import Job, run_fresh
from brgemm.runtime.native import ffi
from brgemm.runtime.pool import MAX_THREADS
from brgemm.runtime.shortcuts import NONE, Shortcuts
from brgemm.tables import remember


def kernel(descriptor: Descriptor, target: str | None = None) -> "Kernel":
    """The kernel for `descriptor` on `target`. Its function is compiled when it is asked for."""
    if not isinstance(descriptor, Descriptor):
        raise invalid("descriptor", descriptor, "must be a brgemm.Descriptor")
    return _kernel(descriptor, selection.resolve(target))


class Kernel:
    def __init__(self, descriptor: Descriptor, target: Target) -> None:
        self.descriptor, self.target, self._target = descriptor, target.name, target
        self._way = way_for(target, descriptor.dtype, descriptor.b_dtype) if target.isa.arch else None
        self._jobs: dict[Hashable, Job] = {}
        self._shortcuts: dict[int | None, Shortcuts] = {}  # by the caller's limit on threads

    @property
    def routine(self) -> BatchReduce:
        """Raises UnsupportedError on the target `numpy`, where a kernel can be called but has no code."""
        d = self.descriptor
        return BatchReduce(d, self._target.tuning, way_for(self._target, d.dtype, d.b_dtype).operand)

    @property
    def ir(self) -> str:
        return compiler.ir(self.routine, self._target.isa)

    @property
    def asm(self) -> str:
        return compiler.assembly(self.routine, self._target.isa)

    @property
    def parameters(self) -> list[tuple[str, str]]:
        """The C type and the name of each parameter."""
        d = self.descriptor
        a, b, c, bias = (ELEMENTS[type].c for type in (d.dtype, d.b_dtype, d.out_dtype, accumulator(d.dtype)))
        table = "const *" if d.batch == "address" else ""
        pointers = {
            "a": f"const {a} *{table}",
            "b": f"const {b} *{table}",
            "c": f"{c} *",
            "bias": f"const {bias} *",
        }
        return [
            (pointers.get(name, "const int64_t *") if type == "ptr" else "int64_t ", name)
            for name, type in SIGNATURES[d.batch].types().items()
        ]

    @property
    def address(self) -> int:
        """The function's address in this process, good until the process ends."""
        routine = self.routine
        if not selection.in_process(self._target):
            raise UnsupportedError(
                f"{self.target} does not run in this process, so it has no function pointer"
            )
        return selection.machine(self._target).address(routine, self._target.isa)

    @property
    def cffi(self) -> Any:
        """A cffi function pointer. It checks nothing."""
        return ffi.cast(f"void (*)({', '.join(type for type, _ in self.parameters)})", self.address)

    @property
    def ctypes(self) -> Any:
        """A ctypes function pointer that takes addresses, which numba can call. It checks nothing."""
        types = [ctypes.c_void_p if "*" in type else ctypes.c_int64 for type, _ in self.parameters]
        return ctypes.CFUNCTYPE(None, *types)(self.address)

    def __call__(
        self, a: Any, b: Any, c: Any, *, offsets: Any = None, bias: Any = None, threads: int | None = None
    ) -> Any:
        """Check every bound, run, and return `c`.

        Args:
            a, b: By the descriptor's `batch`: stacks, arrays that offsets index, or lists of matrices.
            c: (m, n). It may overlap the others.
            offsets: For an offset batch: a's and b's, in elements.
            bias: (n,), if the descriptor has one.
            threads: As for `inner_product`.
        """
        if threads is not None:
            threads = integer("threads", threads, 1, MAX_THREADS)
        plain = offsets is None and c is not None
        if plain and self._shortcuts.get(threads, NONE).run((c, a, b, bias, None)) is not None:
            return c
        d, raw = self.descriptor, Operands(c, a, b, bias, None)
        if (offsets is None) == (d.batch == "offset"):
            raise invalid(
                "offsets", offsets, f'must be given exactly when batch is "offset", and it is "{d.batch}"'
            )
        if (bias is None) == d.bias:
            raise invalid(
                "bias", bias, f"must be given exactly when the descriptor has one, and bias={d.bias}"
            )
        if bias is not None:
            bias = _typed("bias", bias, accumulator(d.dtype))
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

        given = arrays.writable("c", c)
        _typed("c", given, d.out_dtype)
        given = _window("c", given, (d.m, d.n, d.ldc), 2)
        _check_overflow(d, left.count, bias, given)
        if not self._way:
            requested = not self._target.note  # a machine without kernels has a note that says why
            fallbacks.note(Fallback(self._target.note, requested), left.count * d.m * d.n * d.k)
            given[...] = _on_numpy(d, given, left, right, bias)
            return c
        inputs = *left.arrays, *right.arrays, *([] if bias is None else [bias])
        shared = any(np.may_share_memory(given, x) or not x.size for x in inputs)
        out = _with_stride(given, d.ldc, copy=shared)
        (a_data, a_starts), (b_data, b_starts) = left.in_one_array(), right.in_one_array()
        starts = None if a_starts is None or b_starts is None else np.stack([a_starts, b_starts], axis=1)
        operands = Operands(out, a_data, b_data, bias, starts)
        run_fresh(functools.partial(self._job, left.count, threads), operands, left.count * d.m * d.n * d.k)
        self._learn(raw, operands, threads)
        if out is not given:
            given[...] = out
        return c

    def _job(self, count: int, threads: int | None) -> Job:
        most = size_class(max(count, 1), per_octave=1)[-1]
        if not (job := self._jobs.get(key := (most, threads, cpus.available(threads)))):
            assert self._way
            job = remember(self._jobs, key, make_job(self.descriptor, self._target, self._way, most, threads))
        return job

    def _learn(self, given: Operands[Any], used: Operands[Array | None], threads: int | None) -> None:
        """Add a shortcut for stacks like these, if a job in this process could use the caller's own."""
        own = all(
            raw is None or (type(raw) is np.ndarray and np.may_share_memory(raw, x))
            for raw, x in zip(given, used, strict=True)
        )
        d = self.descriptor  # a shortcut reads no values, so it cannot tell whether these overflow
        adds_integers = element(d.dtype).is_integer and (d.bias or (d.beta and d.out_dtype == "int32"))
        if (
            own
            and not adds_integers
            and used.starts is None
            and (job := self._job(len(given.a), threads)).native
        ):
            known = self._shortcuts.get(threads, NONE)
            self._shortcuts[threads] = known.adding(job, given, (), given.c)

    def __repr__(self) -> str:
        return f"Kernel({self.descriptor}, target={self.target!r})"


_kernel = functools.lru_cache(1024)(Kernel)


def _check_overflow(d: Descriptor, count: int, bias: Array | None, c: Array) -> None:
    """Integer sums start from the bias, and from an int32 c that is kept."""
    if element(d.dtype).is_integer:
        start = arrays.integer_peak(bias) + arrays.integer_peak(c if d.beta and c.itemsize > 1 else None)
        most = d.longest_sum(start)
        if count * d.k > most or start > INT32_MAX:
            rule = f"int32 can overflow beyond {most}" + f", as bias and c add up to {start}" * bool(start)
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
            self.arrays, self.count, self.table = [flat], len(starts), starts.astype(np.int64)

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


def _on_numpy(d: Descriptor, c: Array, a: _Batch, b: _Batch, bias: Array | None) -> Array:
    float32, integers = np.dtype(np.float32), accumulator(d.dtype) == "int32"
    working = np.dtype(np.float64) if integers else float32  # exact for any int32 sum, and has a BLAS
    y: Array = np.zeros(c.shape, working)
    with np.errstate(all="ignore"):
        for i in range(a.count):
            left, right = arrays.cast(a.matrix(i), working), arrays.cast(b.matrix(i), working)
            y += (left - d.a_zero_point) @ (right - d.b_zero_point)
        if integers and bias is not None:
            y, bias = y + bias, None
        if d.out_dtype == "int32":
            return (y + d.beta * c).astype(np.int64).astype(np.int32)
        old = arrays.cast(c, float32) * d.beta if d.beta else None
        y = post_ops(
            arrays.cast(y, float32), activations.split(d.activation), scale=d.alpha, old=old, bias=bias
        )
        return arrays.rounded(y, d.out_dtype, d.out_zero_point)


def _typed(name: str, value: Any, type: str) -> Array:
    limits = ELEMENTS[type].limits
    array = arrays.read(name, value, None if limits else arrays.dtype_of(type))
    if limits and isinstance(value, list | tuple) and array.dtype.kind == "i":
        if ((array < limits[0]) | (array > limits[1])).any():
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
