"""Cuts a graph into stages: our steps, then one ONNX Runtime session, then our steps again, and so on.

Everything runs in the earliest stage that it can, which gives the fewest sessions. Stage s runs its steps
at time 2s, and its session at 2s + 1.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from brgemm.frontends.onnx.graph import Graph, ancestors
from brgemm.frontends.onnx.node import Node
from brgemm.frontends.onnx.steps import Step

Unit: TypeAlias = Step | Node


@dataclass(eq=False)
class Cut:
    """The nodes of one session, but for those that make its constants."""

    nodes: list[Node]
    reads: tuple[str, ...]
    writes: tuple[str, ...]  # what later steps, or the caller, want of it


def _in_session(time: int) -> bool:
    return time % 2 == 1


def _earliest_times(graph: Graph, steps: Sequence[Step]) -> dict[Unit, int]:
    """The steps and the nodes that the outputs need, in an order in which they can run."""
    writer: dict[str, Unit] = {name: node for name, node in graph.writer.items() if name not in graph.static}
    writer.update((name, step) for step in steps for name in step.writes)
    times: dict[Unit, int] = {}
    for unit in ancestors(graph.outputs, writer):
        time = max((times[writer[name]] for name in unit.reads if name in writer), default=0)
        may_join = isinstance(unit, Step) and unit.cheap
        times[unit] = time if may_join or _in_session(time) == isinstance(unit, Node) else time + 1
    return times


def fuse_sides(graph: Graph, steps: Sequence[Step]) -> None:
    """Add the gates and residuals that would not hold a step back: waiting could cost a session."""
    times = _earliest_times(graph, steps)
    ready = {name: time for unit, time in times.items() for name in unit.writes}
    claimed = {node for step in steps if not step.cheap for node in step.nodes}
    for step in steps:
        for op, place in step.sides.items():
            node = graph.only_reader(result := step.writes[0])
            if not node or node.op != op or node in claimed or len(node.reads) != 2:
                continue
            other = node.other_input(result)
            if ready.get(other, 0) <= times.get(step, -1):
                step.reads = (*step.reads[:place], other, *step.reads[place + 1 :])
                step.writes = node.writes
                step.nodes.append(node)
                step.fusions.append(op.lower())
                claimed.add(node)


def schedule(graph: Graph, steps: Sequence[Step]) -> list[Step | Cut]:
    """What to run, in order. Of two steps that write a value, the later one in `steps` counts."""
    times = _earliest_times(graph, steps)
    read_at = _postpone_cheap_steps(graph, times)
    stages: defaultdict[int, list[Unit]] = defaultdict(list)
    for unit, time in times.items():
        stages[time].append(unit)
    order: list[Step | Cut] = []
    for time, units in sorted(stages.items()):
        if not _in_session(time):
            order += [unit for unit in units if isinstance(unit, Step)]
            continue
        nodes = [unit.nodes[0] if isinstance(unit, Step) else unit for unit in units]
        made = dict.fromkeys(name for node in nodes for name in node.writes)
        read = dict.fromkeys(name for node in nodes for name in node.reads)
        reads = tuple(name for name in read if name not in made and name not in graph.static)
        order.append(Cut(nodes, reads, tuple(name for name in made if read_at[name] - {time})))
    return order


def _postpone_cheap_steps(graph: Graph, times: dict[Unit, int]) -> defaultdict[str, set[int]]:
    """Move a cheap step into the session that alone needs it. Gives the times at which each value is read."""
    after_all = 2 * len(times) + 2
    read_at = defaultdict(set, {name: {after_all} for name in graph.outputs})
    for unit in reversed(times):
        if isinstance(unit, Step) and unit.cheap and not _reads_a_table(graph, unit):
            first, *others = {time for name in unit.writes for time in read_at[name]}
            if _in_session(first) and not others:
                times[unit] = first
        for name in unit.reads:
            read_at[name].add(times[unit])
    return read_at


def _reads_a_table(graph: Graph, step: Step) -> bool:
    """A session would hold a table of embeddings twice while it loads."""
    return step.nodes[0].op == "Gather" and step.reads[0] in graph.static
