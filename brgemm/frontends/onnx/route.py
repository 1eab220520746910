"""The steps that some outputs need, and the loop that runs them.

On an in-order core, a step's Python can cost as much as a small kernel. So a run keeps its values in a
list, at places that are worked out beforehand, and a result takes the place of an operand that is dead.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from brgemm.errors import BrgemmError, ExecutionError, InvalidArgumentError
from brgemm.frontends.onnx.remainder import RUN_OPTIONS
from brgemm.frontends.onnx.steps import Step, Tally


class Task(NamedTuple):
    """What runs need of a step. It keeps no node, and so nothing of the model's message."""

    name: str
    run: Callable[..., Any]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    depth: float
    counter: Callable[..., float] | None
    is_glue: bool

    @classmethod
    def of(cls, step: Step) -> "Task":
        return cls(step.name, step.run, step.reads, step.writes, step.depth, step.count, step.cheap)


class _Stop(NamedTuple):
    run: Callable[..., Any]
    operands: Callable[[list[Any]], Sequence[Any]]  # picks them from the values
    place: int | slice  # of the result, or of several
    depth: float
    cleared: tuple[int, ...]  # the places of values that are dead after it


class Route:
    """`constants` has each one that a task or the caller reads, and None for the name ""."""

    def __init__(
        self, tasks: Sequence[Task], outputs: Sequence[str], constants: Mapping[str, Any], tally: Tally
    ) -> None:
        live, needed = set(outputs), []
        for task in reversed(tasks):
            if not live.isdisjoint(task.writes):
                needed.append((task, {*task.reads, *task.writes} - live))
                live.update(task.reads)
        needed.reverse()
        given = live.difference(name for task, _ in needed for name in task.writes)
        places = {name: place for place, name in enumerate([RUN_OPTIONS, *sorted(given - {RUN_OPTIONS})])}
        self._start = [constants.get(name) for name in places]
        self._feeds = [(name, place) for name, place in places.items() if place and name not in constants]
        self._tally, self._tasks = tally, [task for task, _ in needed]
        self._stops = [self._stop(task, dead - given, places) for task, dead in needed]
        self._outputs = _picker([places[name] for name in outputs])

    def _stop(self, task: Task, dead: set[str], places: dict[str, int]) -> _Stop:
        """Also gives the task's results their places."""
        operands = _picker([places[name] for name in task.reads])
        cleared = [places[name] for name in dead.intersection(task.reads)]
        place: int | slice
        if len(task.writes) == 1 and cleared:
            place = places[task.writes[0]] = cleared.pop()
        else:
            first = len(self._start)
            self._start += [None] * len(task.writes)
            places.update((name, first + index) for index, name in enumerate(task.writes))
            place = first if len(task.writes) == 1 else slice(first, len(self._start))
        cleared += [places[name] for name in dead.intersection(task.writes)]
        return _Stop(_counting(task, self._tally), operands, place, task.depth, tuple(cleared))

    def run(self, feeds: Mapping[str, Any], options: Any) -> Sequence[Any]:
        values, multiply_adds = self._start.copy(), 0.0
        values[0] = options
        for name, place in self._feeds:
            values[place] = feeds[name]
        stops = self._stops if options is None else _until_terminated(self._stops, options)
        try:
            with np.errstate(all="ignore"):
                for stop in stops:
                    run, operands, result_place, depth, cleared = stop
                    values[result_place] = result = run(*operands(values))
                    if depth:
                        multiply_adds += result.size * depth
                    for place in cleared:
                        values[place] = None
        except (ValueError, IndexError, TypeError) as error:
            raise _explained(error, self._tasks[self._stops.index(stop)]) from error
        self._tally.taken += multiply_adds
        return self._outputs(values)


def _picker(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) == 1:  # for which itemgetter would give no sequence
        return itemgetter(slice(places[0], places[0] + 1))
    return itemgetter(*places)


def _counting(task: Task, tally: Tally) -> Callable[..., Any]:
    """The task's `run`, which adds to the tally if a depth does not describe its work."""
    run, count = task.run, task.counter
    if count is None:
        return run

    def ours(*operands: Any) -> Any:
        result = run(*operands)
        tally.taken += count(result, *operands)
        return result

    def in_session(*operands: Any) -> Any:
        result = run(*operands)
        tally.left += count(result)
        return result

    return in_session if RUN_OPTIONS in task.reads else ours


def _until_terminated(stops: Sequence[_Stop], options: Any) -> Iterator[_Stop]:
    for stop in stops:
        if options.terminate:
            raise ExecutionError("the run was stopped by run_options.terminate")
        yield stop


def _explained(error: Exception, task: Task) -> BrgemmError:
    """Of the kind that the node would give in ONNX Runtime."""
    kind = ExecutionError if task.is_glue and not isinstance(error, IndexError) else InvalidArgumentError
    return kind(f"node {task.name}: {error}")
