"""Cuts a graph into stages: layers, then one ONNX Runtime session, then layers again, and so on.

Everything runs in the earliest stage that it can, which gives the fewest sessions.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from brgemm.frontends.onnx import patterns
from brgemm.frontends.onnx.graph import Graph, Node
from brgemm.frontends.onnx.patterns import Match, Quantizer

Ours: TypeAlias = Match | Quantizer


@dataclass
class Stage:
    layers: list[Ours] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # the session's, but for those that make constants
    exports: list[str] = field(default_factory=list)  # what later steps, or the caller, want of it

    def needs(self, name: str) -> bool:
        return any(name in unit.reads for units in (self.layers, self.nodes) for unit in units)


class _Times:
    """When each value is ready. Stage s runs its layers at time 2s, and its session at 2s + 1."""

    def __init__(self, graph: Graph, ours: Sequence[Ours]) -> None:
        self._graph = graph
        self._ready: dict[str, int] = {}
        self.units: dict[Ours | Node, int] = {}
        owners = {node: unit for unit in ours for node in unit.nodes}
        for node in graph.nodes:
            unit = owners.get(node)
            # A match may read at its last node, and a quantiser is read from its first.
            if unit and node is unit.nodes[-1 if isinstance(unit, Match) else 0]:
                time = max(map(self.for_layer, unit.reads))
                self._place(unit, time + time % 2)
            elif not unit and not graph.static.issuperset(node.writes):
                self._place(node, max((self._ready.get(name, 0) for name in node.reads), default=0) | 1)

    def _place(self, unit: Ours | Node, time: int) -> None:
        self.units[unit] = time
        self._ready.update(dict.fromkeys(unit.writes, time))

    def for_layer(self, name: str) -> int:
        # A session makes its own constants. A layer gets those that need computing from the first one.
        computed = name in self._graph.static and self._graph.constant(name) is None
        return 1 if computed else self._ready.get(name, 0)

    def in_time(self, match: Match, name: str) -> bool:
        return self.for_layer(name) <= self.units[match]


def fuse_neighbours(graph: Graph, ours: Sequence[Ours]) -> None:
    """Add the gates and residuals that would not hold a layer back: waiting could cost a session."""
    times, claimed = _Times(graph, ours), {node for unit in ours for node in unit.nodes}
    for match in (unit for unit in ours if isinstance(unit, Match)):
        patterns.extend(graph, match, partial(times.in_time, match), claimed)
        claimed.update(match.nodes)


def stages(graph: Graph, ours: Sequence[Ours], constants: Collection[str]) -> list[Stage]:
    """`constants` are the values that the caller has at hand."""
    units = _Times(graph, ours).units
    result = [Stage() for _ in range(max(units.values(), default=0) // 2 + 1)]
    wanted = dict(graph.outputs)
    made_at = {name: time for unit, time in units.items() for name in unit.writes}
    for unit, time in units.items():
        if not isinstance(unit, Node):
            result[time // 2].layers.append(unit)
            wanted.update(dict.fromkeys(unit.reads))
        else:
            result[time // 2].nodes.append(unit)
            wanted.update({name: None for name in unit.reads if made_at.get(name, time) != time})
    for name in wanted:
        if name not in constants and name not in graph.inputs and (time := made_at.get(name, 1)) % 2:
            result[time // 2].exports.append(name)
    return result
