"""Runs a graph: its stretches, its cuts, and the branches of its If nodes."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from brgemm.errors import ExecutionError, UnsupportedError
from brgemm.frontends.onnx.ort.cuts import Cut, add_meters
from brgemm.frontends.onnx.ort.sessions import Sessions
from brgemm.frontends.onnx.patterns.search import Findings
from brgemm.frontends.onnx.patterns.tasks import Task
from brgemm.frontends.onnx.programs import partition, sizes, stretches
from brgemm.frontends.onnx.reading.node import Node
from brgemm.frontends.onnx.walk import RUN_OPTIONS, Call, Kind, Walk, needed, without_repeats
from brgemm.tables import remember

MOST_WALKS = 64  # lists of wanted outputs


class Runner:
    """Raises a BrgemmError if the graph cannot be cut round its tasks. It completes `findings`.

    `options` is the caller's SessionOptions, and `threads` those of ONNX Runtime.
    """

    def __init__(self, findings: Findings, options: Any, threads: int = 1) -> None:
        context = findings.context
        graph = findings.context.graph
        sessions = Sessions(graph, options, threads)
        choices = [_choice(node, branches, options) for node, branches in findings.branches.items()]
        findings.tasks += choices
        order = partition.schedule(graph, findings.writers())
        cuts = [unit for unit in order if isinstance(unit, Cut)]
        findings.cuts += [list(cut.nodes) for cut in cuts]
        for name in (name for cut in cuts for name in cut.reads if name not in graph.inputs):
            if name not in graph.types or graph.types[name].portable is None:
                raise UnsupportedError(f"the type of {name!r} cannot pass between ONNX Runtime sessions")
        meters = {cut: add_meters(graph, cut, context.tally) for cut in cuts}
        left = {
            cut: Task(cut.nodes, (RUN_OPTIONS, *cut.reads), cut.writes, meters[cut](run), kind=Kind.PYTHON)
            for cut, run in sessions.open(cuts).items()
        }
        tasks = sizes.remembered(graph, [left[unit] if isinstance(unit, Cut) else unit for unit in order])
        self._calls = [task.call() for task in tasks]
        self._walks: dict[Hashable, Walk] = {}  # by the outputs that are wanted

        wanted = dict.fromkeys([*graph.outputs, *(name for task in tasks for name in task.reads)])
        constants = {name: context.constant(name) for name in wanted if name in graph.static}
        if unfolded := [name for name, value in constants.items() if value is None]:
            constants |= sessions.constants(unfolded)
        self._shared = stretches.Shared(
            context.options, context.tally, {"": None, **constants}, context.steps
        )
        self._inputs = RUN_OPTIONS, *graph.inputs
        self._given = {*constants, *graph.inputs}
        self._always_new = {name for task in (*left.values(), *choices) for name in task.writes}

    def run(self, names: tuple[str, ...], feeds: Mapping[str, Any]) -> list[Any]:
        """`feeds` has every input, and RUN_OPTIONS."""
        walk = self._walks.get(names)
        if walk is None:
            calls = list(without_repeats(needed(self._calls, names), self._shared.constants))
            calls = stretches.joined(calls, names, self._shared)
            walk = Walk(calls, self._inputs, names, self._shared.constants, self._shared.tally)
            remember(self._walks, names, walk, MOST_WALKS)
        results = walk.run(*map(feeds.__getitem__, self._inputs))
        if len(names) == 1:
            return [self._owned(names[0], results)]
        results = list(map(self._owned, names, results))
        return results if len(set(names)) == len(names) else list(map(copy.copy, results))

    def _owned(self, name: str, value: Any) -> Any:
        """The caller owns the results, so none may be a feed, a constant or a view of something."""
        if not isinstance(value, np.ndarray):
            return copy.copy(value)
        is_new = name in self._always_new or (value.base is None and name not in self._given)
        return value if is_new and value.flags.c_contiguous else np.array(value, order="C")


def _choice(node: Node, branches: Sequence[Findings], options: Any) -> Task:
    """An If, whose branches give only the results that are wanted."""
    graphs = [branch.context.graph for branch in branches]
    runners = [Runner(branch, options) for branch in branches]
    results = [dict(zip(node.proto.output, graph.results, strict=True)) for graph in graphs]
    reads = RUN_OPTIONS, node.input(0), *dict.fromkeys(name for graph in graphs for name in graph.inputs)
    name = node.name

    def run(wanted: Sequence[tuple[str, ...]], *operands: Any) -> Any:
        condition = operands[1]
        if condition.size != 1:
            raise ExecutionError(f"node {name}: its condition has {condition.size} elements")
        taken = 0 if condition.item() else 1
        made = runners[taken].run(wanted[taken], dict(zip(reads, operands, strict=True)))
        return made if len(made) > 1 else made[0]

    def only(writes: tuple[str, ...]) -> list[Call]:
        wanted = [tuple(map(result.__getitem__, writes)) for result in results]
        return [Call("", partial(run, wanted), reads, writes)]

    return Task([node], reads, node.writes, only(node.writes)[0].run, kind=Kind.PYTHON, only=only)
