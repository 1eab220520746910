"""The tasks that some outputs need, and the loop that runs them.

On an in-order core, a task's Python can cost as much as a small kernel. So a run keeps its values in a
list, at places that are worked out beforehand, and a result takes the place of an operand that is dead.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from brgemm.errors import BrgemmError, ExecutionError, InvalidArgumentError
from brgemm.frontends.onnx.ort.cuts import Tally
from brgemm.frontends.onnx.patterns.tasks import Task
from brgemm.frontends.onnx.reading.node import INTERNAL

RUN_OPTIONS = f"{INTERNAL}run_options"  # the value that a cut reads first


class Call(NamedTuple):
    """What runs need of a task. It keeps no node, and so nothing of the model's message."""

    name: str
    run: Callable[..., Any]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    depth: float
    cheap: bool

    @classmethod
    def of(cls, task: Task) -> "Call":
        return cls(task.name, task.run, task.reads, task.writes, task.depth, task.cheap)


class _PlacedCall(NamedTuple):
    run: Callable[..., Any]
    operands: Callable[[list[Any]], Sequence[Any]]  # picks them from the values
    place: int | slice  # of the result, or of several
    depth: float
    cleared: tuple[int, ...]  # the places of values that are dead after it


class Runner:
    """`constants` has each one that a call or the caller reads, and None for the name ""."""

    def __init__(
        self, calls: Sequence[Call], outputs: Sequence[str], constants: Mapping[str, Any], tally: Tally
    ) -> None:
        live, needed = set(outputs), []
        for call in reversed(calls):
            if not live.isdisjoint(call.writes):
                needed.append((call, {*call.reads, *call.writes} - live))
                live.update(call.reads)
        needed.reverse()
        given = live.difference(name for call, _ in needed for name in call.writes)
        places = {name: place for place, name in enumerate([RUN_OPTIONS, *sorted(given - {RUN_OPTIONS})])}
        self._start = [constants.get(name) for name in places]
        self._feeds = [(name, place) for name, place in places.items() if place and name not in constants]
        self._tally, self._calls = tally, [call for call, _ in needed]
        self._placed_calls = [self._place(call, dead - given, places) for call, dead in needed]
        self._outputs = _picker([places[name] for name in outputs])

    def _place(self, call: Call, dead: set[str], places: dict[str, int]) -> _PlacedCall:
        """Also gives the call's results their places."""
        operands = _picker([places[name] for name in call.reads])
        cleared = [places[name] for name in dead.intersection(call.reads)]
        place: int | slice
        if len(call.writes) == 1 and cleared:
            place = places[call.writes[0]] = cleared.pop()
        else:
            first = len(self._start)
            self._start += [None] * len(call.writes)
            places.update((name, first + index) for index, name in enumerate(call.writes))
            place = first if len(call.writes) == 1 else slice(first, len(self._start))
        cleared += [places[name] for name in dead.intersection(call.writes)]
        return _PlacedCall(call.run, operands, place, call.depth, tuple(cleared))

    def run(self, feeds: Mapping[str, Any], options: Any) -> Sequence[Any]:
        values, multiply_adds = self._start.copy(), 0.0
        values[0] = options
        for name, place in self._feeds:
            values[place] = feeds[name]
        calls = self._placed_calls if options is None else _until_terminated(self._placed_calls, options)
        try:
            with np.errstate(all="ignore"):
                for placed in calls:
                    run, operands, result_place, depth, cleared = placed
                    values[result_place] = result = run(*operands(values))
                    if depth:
                        multiply_adds += result.size * depth
                    for place in cleared:
                        values[place] = None
        except (ValueError, IndexError, TypeError) as error:
            raise _explained(error, self._calls[self._placed_calls.index(placed)]) from error
        self._tally.taken += multiply_adds
        return self._outputs(values)


def _picker(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) == 1:  # for which itemgetter would give no sequence
        return itemgetter(slice(places[0], places[0] + 1))
    return itemgetter(*places)


def _until_terminated(placed_calls: Sequence[_PlacedCall], options: Any) -> Iterator[_PlacedCall]:
    for placed in placed_calls:
        if options.terminate:
            raise ExecutionError("the run was stopped by run_options.terminate")
        yield placed


def _explained(error: Exception, call: Call) -> BrgemmError:
    """Of the kind that the node would give in ONNX Runtime."""
    kind = ExecutionError if call.cheap and not isinstance(error, IndexError) else InvalidArgumentError
    return kind(f"node {call.name}: {error}")
