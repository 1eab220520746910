"""Exporters compute the operand of each Reshape with half a dozen nodes. Here they become one look-up.

Look-ups with the same arithmetic share their results, so a new shape is worked out once for all layers.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from brgemm.frontends.onnx.patterns.tasks import Task
from brgemm.frontends.onnx.reading.graph import Graph, ancestors
from brgemm.frontends.onnx.reading.wire import LARGE
from brgemm.frontends.onnx.walk import Kind
from brgemm.tables import remember

MOST_RESULTS = 4  # of one piece of arithmetic. Some are whole masks


def remembered(graph: Graph, tasks: Sequence[Task]) -> list[Task]:
    """With each value that follows from shapes alone read straight from the tensors that have them.

    The tasks between stay in the list, and run only if something else still reads them.
    """
    writer: dict[str, Task] = {}
    for task in tasks:
        name = task.writes[0]
        if task.cheap and len(task.writes) == 1 and name in graph.sizes and graph.is_near(name):
            from_here = all(not x or x in writer or graph.constant(x) is not None for x in task.reads)
            if from_here or task.kind is Kind.SHAPE:
                writer[name] = task
    inner = set(writer.values())
    wanted = {*graph.outputs, *(name for task in tasks if task not in inner for name in task.reads)}
    memories: dict[Hashable, dict[Hashable, Any]] = {}
    return [
        _look_up(graph, task, writer, memories) if task in inner and task.writes[0] in wanted else task
        for task in tasks
    ]


def _look_up(
    graph: Graph, last: Task, writer: dict[str, Task], memories: dict[Hashable, dict[Hashable, Any]]
) -> Task:
    chain = ancestors(last.writes, writer)
    wanted = last.writes[0]
    outside = dict.fromkeys(name for link in chain for name in link.reads if name not in writer)
    constants = {name: graph.constant(name) for name in outside if not name or name in graph.static}
    measured = tuple(name for name in outside if name not in constants)
    recipe = [(link.run, link.reads, link.writes[0]) for link in chain]

    # The arithmetic, with no names in it.
    roles: dict[str, Hashable] = {
        name: place for place, name in enumerate([*measured, *(x for *_, x in recipe)])
    }
    for name, x in constants.items():
        roles[name] = name if x is None or x.nbytes >= LARGE else (x.dtype, x.shape, x.tobytes())
    nodes = [link.nodes[0] for link in chain]
    arithmetic = [
        (x.op, str(x.proto.attribute), *(roles.get(name, name) for name in x.inputs)) for x in nodes
    ]
    memory = memories.setdefault(tuple(arithmetic), {})

    def run(*tensors: Any) -> Any:
        shapes = tensors[0].shape if len(tensors) == 1 else tuple([x.shape for x in tensors])
        if (result := memory.get(shapes)) is None:
            values: dict[str, Any] = {**constants, **dict(zip(measured, tensors, strict=True))}
            for function, names, name in recipe:
                values[name] = function(*map(values.__getitem__, names))
            result = remember(memory, shapes, values[wanted].view(), MOST_RESULTS)  # a caller gets a copy
        return result

    return Task(last.nodes, measured, last.writes, run, kind=Kind.SHAPE, cheap=True)
