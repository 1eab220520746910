"""The one interpreter. It computes on arrays, and under a program's trace it records the same work.

On an in-order core, a call's Python can cost as much as a small kernel. So the values are kept in a list,
at places that are worked out beforehand, and a result takes the place of an operand that is dead.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from enum import Enum, auto
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from brgemm.errors import BrgemmError, ExecutionError, InvalidArgumentError
from brgemm.frontends.onnx.reading.node import INTERNAL

RUN_OPTIONS = f"{INTERNAL}run_options"  # the value that a cut or an If reads first


class Kind(Enum):
    """What a call does with a program's values."""

    KERNEL = auto()  # it calls operations, which a trace records
    VIEW = auto()  # it rearranges values and arrays alike
    SHAPE = auto()  # it reads nothing but shapes, and gives arrays
    PYTHON = auto()  # it needs arrays, so it runs between programs unless shapes and constants decide it


class Call(NamedTuple):
    """What runs need of a `Task`. It keeps no node, and so nothing of the model's message."""

    name: str  # empty if it runs other calls
    run: Callable[..., Any]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    kind: Kind = Kind.PYTHON
    frozen: tuple[str, ...] = ()
    counter: Callable[..., float] | None = None
    only: "Callable[[tuple[str, ...]], Sequence[Call]] | None" = None
    meaning: Hashable = None  # equal for calls that give the same for the same operands, if that is known


class Tally:
    """The multiply-adds of all runs so far, and their seconds."""

    def __init__(self) -> None:
        self.taken = 0.0
        self.left = 0.0
        self.complete = True  # every product that is left can be counted
        self.seconds = 0.0
        self.seconds_in_cuts = 0.0


def needed(calls: Sequence[Call], outputs: Collection[str]) -> list[Call]:
    """Those that the outputs depend on, in order, each doing no more than is wanted of it."""
    live = set(outputs)
    found = []
    for call in reversed(calls):
        if wanted := tuple(name for name in call.writes if name in live):
            for part in reversed(needed(call.only(wanted), wanted) if call.only else [call]):
                found.append(part)
                live.update(part.reads)
    return found[::-1]


def without_repeats(calls: Sequence[Call], constants: Mapping[str, Any]) -> Iterator[Call]:
    """Exporters make the same mask again in each layer. All would be held at once, ahead of a program."""
    first: dict[Hashable, str] = {}
    for call in calls:
        if call.meaning:
            fixed = {name: x for name in call.reads if (x := constants.get(name)) is not None and x.size == 1}
            operands = [
                (fixed[x].dtype, fixed[x].shape, fixed[x].tobytes()) if x in fixed else x for x in call.reads
            ]
            earlier = first.setdefault((call.meaning, *operands), call.writes[0])
            if earlier != call.writes[0]:
                yield Call(call.name, itemgetter(...), (earlier,), call.writes, Kind.VIEW)
                continue
        yield call


class _PlacedCall(NamedTuple):
    run: Callable[..., Any]
    pick: Callable[[list[Any]], Sequence[Any]]  # its operands, from the values
    place: int | slice  # of the result, or of several
    counter: Callable[..., float] | None
    cleared: tuple[int, ...]  # the places of values that are dead after it
    name: str


class Walk:
    """Runs calls in order. Like one of them, it takes the `reads`, and gives the one or the many `writes`."""

    def __init__(
        self,
        calls: Sequence[Call],
        reads: Sequence[str],
        writes: Sequence[str],
        constants: Mapping[str, Any],
        tally: Tally,
    ) -> None:
        live = set(writes)
        dead_after = []
        for call in reversed(calls):
            dead_after.append({*call.reads, *call.writes} - live)
            live.update(call.reads)
        fixed = sorted(live.difference(reads, *(call.writes for call in calls)))
        self._places = {name: place for place, name in enumerate([*reads, *fixed])}
        self._reads = len(reads)
        self._rest = [constants[name] if name else None for name in fixed]  # the values after the reads
        self._tally = tally
        self._calls = [self._placed(call, dead_after.pop()) for call in calls]
        self.gives_many = len(writes) > 1
        # NumPy must not warn of NaN. Saying so is not cheap, and a program has no need.
        self._is_quiet = not any(call.name for call in calls)
        self._results = itemgetter(*map(self._places.__getitem__, writes))

    def _placed(self, call: Call, dead: set[str]) -> _PlacedCall:
        """Also gives the call's results their places."""
        places = self._places
        pick = _picker([places[name] for name in call.reads])
        cleared = [places[name] for name in dead.intersection(call.reads)]
        place: int | slice
        if len(call.writes) == 1 and cleared:
            place = places[call.writes[0]] = cleared.pop()
        else:
            first = self._reads + len(self._rest)
            self._rest += [None] * len(call.writes)
            places.update((name, first + index) for index, name in enumerate(call.writes))
            place = first if len(call.writes) == 1 else slice(first, first + len(call.writes))
        cleared += [places[name] for name in dead.intersection(call.writes)]
        return _PlacedCall(call.run, pick, place, call.counter, tuple(cleared), call.name)

    def run(self, *given: Any) -> Any:
        if self._is_quiet:
            return self._run(given)
        with np.errstate(all="ignore"):
            return self._run(given)

    def _run(self, given: tuple[Any, ...]) -> Any:
        values = [*given, *self._rest]
        multiply_adds = 0.0
        try:
            for run, pick, result_place, count, cleared, name in self._calls:  # noqa: B007
                operands = pick(values)
                values[result_place] = result = run(*operands)
                if count:
                    multiply_adds += count(result, *operands)
                for place in cleared:
                    values[place] = None
        except (ValueError, IndexError, TypeError) as error:
            if not name:
                raise
            raise _explained(error, name) from error
        self._tally.taken += multiply_adds
        return self._results(values)


def _picker(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) < 2:  # for which itemgetter would give no sequence
        return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
    return itemgetter(*places)


def _explained(error: Exception, name: str) -> BrgemmError:
    """Of the kind that the node would give in ONNX Runtime."""
    kind = InvalidArgumentError if isinstance(error, InvalidArgumentError | IndexError) else ExecutionError
    return kind(f"node {name}: {error}")
