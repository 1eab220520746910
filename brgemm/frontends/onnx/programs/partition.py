"""Cuts a graph into rounds: our tasks, then one ONNX Runtime session, then our tasks again, and so on.

Everything runs in the earliest round that it can, which gives the fewest sessions. Round s runs its tasks
at time 2s, and its session at 2s + 1.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

from brgemm.frontends.onnx.ort.cuts import Cut
from brgemm.frontends.onnx.patterns.tasks import Task
from brgemm.frontends.onnx.reading.graph import Graph, ancestors
from brgemm.frontends.onnx.reading.node import Node

Unit: TypeAlias = Task | Node


def _in_session(time: int) -> bool:
    return time % 2 == 1


def _earliest_times(graph: Graph, writer: Mapping[str, Unit]) -> dict[Unit, int]:
    """The tasks and the nodes that the outputs need, in an order in which they can run."""
    times: dict[Unit, int] = {}
    for unit in ancestors(graph.outputs, writer):
        time = max((times[writer[name]] for name in unit.reads if name in writer), default=0)
        may_join = isinstance(unit, Task) and unit.cheap
        times[unit] = time if may_join or _in_session(time) == isinstance(unit, Node) else time + 1
    return times


def schedule(graph: Graph, writer: Mapping[str, Unit]) -> list[Task | Cut]:
    """What to run, in order. `writer` says what gives each value."""
    times = _earliest_times(graph, writer)
    read_at = _postpone_cheap_tasks(graph, times)
    rounds: defaultdict[int, list[Unit]] = defaultdict(list)
    for unit, time in times.items():
        rounds[time].append(unit)
    order: list[Task | Cut] = []
    for time, units in sorted(rounds.items()):
        if not _in_session(time):
            order += [unit for unit in units if isinstance(unit, Task)]
            continue
        nodes = [unit.nodes[0] if isinstance(unit, Task) else unit for unit in units]
        made = dict.fromkeys(name for node in nodes for name in node.writes)
        read = dict.fromkeys(name for node in nodes for name in node.reads)
        own = {name for name in read if name in graph.static and graph.is_near(name)}
        reads = tuple(name for name in read if name not in made and name not in own)
        order.append(Cut(nodes, reads, tuple(name for name in made if read_at[name] - {time})))
    return order


def _postpone_cheap_tasks(graph: Graph, times: dict[Unit, int]) -> defaultdict[str, set[int]]:
    """Move a cheap task into the session that alone needs it. Gives the times at which each value is read."""
    after_all = 2 * len(times) + 2
    read_at = defaultdict(set, {name: {after_all} for name in graph.outputs})
    for unit in reversed(times):
        if isinstance(unit, Task) and unit.cheap and not _reads_a_table(graph, unit):
            first, *others = {time for name in unit.writes for time in read_at[name]}
            if _in_session(first) and not others:
                times[unit] = first
        for name in unit.reads:
            read_at[name].add(times[unit])
    return read_at


def _reads_a_table(graph: Graph, task: Task) -> bool:
    """A session would hold a table of embeddings twice while it loads."""
    return task.nodes[0].op == "Gather" and task.reads[0] in graph.static
