"""`program`: it keeps a function's traces, and runs the one that suits a call."""

import functools
import numbers
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any, overload

import numpy as np

from brgemm import arrays
from brgemm.errors import TraceError, invalid
from brgemm.graph.arguments import Arguments, replaced
from brgemm.graph.checking import AnyOperation
from brgemm.graph.closure import Closure
from brgemm.graph.fusion import fuse
from brgemm.graph.running import Executable, ExplainedProgram
from brgemm.graph.shortcut import TARGET_KEY, Shortcut, no_shortcut
from brgemm.graph.tracing import Graph, Trace, is_array
from brgemm.primitives.attention.cache import KVCache
from brgemm.primitives.common import recording
from brgemm.primitives.common.options import Options
from brgemm.runtime import cpus
from brgemm.runtime.interpreter import ENVIRONMENT
from brgemm.tables import remember

MOST_TRACES = 32  # of one program
MOST_LAYOUTS = 4  # of one trace: its arguments' strides, and the number of CPUs
Function = Callable[..., Any]


@overload
def program(function: Function, threads: int | None = None, target: str | None = None) -> "Program": ...
@overload
def program(*, threads: int | None = None, target: str | None = None) -> Callable[[Function], "Program"]: ...
def program(function: Function | None = None, threads: int | None = None, target: str | None = None) -> Any:
    """A function over our operations, traced once for each set of shapes and run by one native call.

    Args:
        function: Its arguments and results are arrays, caches, and lists, tuples and dicts of those.
            Any other argument is a constant. Its Python runs only while it is traced.
        threads: The most that any operation uses. By default, each one's own.
        target: Of every operation. By default the one that its operations name, or else as for a layer.
    """
    if function is None:
        return functools.partial(Program, threads=threads, target=target)
    return Program(function, threads, target)


@dataclass(frozen=True)
class _Output:
    """Stands in a function's result for one of `Executable.run`'s outputs."""

    number: int


@dataclass(frozen=True)
class _Traced:
    graph: Graph
    options: Options
    result: Any  # the function's, with `_Output`s
    executables: dict[Hashable, Executable] = field(default_factory=dict)

    def filled(self, outputs: list[Any]) -> Any:
        return replaced(self.result, lambda x: outputs[x.number] if type(x) is _Output else x)


class Program:
    """What `program` gives."""

    def __init__(self, function: Function, threads: int | None = None, target: str | None = None) -> None:
        if not callable(function):
            raise invalid("function", function, "must be callable")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._target = target
        self._threads = Options.check(threads=threads, target=target or "numpy").threads
        self._traces: dict[Hashable, _Traced] = {}
        self._closure = Closure(None)
        self._last: tuple[Shortcut, Any, bool] = no_shortcut, None, False  # see `__call__`
        # Operations with this program's options, by the id of the original, which is held too.
        self._adapted: dict[int, tuple[AnyOperation, AnyOperation]] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        shortcut, traced, is_one_array = self._last
        if (outputs := shortcut((arguments, keywords))) is not None:
            return outputs[0] if is_one_array else traced.filled(outputs)
        if recording.thread.recorder:  # it becomes part of the program that calls it
            return self._function(*arguments, **keywords)
        given = Arguments(arguments, keywords)
        traced, executable = self._find(given, arguments, keywords)
        if executable.should_learn:
            executable.learn((arguments, keywords), self._closure, cpus.unchanged(self._threads))
        own = executable.shortcut or no_shortcut
        self._last = own, traced, type(traced.result) is _Output and traced.result.number == 0
        if own is shortcut or (outputs := own((arguments, keywords))) is None:
            outputs = executable.run(given.arrays, given.caches)
        for index, result in enumerate(outputs[: len(traced.graph.results)]):
            if given.like is not None or result.dtype.kind == "V":
                outputs[index] = arrays.returned(result, like=given.like)
        return traced.filled(outputs)

    def explain(self, *arguments: Any, **keywords: Any) -> ExplainedProgram:
        """The steps of a call with these arguments, what was fused into each, their threads and the memory.

        It traces and compiles as that call would, but runs nothing.
        """
        return self.executable(*arguments, **keywords).explain()

    def executable(self, *arguments: Any, **keywords: Any) -> Executable:
        """What would run this call, for a front end that keeps its own table of them."""
        return self._find(Arguments(arguments, keywords), arguments, keywords)[1]

    def _find(self, given: Arguments, arguments: Any, keywords: Any) -> tuple[_Traced, Executable]:
        if self._closure.has_changed():
            self._traces = {}
        traces = self._traces
        key = (given.key, ENVIRONMENT.get(TARGET_KEY))
        traced = traces.get(key)
        if not traced or traced.graph.is_stale():
            traced = remember(traces, key, self._trace(given, arguments, keywords), MOST_TRACES)
        strides = [array.strides for array in given.arrays]
        layout = cpus.available(self._threads), *strides
        executable = traced.executables.get(layout)
        if not executable:
            executable = Executable(traced.graph, strides, traced.options)
            remember(traced.executables, layout, executable, MOST_LAYOUTS)
        return traced, executable

    def _trace(self, given: Arguments, arguments: Any, keywords: Any) -> _Traced:
        trace = Trace(Options.check(threads=self._threads, target=self._target))
        given_arrays = iter(given.arrays)

        def stand_in(item: Any) -> Any:
            if isinstance(item, KVCache):
                return trace.cache_argument(item)
            return trace.argument(next(given_arrays)) if is_array(item) else item

        def output(item: Any) -> Any:
            if isinstance(item, KVCache):
                return _Output(-1 - trace.cache_number(item))
            if item is None or isinstance(item, numbers.Number | str | bytes | np.generic | np.dtype):
                return item
            if not is_array(item):
                rule = "arrays, caches, numbers and text, in lists, tuples and dicts"
                raise TraceError.here(f"a program returned a {type(item).__name__}: it may return {rule}")
            return _Output(trace.result(item))

        arguments, keywords = replaced((arguments, keywords), stand_in)
        result = trace.during(lambda: replaced(self._function(*arguments, **keywords), output))
        trace.finish()
        self._closure = Closure(self._function)  # only now, as the function may bind its names itself
        options = self._adapt(trace.graph, trace.options)
        fuse(trace.graph)
        return _Traced(trace.graph, options, result)

    def _adapt(self, graph: Graph, options: Options) -> Options:
        """Give the operations the program's target and threads. Returns those."""
        named = {node.operation.options.named for node in graph.nodes} - {None}
        if not options.named and len(named) == 1:
            options = Options.check(threads=self._threads, target=named.pop())
        adapted: dict[int, tuple[AnyOperation, AnyOperation]] = {}
        wanted_for = functools.cache(functools.partial(self._wanted, options))
        for node in graph.nodes:
            operation = node.operation
            if wanted := wanted_for(operation.options):
                known = adapted.get(id(operation)) or self._adapted.get(id(operation))
                if not known or known[1].options != wanted:
                    known = operation, operation.with_options(wanted)
                adapted[id(operation)] = known
                node.operation = known[1]
        self._adapted = adapted
        return options

    def _wanted(self, options: Options, own: Options) -> Options | None:
        """In place of an operation's `own`; or None if those suit the program's."""
        moves = options.named and own.named != options.named and (self._target or not own.named)
        threads = min(filter(None, (own.threads, self._threads)), default=None)
        if not moves and threads == own.threads:
            return None
        where = options if moves else own
        return replace(own, target=where.target, named=where.named, threads=threads)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, whose `self` is a constant."""
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """Traces hold addresses, so a copy starts without them."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Program, (self._function, self._threads, self._target)
