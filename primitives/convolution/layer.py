"""`Convolution`: a 1-D or 2-D convolution layer that packs its weights once."""

import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeAlias, overload

import numpy as np
from numpy import ndarray

from brgemm import arrays, log
from brgemm.arrays import AnyTensor, Array, ArrayLike, Tensor
from brgemm.errors import BrgemmError
from brgemm.jit import cache
from brgemm.kernels.drivers.convolution import Operands
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common import strips as staged
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.strips import Explanation
from brgemm.primitives.convolution import fallback
from brgemm.primitives.convolution.checks import Call, Problem, check_call
from brgemm.primitives.convolution.filters import Filters
from brgemm.primitives.convolution.plan import schedule_for
from brgemm.primitives.weights import archive
from brgemm.runtime import cpus, shortcuts
from brgemm.runtime.fallbacks import Fallback
from brgemm.runtime.job import Job, run_fresh
from brgemm.tables import remember
from brgemm.tensors import borrow, torch_of

Sizes: TypeAlias = tuple[int, ...]
EAGER_SHAPES = 2  # that get a shortcut at first sight

_jobs: dict[Hashable, Job | Fallback] = {}


class Convolution:
    """`conv(src)` is `activation(conv1d or conv2d(src, wei) + bias)`, for any image size and from any thread.

    Shapes and options are PyTorch's. The layer owns a copy of its weights, packed for its target.

    Args:
        wei: (OC, IC / groups, width) or (OC, IC / groups, height, width).
        bias: (OC,).
        stride, dilation: One integer, or one for each spatial axis.
        padding: Zeros at both ends, given in the same way. An axis may have a pair instead: before and after.
            Or "valid" for none, or "same" to keep the size at a stride of 1.
        groups: Each of so many equal parts of the output channels reads its own part of the input channels.
        activation, threads, target: As for `inner_product`.
        impl: "numpy"; or "jit", for generated code or else UnsupportedError.
    """

    def __init__(
        self,
        wei: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | str | Sequence[int | Sequence[int]] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        activation: Activation = None,
        threads: int | None = None,
        target: str | None = None,
        impl: str | None = None,
    ) -> None:
        options = staged.check_options(target=target, threads=threads, impl=impl, activation=activation)
        filters = Filters.check(
            wei,
            bias,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            strip=options.target.panel,
        )
        self._adopt(filters, options)

    def _adopt(self, filters: Filters, options: Options) -> None:
        self._filters, self._options = filters.in_strips_of(options.target.panel), options
        bias = np.zeros(filters.out_channels, np.float32) if filters.bias is None else filters.bias
        self._fixed = self._filters.data, bias  # the last of the driver's Operands
        self._shortcuts = shortcuts.NONE
        self._seen: dict[Sizes, None] = {}  # src's shapes
        # A new result's shape and strides, by src's: in bytes for ndarrays, and in elements for tensors.
        self._results: dict[Hashable, tuple[Sizes, Sizes]] = {}

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, src: AnyTensor, out: ArrayLike | None = None, add: ArrayLike | None = None
    ) -> AnyTensor: ...
    @overload
    def __call__(
        self, src: ArrayLike, out: ArrayLike | None = None, add: ArrayLike | None = None
    ) -> Array: ...
    def __call__(self, src: Any, out: Any = None, add: Any = None) -> Any:
        """`activation(convolution + bias) + add`, in src's type.

        Args:
            src: (images, IC, [height,] width), or one image without that axis. If its strides put the
                channels last in memory, so do the result's.
            out: Takes the result. It may overlap an input.
            add: Broadcasts to the result.

        Returns:
            `out` if it is given, a tensor if `src` is one, and otherwise an ndarray.
        """
        if type(src) is ndarray:
            result = out
            if out is None and (layout := self._results.get((src.shape, src.strides, src.dtype))):
                result = ndarray(layout[0], src.dtype, None, 0, layout[1])
            if result is not None and self._shortcuts.run((result, src, add)) is not None:
                return result
        if (result := self._on_tensors(src, out, add)) is not None:
            return result

        call = check_call(self._filters, src, out=out, add=add)
        result = self._execute(call)
        returned = arrays.returned(result, like=src, out=out)
        if self._worth_learning(call):
            self._learn((returned, src, add), call, result)
        return returned

    def _on_tensors(self, src: Any, out: Any, add: Any) -> Tensor | None:
        """The result by a shortcut, when some operands are tensors; or None."""
        try:
            if out is None:
                out = src.new_empty_strided(*self._results[src.shape, src.stride(), src.dtype])
            views = tuple([x if x is None or type(x) is ndarray else borrow(x) for x in (out, src, add)])
        except (AttributeError, KeyError, TypeError, RuntimeError):  # one is not a plain tensor, or is new
            return None
        return None if self._shortcuts.run(views) is None else out

    def _job(self, problem: Problem) -> Job | Fallback:
        options, available = self._options, cpus.available(self._options.threads)
        if found := _jobs.get(key := (problem, options, available)):
            return found
        job = staged.with_kernels(
            options,
            (problem.src, problem.out),
            lambda way: schedule_for(problem, options.target, options.activation, available).job(
                way, options.threads
            ),
        )
        how = f"numpy, {job.reason}" if isinstance(job, Fallback) else f"jit, {job.work.threads} threads"
        log.info("convolution of %s on %s: %s", problem, options.target.name, how)
        return remember(_jobs, key, job)

    def _execute(self, call: Call) -> Array:
        """The result, which is `call.out` if there is one."""
        out = call.out
        if not math.prod(call.shape):
            return call.new_result() if out is None else out
        if out is not None and (problem := call.problem(out)):
            job = self._job(problem)
            if isinstance(job, Job) and job(Operands(out, call.src, call.add, *self._fixed)):
                return out

        result = call.new_result()
        call, problem = _suited(call, result)
        operands = Operands(result, call.src, call.add, *self._fixed)
        if not run_fresh(partial(self._job, problem), operands, problem.multiply_adds):
            fallback.compute(call, self._options.activation, result)
        if out is None:
            return result
        out[...] = result
        return out

    def _worth_learning(self, call: Call) -> bool:
        """A layer that keeps meeting new sizes, as in speech, learns only those that come again."""
        worth = len(self._seen) < EAGER_SHAPES or call.src.shape in self._seen
        remember(self._seen, call.src.shape, None)
        return worth

    def _learn(self, given: tuple[Any, Any, Any], call: Call, result: Array) -> None:
        """Add a shortcut for this call, if a job in this process can use the caller's own arrays."""
        operands = staged.shortcut_operands(given, (result, call.src, call.add))
        if not (result.size and operands and (problem := call.problem(result))):
            return
        overlaps = any(x is not None and np.may_share_memory(result, x) for x in (call.src, call.add))
        if overlaps or not isinstance(job := self._job(problem), Job) or not job.native:
            return
        self._shortcuts = self._shortcuts.adding(job, operands, self._fixed, result)
        returned, src, _ = given
        if call.out is None and type(src) is ndarray:
            remember(self._results, (src.shape, src.strides, src.dtype), (result.shape, result.strides))
        elif call.out is None and torch_of(src):
            remember(self._results, (src.shape, src.stride(), src.dtype), (result.shape, returned.stride()))

    def explain(
        self, src: ArrayLike, out: ArrayLike | None = None, add: ArrayLike | None = None
    ) -> Explanation:
        """How a call with this `src`, `out` and `add` would run. Nothing is compiled or run."""
        call, options = check_call(self._filters, src, out=out, add=add), self._options
        words, name = f"{call.src.shape} to {call.shape}, {arrays.type_name(call.dtype)}", options.target.name
        if not math.prod(call.shape):
            return Explanation(words, "numpy", name, reason="a dimension is empty")
        problem = (call.out is not None and call.problem(call.out)) or _suited(call, call.new_result())[1]

        def explained(_: object) -> Explanation:
            schedule = schedule_for(
                problem, options.target, options.activation, cpus.available(options.threads)
            )
            cache.require(schedule.routines, options.target.isa)
            return Explanation(
                words, "jit", name, schedule.work.threads, schedule.scratch, details=schedule.details
            )

        found = staged.with_kernels(options, (problem.src, problem.out), explained)
        return (
            Explanation(words, "numpy", name, reason=found.reason) if isinstance(found, Fallback) else found
        )

    def variant(self, *, bias: ArrayLike | None, threads: int | None, activation: Activation) -> Self:
        """A layer that shares these packed weights, with another `bias`, `threads` and `activation`."""
        checked = Options.check(target="numpy", threads=threads, activation=activation)
        layer = type(self).__new__(type(self))
        options = replace(self._options, threads=checked.threads, activation=checked.activation)
        layer._adopt(self._filters.with_bias(bias), options)
        return layer

    def dequantize(self) -> Array:
        """The weights that the layer multiplies by, as float32 and in the shape that `wei` had."""
        return arrays.cast(self._filters.unpacked(), np.dtype(np.float32))

    @property
    def nbytes(self) -> int:
        """The memory that the layer holds: its weights and bias."""
        return sum(x.nbytes for x in (self._filters.data, self._filters.bias) if x is not None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the packed layer to one file at `path`. If that fails, any old file stays whole."""
        archive.save(path, self._filters.to_records(self._options.activation))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        threads: int | None = None,
        target: str | None = None,
        impl: str | None = None,
    ) -> Self:
        """Map the layer that was saved at `path` into memory. It is repacked if it has another layout.

        `threads`, `target` and `impl` are as for a new layer. The file holds the other settings.
        """
        filters, activation = archive.load(path, Filters.from_records)
        layer = cls.__new__(cls)
        layer._adopt(
            filters, staged.check_options(target=target, threads=threads, impl=impl, activation=activation)
        )
        return layer

    def __getstate__(self) -> dict[str, Any]:
        options = self._options
        where = {"target": options.named, "threads": options.threads, "impl": options.impl}
        return {"records": self._filters.to_records(options.activation), "where": where}

    def __setstate__(self, state: dict[str, Any]) -> None:
        filters, activation = Filters.from_records(state["records"])
        self._adopt(filters, staged.check_options(activation=activation, **state["where"]))

    def __repr__(self) -> str:
        filters, options, slides = self._filters, self._options, self._filters.slides
        parts = [
            f"ic={filters.in_channels}, oc={filters.out_channels}, kernel={filters.shape[2:]}",
            f"stride={tuple(x.stride for x in slides)}",
            f"padding={tuple(x.before if x.before == x.after else (x.before, x.after) for x in slides)}",
            f"dilation={tuple(x.dilation for x in slides)}, groups={filters.groups}, {filters.type}",
            f"bias={filters.bias is not None}, activation={options.activation!r}",
            f"target={options.target.name!r}, {self._runs_on()}",
        ]
        return f"Convolution({', '.join(parts)})"

    def _runs_on(self) -> str:
        """What would compute the smallest image of the weights' type."""
        filters = self._filters
        sizes = (max(1, x.reach + 1 - x.before - x.after) for x in filters.slides)
        try:
            found = self.explain(
                np.broadcast_to(np.zeros((), arrays.dtype_of(filters.type)), (filters.in_channels, *sizes))
            )
        except BrgemmError as error:
            return f"no kernels: {error}"
        return f"no kernels, so NumPy: {found.reason}" if found.reason else "kernels"


def _suited(call: Call, result: Array) -> tuple[Call, Problem]:
    """The call and its problem for a new result. `add` is copied if it lies otherwise than that does."""
    if not (problem := call.problem(result)):
        call = call.with_add_like(result)
        problem = call.problem(result)
    assert problem
    return call, problem
