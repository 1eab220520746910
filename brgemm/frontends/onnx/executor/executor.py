"""A graph as a list of tasks, with its constants."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.executor import partition, sizes
from brgemm.frontends.onnx.executor.runner import RUN_OPTIONS, Call, Runner
from brgemm.frontends.onnx.ort.cuts import Cut, add_meters
from brgemm.frontends.onnx.ort.sessions import Sessions
from brgemm.frontends.onnx.patterns.tasks import Context, Task
from brgemm.tables import remember


class Executor:
    """Raises a BrgemmError if the graph cannot be cut round these tasks."""

    def __init__(self, context: Context, ours: Sequence[Task], sessions: Sessions) -> None:
        graph, self._tally = context.graph, context.tally
        partition.fuse_sides(graph, ours)
        order = partition.schedule(graph, ours)
        cuts = [unit for unit in order if isinstance(unit, Cut)]
        for name in (name for cut in cuts for name in cut.reads if name not in graph.inputs):
            if name not in graph.types or graph.types[name].portable is None:
                raise UnsupportedError(f"the type of {name!r} cannot pass between ONNX Runtime sessions")
        meters = {cut: add_meters(graph, cut, self._tally) for cut in cuts}
        left = {
            cut: Task(cut.nodes, (RUN_OPTIONS, *cut.reads), cut.writes, meters[cut](run))
            for cut, run in sessions.open(cuts).items()
        }
        tasks = sizes.remembered(graph, [left[unit] if isinstance(unit, Cut) else unit for unit in order])
        self._calls = [Call.of(task) for task in tasks]
        self._runners: dict[Hashable, Runner] = {}  # by the outputs that are wanted

        wanted = [*graph.outputs, *(name for task in tasks for name in task.reads)]
        constants = {name: graph.constant(name) for name in dict.fromkeys(wanted) if name in graph.static}
        if unfolded := [name for name, value in constants.items() if value is None]:
            constants |= sessions.constants(unfolded)
        self._constants = {"": None, **constants}
        self._given = {*constants, *graph.inputs}
        self._from_sessions = {name for cut in cuts for name in cut.writes}

    def run(self, names: tuple[str, ...], feeds: Mapping[str, Any], options: Any) -> list[Any]:
        runner = self._runners.get(names)
        if runner is None:
            runner = remember(self._runners, names, Runner(self._calls, names, self._constants, self._tally))
        results = list(map(self._owned, names, runner.run(feeds, options)))
        return results if len(set(names)) == len(names) else list(map(copy.copy, results))

    def _owned(self, name: str, value: Any) -> Any:
        """The caller owns the results, so none may be a feed, a constant or a view of something."""
        if not isinstance(value, np.ndarray):
            return copy.copy(value)
        is_new = name in self._from_sessions or (value.base is None and name not in self._given)
        return value if is_new and value.flags.c_contiguous else np.array(value, order="C")
