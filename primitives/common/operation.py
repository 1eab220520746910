"""The shell round every operation: it checks a call, binds it to a job, runs that, and learns a shortcut."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from brgemm import arrays, log, strides, tensors
from brgemm.arrays import Array
from brgemm.errors import ExecutionError, invalid
from brgemm.isa.capabilities import Way
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common import jobs, recording
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import Explanation, JobPlan
from brgemm.runtime import cpus, fallbacks
from brgemm.runtime.fallbacks import Fallback
from brgemm.runtime.job import Arrays, Job
from brgemm.runtime.shortcuts import EXACT, Shortcuts, Variation
from brgemm.strides import Sizes
from brgemm.tables import remember

MOST_BYTES = 2**62  # of a result
EMPTY = Fallback("a dimension is empty", requested=True)

_jobs: dict[Hashable, Job | Fallback] = {}


@dataclass(frozen=True, kw_only=True)
class Call:
    """Operands that have passed an operation's checks."""

    inputs: Arrays  # the driver's, in its order: views of the caller's arrays where it can read them
    out: Array | None  # the caller's
    shape: Sizes  # of the result
    dtype: np.dtype[Any]
    multiply_adds: int  # or work that takes as long. With none, nothing is generated
    order: Sizes | None = None  # a new result's axes in memory, the slowest first. By default as in C
    driver_shape: Sizes | None = None  # the result as the driver sees it, if that is reshaped
    from_values: bool = False  # the checks read an input's values, so a program must make them on each call

    @property
    def result_strides(self) -> Sizes:
        return strides.dense(self.shape, self.dtype.itemsize, self.order)

    def new_result(self) -> Array:
        if math.prod(self.shape) * self.dtype.itemsize > MOST_BYTES:
            raise invalid("the shape of the result", self.shape, f"must hold at most {MOST_BYTES} bytes")
        return np.ndarray(self.shape, self.dtype, strides=self.result_strides)

    def operands(self, out: Array) -> Arrays:
        return out.reshape(self.driver_shape or self.shape), *self.inputs

    def __str__(self) -> str:
        return f"{self.shape}, {arrays.type_name(self.dtype)}"


C = TypeVar("C", bound=Call)
P = TypeVar("P", bound=Hashable)
Variations: TypeAlias = Iterable[tuple[P, Variation]]


class Binding(NamedTuple, Generic[P]):
    """What runs a call."""

    problem: P
    job: Job | Fallback


@dataclass(frozen=True)
class Operation(ABC, Generic[C, P]):
    """An operation's settings. A subclass supplies the abstract methods, and gets the others.

    `given` is always the caller's operands in the driver's order, of which the first is `out` or None.
    """

    options: Options
    has_epilogue: ClassVar[bool] = False  # see `sides` and `followed_by`

    @abstractmethod
    def check(self, *given: Any) -> C:
        """Raises InvalidArgumentError. Nothing is written."""

    @abstractmethod
    def problem(self, call: C, out_strides: Sizes) -> P | None:
        """All that a plan depends on, besides the options; or None if the driver cannot write such an `out`.

        It must be able to write a new result.
        """

    @abstractmethod
    def way(self, problem: P) -> Way:
        """Raises UnsupportedError if the target has no kernels for the problem's types."""

    @abstractmethod
    def plan(self, problem: P, cpus: int) -> JobPlan: ...

    @abstractmethod
    def on_numpy(self, call: C, result: Array) -> None:
        """Compute into a new result, for machines and types that have no kernel."""

    def check_values(self, call: C) -> None:
        """Raise for the values that the driver would refuse. `check` cannot, as a program has none yet."""
        return

    def variations(self, call: C, problem: P, given: Arrays) -> Variations[P]:
        """The shortcuts that a call leaves: how later calls may differ from it, and their problem."""
        return [(problem, EXACT)]

    # What a program asks. The defaults are right for any operation.

    def sides(self, given: tuple[Any, ...]) -> dict[str, int]:
        """Where in `given` a "bias", "mul" or "add" could go, to act on the result as it is now."""
        return {}

    def followed_by(self, activation: Activation, given: tuple[Any, ...]) -> Self | None:
        """The operation that also applies `activation` to its result, if there is one."""
        return None

    def best_order(self, call: C) -> Sizes | None:
        """Like `call.order`, for a result that only other operations will see."""
        return call.order

    def with_options(self, options: Options) -> Self:
        """The same for another target or number of threads."""
        return replace(self, options=options)

    def kind(self) -> Hashable:
        """Equal for operations whose calls differ in nothing but the arrays that they `hold`."""
        # A subclass with eq=False would compare by its options alone.
        return self if self.__dataclass_params__.eq else id(self)  # type: ignore[attr-defined]

    def hold(self) -> Arrays:
        """The driver's last operands."""
        return ()

    # What the shell gives.

    def job(self, problem: P) -> Job | Fallback:
        """With its code loaded. Operations with one problem and the same options share it."""
        options = self.options
        available = cpus.available(options.threads)
        key = type(self), problem, options, available
        if found := _jobs.get(key):
            return found
        job = jobs.with_kernels(
            options,
            lambda: self.way(problem),
            lambda way: jobs.load(self.plan(problem, available), way, options, available),
        )
        log.info("%s on %s: %s", problem, options.target.name, job)
        return remember(_jobs, key, job)

    def bind(self, call: C, out_strides: Sizes) -> Binding[P] | None:
        """For the call's shapes, types and strides, with nothing run. None if `out` cannot lie so."""
        if not call.multiply_adds or (problem := self._problem(call, out_strides)) is None:
            return None
        return Binding(problem, self.job(problem))

    def _problem(self, call: C, out_strides: Sizes) -> P | None:
        if strides.overlap(call.shape, out_strides, call.dtype.itemsize):
            return None
        seen = strides.reshaped(call.shape, out_strides, call.driver_shape or call.shape, call.dtype.itemsize)
        return None if seen is None else self.problem(call, seen)

    def run(self, given: tuple[Any, ...], known: Shortcuts | None = None) -> Any:
        """A call that no shortcut took. It adds one to `known`, and gives what the user is to get."""
        if recorder := recording.thread.recorder:
            return recorder.record(self, given)
        call = self.check(*given)
        self.check_values(call)
        if known and self._learn(known, call, given):
            result = known.run(given)
            if result is not None or (result := known.run_on_tensors(given)) is not None:
                return result
        return arrays.returned(self.execute(call), like=given[1], out=given[0])

    def execute(self, call: C) -> Array:
        """The result, which is `call.out` if there is one."""
        out = call.out
        if out is not None and _is_plain(out) and (binding := self.bind(call, out.strides)):
            job = binding.job
            if isinstance(job, Job) and job(call.operands(out)):
                return out

        result = call.new_result()
        binding = self.bind(call, result.strides)
        job = binding.job if binding else EMPTY
        if isinstance(job, Fallback):
            fallbacks.note(job, call.multiply_adds)
            with np.errstate(all="ignore"):
                self.on_numpy(call, result)
        elif not job(call.operands(result)):
            raise ExecutionError("the driver refused its operands")
        if out is None:
            return result
        out[...] = result
        return out

    def _learn(self, known: Shortcuts, call: C, given: tuple[Any, ...]) -> bool:
        """Add shortcuts, if a job in this process can use the caller's own arrays. Says whether it did."""
        views = _own_arrays(given, call)
        if views is None:
            return False
        result = views[0]
        if result is None:
            result = call.new_result()
            if call.dtype == arrays.BFLOAT16:  # which users know by the type that their own src has
                if views[1] is None or views[1].dtype.kind != "V":
                    return False
                result = result.view(views[1].dtype)
        binding = self.bind(call, result.strides)
        if not binding:
            return False
        learnt = False
        for problem, variation in self.variations(call, binding.problem, views):
            job = self.job(problem)
            if isinstance(job, Job) and job.native:
                learnt |= known.add(job, views, call.inputs[len(given) - 1 :], result, variation)
        return learnt

    def planned(self, call: C) -> JobPlan | Fallback:
        """What a call would follow. Nothing is compiled, and no result is allocated."""
        if not call.multiply_adds:
            return EMPTY
        in_place = call.out is not None and _is_plain(call.out) and self._problem(call, call.out.strides)
        problem = in_place or self._problem(call, call.result_strides)
        assert problem is not None
        return self.planned_for(problem)

    def planned_for(self, problem: P) -> JobPlan | Fallback:
        available = cpus.available(self.options.threads)
        return jobs.with_kernels(
            self.options,
            lambda: self.way(problem),
            lambda _: jobs.loadable(self.plan(problem, available), self.options.target),
        )

    def explain(self, *given: Any) -> Explanation:
        call = self.check(*given)
        found = self.planned(call)
        target = self.options.target.name
        if isinstance(found, Fallback):
            return Explanation(str(call), "numpy", target, reason=found.reason)
        return Explanation(
            str(call), "jit", target, found.work.threads, found.work.scratch, details=found.details
        )


def _is_plain(out: Array) -> bool:
    return out.dtype.isnative and out.flags.aligned


def _own_arrays(given: tuple[Any, ...], call: Call) -> Arrays | None:
    """The operands as a repeated call would present them; or None if the driver does not work on those."""
    views: list[Array | None] = []
    for raw, checked in zip(given, (call.out, *call.inputs), strict=False):
        view = raw
        if raw is not None and type(raw) is not np.ndarray:
            if not tensors.torch_of(raw):
                return None
            view = tensors.view(raw)
        if view is not checked and not np.may_share_memory(view, checked):
            return None
        views.append(view)
    out = call.out
    if out is not None and (not _is_plain(out) or any(np.may_share_memory(out, x) for x in call.inputs)):
        return None
    return views
