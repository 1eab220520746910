"""A graph as a list of steps, and the loop that runs them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from brgemm.errors import BrgemmError, ExecutionError, InvalidArgumentError, UnsupportedError
from brgemm.frontends.onnx import counting, partition, sizes
from brgemm.frontends.onnx.partition import Cut
from brgemm.frontends.onnx.remainder import RUN_OPTIONS, Remainder
from brgemm.frontends.onnx.steps import Context, Step

REMEMBERED = 64  # routes


class _Stop(NamedTuple):
    """A step on the way to some outputs. It keeps no node, and so nothing of the model's message."""

    run: Callable[..., Any]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    name: str
    is_glue: bool
    multiply_adds: Callable[..., float] | None
    is_session: bool
    dead: tuple[str, ...] = ()  # the values that nothing needs after it

    @classmethod
    def of(cls, step: Step) -> "_Stop":
        is_session = RUN_OPTIONS in step.reads
        return cls(step.run, step.reads, step.writes, step.name, step.cheap, step.count, is_session)


class Program:
    """Raises a BrgemmError if the graph cannot be cut round these steps."""

    def __init__(self, context: Context, ours: Sequence[Step], remainder: Remainder) -> None:
        graph, self._tally = context.graph, context.tally
        order = partition.schedule(graph, ours)
        cuts = [unit for unit in order if isinstance(unit, Cut)]
        for name in (name for cut in cuts for name in cut.reads if name not in graph.inputs):
            if name not in graph.types or graph.types[name].portable is None:
                raise UnsupportedError(f"the type of {name!r} cannot pass between ONNX Runtime sessions")
        counts = {cut: counting.add_meters(graph, cut, self._tally) for cut in cuts}
        sessions = {cut: replace(step, count=counts[cut]) for cut, step in remainder.steps(cuts).items()}
        steps = sizes.remembered(graph, [sessions[unit] if isinstance(unit, Cut) else unit for unit in order])
        self._stops = [_Stop.of(step) for step in steps]
        self._routes: dict[tuple[str, ...], list[_Stop]] = {}

        wanted = [*graph.outputs, *(name for step in steps for name in step.reads)]
        constants = {name: graph.constant(name) for name in dict.fromkeys(wanted) if name in graph.static}
        if unfolded := [name for name, value in constants.items() if value is None]:
            constants |= remainder.constants(unfolded)
        self._constants = {"": None, **constants}
        self._given = {*constants, *graph.inputs}
        self._from_sessions = {name for cut in cuts for name in cut.writes}

    def run(self, names: tuple[str, ...], feeds: Mapping[str, Any], options: Any) -> list[Any]:
        values = {**self._constants, **feeds, RUN_OPTIONS: options}
        value_of, tally = values.__getitem__, self._tally
        route = self._routes.get(names) or self._route(names)
        with np.errstate(all="ignore"):
            for run, reads, writes, node, is_glue, multiply_adds, is_session, dead in route:
                if options is not None and options.terminate:
                    raise ExecutionError("the run was stopped by run_options.terminate")
                try:
                    result = run(*map(value_of, reads))
                except (ValueError, IndexError, TypeError) as error:
                    raise _explained(error, node, is_glue) from error
                if multiply_adds and is_session:
                    tally.left += multiply_adds(result)
                elif multiply_adds:
                    tally.taken += multiply_adds(result, *map(value_of, reads))
                if len(writes) == 1:
                    values[writes[0]] = result
                else:
                    values.update(zip(writes, result, strict=True))
                for name in dead:
                    del values[name]
        return [self._owned(name, values[name]) for name in names]

    def _owned(self, name: str, value: Any) -> Any:
        """The caller owns the results, so none may be a feed, a constant or a view of something."""
        if not isinstance(value, np.ndarray):
            return copy.copy(value)
        is_new = name in self._from_sessions or (value.base is None and name not in self._given)
        return value if is_new and value.flags.c_contiguous else np.array(value, order="C")

    def _route(self, names: tuple[str, ...]) -> list[_Stop]:
        live, route = set(names), []
        for stop in reversed(self._stops):
            if not live.isdisjoint(stop.writes):
                route.append(stop._replace(dead=tuple({*stop.reads, *stop.writes} - live)))
                live.update(stop.reads)
        if len(self._routes) >= REMEMBERED:
            self._routes.clear()
        return self._routes.setdefault(names, route[::-1])


def _explained(error: Exception, node: str, is_glue: bool) -> BrgemmError:
    """Of the kind that the node would give in ONNX Runtime."""
    kind = ExecutionError if is_glue and not isinstance(error, IndexError) else InvalidArgumentError
    return kind(f"node {node}: {error}")
