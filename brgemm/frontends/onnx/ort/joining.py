"""Joins several cuts into one graph: they are the leaves of a tree of If nodes, and an input picks one.

A run must feed every input, and every branch must give every output. So the cuts' values take turns in a
few slots of each type, and a slot that a cut does not use holds an empty tensor.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from brgemm.arrays import Array
from brgemm.frontends.onnx.ort.cuts import Cut
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import INTERNAL

CHOICE = f"{INTERNAL}choice"
FIRST_OPSET = 11  # before it, the branches of an If may not differ in known shapes


class Ports(NamedTuple):
    """How to run a cut in its session."""

    inputs: Sequence[str]  # for its reads
    outputs: Sequence[str]  # for its writes
    fixed: Mapping[str, Array] = {}  # the feeds that are the same in every run


def can_join(graph: Graph, cut: Cut) -> bool:
    return graph.opset >= FIRST_OPSET and all(
        graph.dtype(name) is not None for name in cut.reads + cut.writes
    )


def join(graph: Graph, bodies: Mapping[Cut, onnx.GraphProto]) -> tuple[onnx.GraphProto, dict[Cut, Ports]]:
    """Each body has its cut's nodes. It is given its inputs and outputs here."""
    inputs = _Slots(graph, "in", [cut.reads for cut in bodies])
    outputs = _Slots(graph, "out", [cut.writes for cut in bodies])
    for cut, body in bodies.items():
        for slot, name in zip(inputs.of(cut.reads), cut.reads, strict=True):
            body.node.insert(0, helper.make_node("Identity", [slot], [name]))
        filled = dict(zip(outputs.of(cut.writes), cut.writes, strict=True))
        for slot, nothing in outputs.empty.items():
            name = filled.get(slot, f"{slot}/unused")
            if slot not in filled:
                body.node.append(_constant(name, nothing))
            body.output.append(_declare(name, nothing))

    tree = _tree(list(bodies.values()), first=0, slots=outputs.empty)
    tree.input.append(helper.make_tensor_value_info(CHOICE, onnx.TensorProto.FLOAT, []))
    tree.input.extend(_declare(slot, nothing) for slot, nothing in inputs.empty.items())
    result_of = {slot: value.name for slot, value in zip(outputs.empty, tree.output, strict=True)}
    return tree, {
        cut: Ports(
            inputs=inputs.of(cut.reads),
            outputs=[result_of[slot] for slot in outputs.of(cut.writes)],
            fixed={**inputs.empty, CHOICE: np.array(number, np.float32)},
        )
        for number, cut in enumerate(bodies)
    }


class _Slots:
    """Enough named places of each type for any one of these groups of values."""

    def __init__(self, graph: Graph, side: str, groups: Iterable[Sequence[str]]) -> None:
        self._graph, self._side = graph, side
        self.empty: dict[str, Array] = {
            slot: np.empty(0, graph.dtype(name))
            for names in groups
            for slot, name in zip(self.of(names), names, strict=True)
        }

    def of(self, names: Sequence[str]) -> list[str]:
        used = Counter[Any]()
        slots = []
        for dtype in map(self._graph.dtype, names):
            slots.append(f"{INTERNAL}{self._side}/{dtype}/{used[dtype]}")
            used[dtype] += 1
        return slots


def _tree(leaves: Sequence[onnx.GraphProto], first: int, slots: Mapping[str, Array]) -> onnx.GraphProto:
    """A graph that runs the leaf whose number is CHOICE. They are numbered from `first`."""
    if len(leaves) == 1:
        return leaves[0]
    half = len(leaves) // 2
    middle, is_lower = (f"{INTERNAL}{word}/{first + half}" for word in ("middle", "is_lower"))
    results = [_declare(f"{slot}/{first + half}", nothing) for slot, nothing in slots.items()]
    nodes = [
        _constant(middle, np.array(first + half, np.float32)),
        helper.make_node("Less", [CHOICE, middle], [is_lower]),
        helper.make_node(
            "If",
            [is_lower],
            [result.name for result in results],
            then_branch=_tree(leaves[:half], first, slots),
            else_branch=_tree(leaves[half:], first + half, slots),
        ),
    ]
    return helper.make_graph(nodes, middle, [], results)


def _declare(name: str, like: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), None)


def _constant(name: str, value: Array) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
