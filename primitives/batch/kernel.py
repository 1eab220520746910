"""Public batch-reduce kernels: checked calls from Python, and function pointers for native callers."""

import ctypes
import functools
from typing import Any

from brgemm.errors import UnsupportedError, integer, invalid
from brgemm.isa.capabilities import way_for
from brgemm.isa.elements import ELEMENTS, accumulator
from brgemm.isa.targets import Target
from brgemm.jit import compiler
from brgemm.kernels.micro.batch_reduce import BatchReduce
from brgemm.kernels.micro.descriptor import SIGNATURES, Descriptor
from brgemm.primitives.batch.operation import BatchProduct
from brgemm.primitives.common.options import Options
from brgemm.runtime import selection
from brgemm.runtime.limits import MAX_THREADS
from brgemm.runtime.native import ffi
from brgemm.runtime.shortcuts import ShortcutsBySettings


def kernel(descriptor: Descriptor, target: str | None = None) -> "Kernel":
    """The kernel for `descriptor` on `target`. Its function is compiled when it is asked for."""
    if not isinstance(descriptor, Descriptor):
        raise invalid("descriptor", descriptor, "must be a brgemm.Descriptor")
    return _kernel(descriptor, selection.resolve(target), selection.requested(target))


class Kernel:
    def __init__(self, descriptor: Descriptor, target: Target, named: str | None = None) -> None:
        if target.isa.arch:
            way_for(target, descriptor.dtype, descriptor.b_dtype)  # refuses types that have no kernel
        self.descriptor = descriptor
        self.target = target.name
        self._target = target
        self._named = named
        self._shortcuts = ShortcutsBySettings()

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
        given = c, a, b, bias, offsets
        settings = threads, type(threads)
        stacks = offsets is None and self.descriptor.batch == "stride"
        if stacks and self._shortcuts.run(settings, given) is not None:
            return c
        limit = None if threads is None else integer("threads", threads, 1, MAX_THREADS)
        operation = BatchProduct(Options(self._target, self._named, limit), self.descriptor)
        return operation.run(given, self._shortcuts.of(settings) if stacks else None)

    def __repr__(self) -> str:
        return f"Kernel({self.descriptor}, target={self.target!r})"


_kernel = functools.lru_cache(1024)(Kernel)
