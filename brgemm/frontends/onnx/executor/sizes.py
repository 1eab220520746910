"""Exporters compute the operand of each Reshape with half a dozen nodes. Here they become one look-up."""

from collections.abc import Sequence
from typing import Any

from brgemm.arrays import Array
from brgemm.frontends.onnx.patterns.tasks import Task
from brgemm.frontends.onnx.reading.graph import Graph, ancestors


def remembered(graph: Graph, tasks: Sequence[Task]) -> list[Task]:
    """With each value that follows from shapes alone read straight from the tensors that have them.

    The tasks between stay in the list, and run only if something else still reads them.
    """
    writer: dict[str, Task] = {}
    for task in tasks:
        if (
            task.cheap
            and len(task.writes) == 1
            and task.writes[0] in graph.sizes
            and graph.is_near(task.writes[0])
        ):
            from_here = all(
                not name or name in writer or graph.constant(name) is not None for name in task.reads
            )
            if from_here or task.nodes[0].op == "Shape":
                writer[task.writes[0]] = task
    inner = set(writer.values())
    wanted = {*graph.outputs, *(name for task in tasks if task not in inner for name in task.reads)}
    return [
        _look_up(graph, task, writer) if task in inner and task.writes[0] in wanted else task
        for task in tasks
    ]


def _look_up(graph: Graph, last: Task, writer: dict[str, Task]) -> Task:
    """It remembers one result, since most runs have the shapes of the one before."""
    chain = ancestors(last.writes, writer)
    outside = dict.fromkeys(name for link in chain for name in link.reads if name not in writer)
    constants = {name: graph.constant(name) for name in outside if not name or name in graph.static}
    measured, wanted = tuple(name for name in outside if name not in constants), last.writes[0]
    recipe = [(link.run, link.reads, link.writes[0]) for link in chain]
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

    return Task(last.nodes, measured, last.writes, run, cheap=True)
