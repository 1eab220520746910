"""A lowered graph, ready to run on a call's arrays and caches."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array, address_of
from brgemm.errors import InvalidArgumentError
from brgemm.graph.checking import array_at
from brgemm.graph.closure import Closure
from brgemm.graph.lowering import Step, lower
from brgemm.graph.shortcut import CallWriter, Shortcut, no_shortcut
from brgemm.graph.tracing import Graph
from brgemm.graph.views import Place
from brgemm.primitives.attention.cache import KVCache, length_of, set_lengths
from brgemm.primitives.common.options import Options
from brgemm.runtime.job import Job
from brgemm.runtime.sequence import ABSENT, BoundJob, JobSequence, Reference
from brgemm.strides import Sizes


@dataclass(frozen=True)
class ExplainedStep:
    """One step of a program.

    Attributes:
        name: The operation's.
        result: Its shape and type, in words.
        fused: What its epilogue has taken over, in order: "bias", an activation, "gate" and "residual".
        threads: How many would work.
        reason: Why the step returns to Python. Empty if the native call runs it.
        apart: Why it was not fused into the product before it. Empty if there is none.
    """

    name: str
    result: str
    fused: tuple[str, ...]
    threads: int
    reason: str
    apart: str
    labels: tuple[str, ...] = field(repr=False)  # a front end's

    def __str__(self) -> str:
        runs = (
            f"in Python: {self.reason}" if self.reason else f"{self.threads} thread{'s' * (self.threads > 1)}"
        )
        apart = f"; not fused: {self.apart}" if self.apart else ""
        return f"{' + '.join([self.name, *self.fused]):38} {self.result:28} {runs}{apart}"


@dataclass(frozen=True)
class ExplainedProgram:
    """Its `steps`, and the bytes of a call's `arena` and of the steps' `scratch`."""

    steps: tuple[ExplainedStep, ...]
    arena: int
    scratch: int

    def __str__(self) -> str:
        lines = [f"{number:3} {step}" for number, step in enumerate(self.steps)]
        return "\n".join([*lines, f"memory: {self.arena:,} bytes of arena, {self.scratch:,} of scratch"])


class Executable:
    """For arguments with these strides, and for the CPUs that there are now."""

    def __init__(self, graph: Graph, argument_strides: Sequence[Sizes], options: Options) -> None:
        self._graph = graph
        self._strides = argument_strides
        self._has_run = False
        self.shortcut: Shortcut | None = None  # until `learn`
        self._steps, self._arena = lower(graph, argument_strides, options)
        self._appended = [use.tokens for use in graph.caches]
        written = len(graph.written)
        self._sequence = JobSequence(
            [_bound_job(step) for step in self._steps],
            arrays=written + len(graph.arguments) + 1,
            written=written,
            arena=self._arena,
        )

    def run(self, arguments: list[Array], caches: list[KVCache], results: Sequence[Array] = ()) -> list[Any]:
        """Gives the outputs: the results, and then the caches from last to first.

        A front end may supply the `results`, as new arrays in C's order. The caches grow only if all has
        gone well.
        """
        graph = self._graph
        caches = caches + graph.own_caches
        if len(caches) > 1 and len(set(map(id, caches))) < len(caches):
            raise InvalidArgumentError("a program was given one cache twice, or one that it also closes over")
        lengths = list(map(length_of, caches))
        for cache, length, use in zip(caches, lengths, graph.caches, strict=True):
            if use.tightest and length + use.tightest.tokens > use.tightest.limit:
                cache.position(*use.tightest)  # raises
        positions = np.array([lengths[cache] + tokens for cache, tokens in graph.position_of], np.int64)

        results = results or [np.empty(value.shape, value.dtype) for value in graph.results]
        storage = [cache.storage for cache in caches]
        self._sequence.run([*results, *storage, *arguments, positions], self._run_in_python)
        set_lengths(caches, map(operator.add, lengths, self._appended))
        self._has_run = True
        return [*results, *reversed(caches)]

    @property
    def should_learn(self) -> bool:
        """Once, and only after a run: shapes that do not come again would not repay it."""
        return self._has_run and not self.shortcut

    def learn(self, given: Any, closure: Closure, suits: Callable[[], bool]) -> None:
        """Make a shortcut for calls like the `given` one, if there can be one."""
        self.shortcut = no_shortcut
        script = self._sequence.new_script()
        if script and (call := CallWriter(script, self._graph)).check(given, self._strides, closure):
            outputs = call.allocate()
            self._sequence.run_in(script)
            call.grow_caches()
            self.shortcut = self._sequence.finished(script, outputs, suits)

    def _run_in_python(self, index: int, bases: list[int]) -> None:
        def array(place: Place) -> Array:
            base = place.buffer.base
            return array_at(place, bases[base] if isinstance(base, int) else address_of(base))

        step = self._steps[index]
        step.operation.run(tuple([array(x) if isinstance(x, Place) else x for x in step.given]))

    def explain(self) -> ExplainedProgram:
        steps = map(_explained, self._steps, self._sequence.native)
        return ExplainedProgram(tuple(steps), self._arena, self._sequence.scratch)


def _reference(place: Place, offset: int = 0) -> Reference:
    return Reference(place.buffer.base, place.buffer.offset + place.offset + offset)


def _bound_job(step: Step) -> BoundJob | None:
    job, headers = step.bound
    if not isinstance(job, Job) or headers is None:
        return None
    inputs = step.checked.call.inputs
    held = step.operation.hold()
    fixed = [*inputs[: len(inputs) - len(held)], *held]
    operands = [_reference(step.given[0]), *[ABSENT if x is None else Reference(x) for x in fixed]]
    for position, offset in step.checked.offsets.items():
        operands[position] = _reference(step.given[position], offset)
    return BoundJob(job, headers, operands)


def _explained(step: Step, native: bool) -> ExplainedStep:
    job = step.bound.job
    operation = step.operation
    result = step.given[0]
    return ExplainedStep(
        name=getattr(operation, "name", type(operation).__name__.lower()),
        result=f"{result.shape}, {arrays.type_name(result.dtype)}",
        fused=step.node.fused if step.node else (),
        threads=job.work.threads if isinstance(job, Job) else 1,
        reason="" if native else "it has another target" if isinstance(job, Job) else str(job),
        apart=step.node.apart if step.node else "",
        labels=step.node.labels if step.node else (),
    )
