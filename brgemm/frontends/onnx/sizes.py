"""Exporters compute the operand of each Reshape with half a dozen nodes. Here they become one look-up."""

from collections.abc import Sequence
from typing import Any

from brgemm.arrays import Array
from brgemm.frontends.onnx.graph import Graph, ancestors
from brgemm.frontends.onnx.steps import Step


def remembered(graph: Graph, steps: Sequence[Step]) -> list[Step]:
    """With each value that follows from shapes alone read straight from the tensors that have them.

    The steps between stay in the list, and run only if something else still reads them.
    """
    writer: dict[str, Step] = {}
    for step in steps:
        if step.cheap and len(step.writes) == 1 and step.writes[0] in graph.sizes:
            from_here = all(
                not name or name in writer or graph.constant(name) is not None for name in step.reads
            )
            if from_here or step.nodes[0].op == "Shape":
                writer[step.writes[0]] = step
    inner = set(writer.values())
    wanted = {*graph.outputs, *(name for step in steps if step not in inner for name in step.reads)}
    return [
        _look_up(graph, step, writer) if step in inner and step.writes[0] in wanted else step
        for step in steps
    ]


def _look_up(graph: Graph, last: Step, writer: dict[str, Step]) -> Step:
    """It remembers one result, since most runs have the shapes of the one before."""
    parts = ancestors(last.writes, writer)
    outside = dict.fromkeys(name for part in parts for name in part.reads if name not in writer)
    constants = {name: graph.constant(name) for name in outside if not name or name in graph.static}
    measured, wanted = tuple(name for name in outside if name not in constants), last.writes[0]
    recipe = [(part.run, part.reads, part.writes[0]) for part in parts]
    memory: tuple[Any, Any] = None, None

    def run(*tensors: Array) -> Any:
        nonlocal memory
        shapes = tensors[0].shape if len(tensors) == 1 else [x.shape for x in tensors]
        known, result = memory
        if shapes != known:
            values: dict[str, Any] = {**constants, **dict(zip(measured, tensors, strict=True))}
            for function, names, name in recipe:
                values[name] = function(*map(values.__getitem__, names))
            result = values[wanted].view()  # so that a caller gets a copy
            memory = shapes, result
        return result

    return Step(last.nodes, measured, last.writes, run, cheap=True)
