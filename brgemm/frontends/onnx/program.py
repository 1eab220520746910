"""A graph as a list of steps, with its constants."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx import counting, partition, sizes
from brgemm.frontends.onnx.partition import Cut
from brgemm.frontends.onnx.remainder import Remainder
from brgemm.frontends.onnx.route import Route, Task
from brgemm.frontends.onnx.steps import Context, Step
from brgemm.tables import remember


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
        self._tasks = [Task.of(step) for step in steps]
        self._routes: dict[Hashable, Route] = {}  # by the outputs that are wanted

        wanted = [*graph.outputs, *(name for step in steps for name in step.reads)]
        constants = {name: graph.constant(name) for name in dict.fromkeys(wanted) if name in graph.static}
        if unfolded := [name for name, value in constants.items() if value is None]:
            constants |= remainder.constants(unfolded)
        self._constants = {"": None, **constants}
        self._given = {*constants, *graph.inputs}
        self._from_sessions = {name for cut in cuts for name in cut.writes}

    def run(self, names: tuple[str, ...], feeds: Mapping[str, Any], options: Any) -> list[Any]:
        route = self._routes.get(names)
        if route is None:
            route = remember(self._routes, names, Route(self._tasks, names, self._constants, self._tally))
        return list(map(self._owned, names, route.run(feeds, options)))

    def _owned(self, name: str, value: Any) -> Any:
        """The caller owns the results, so none may be a feed, a constant or a view of something."""
        if not isinstance(value, np.ndarray):
            return copy.copy(value)
        is_new = name in self._from_sessions or (value.base is None and name not in self._given)
        return value if is_new and value.flags.c_contiguous else np.array(value, order="C")
