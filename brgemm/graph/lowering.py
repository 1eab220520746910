"""From a graph to steps: where each value lies, and the job that writes it there.

Views become strides. A node writes where a later reshape, concatenation or result wants its elements, if its
driver can; a copy is the last resort.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from brgemm import arrays, strides
from brgemm.graph import views
from brgemm.graph.checking import COPIES, AnyOperation, Bound, Checked, Shared, literal
from brgemm.graph.memory import Lifetime, plan_arena
from brgemm.graph.tracing import Graph, Node
from brgemm.graph.values import Value
from brgemm.graph.views import Buffer, Place
from brgemm.isa.capabilities import FLOATS
from brgemm.primitives.common.operation import EMPTY
from brgemm.primitives.common.options import Options
from brgemm.primitives.rows.copy import Copy
from brgemm.runtime.sequence import ARENA, FIRST_ARRAY
from brgemm.strides import Sizes


@dataclass(slots=True)
class Step:
    operation: AnyOperation
    given: list[Any]  # with places for arrays. The first is the result's
    checked: Checked
    bound: Bound
    node: Node | None  # None for a copy that the layout needs


def lower(graph: Graph, argument_strides: Sequence[Sizes], options: Options) -> tuple[list[Step], int]:
    """The steps, and the bytes of their arena. `options` are those of any copies."""
    lowering = _Lowering(graph, argument_strides, options)
    for node in graph.nodes:
        lowering.add(node)

    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, step in enumerate(lowering.steps):
        for place in step.given:
            if isinstance(place, Place) and place.buffer.size:
                first.setdefault(place.buffer, index)
                last[place.buffer] = index
    offsets, total = plan_arena([Lifetime(x.size, first[x], last[x]) for x in first])
    for buffer, offset in zip(first, offsets, strict=True):
        buffer.offset = offset
    return lowering.steps, total


def _fresh(shape: Sizes, dtype: np.dtype[Any], order: Sizes | None = None) -> Place:
    buffer = Buffer(ARENA, math.prod(shape) * dtype.itemsize)
    return Place(buffer, 0, shape, strides.dense(shape, dtype.itemsize, order), dtype)


class _Lowering:
    def __init__(self, graph: Graph, argument_strides: Sequence[Sizes], options: Options) -> None:
        self.steps: list[Step] = []
        self._options = options
        self._checked = Shared(Checked)
        self._places = {
            value: Place(Buffer(array), 0, array.shape, array.strides, array.dtype)
            for value, array in graph.constants.items()
        }
        given_strides = dict(zip(graph.arguments, argument_strides, strict=True))
        for number, value in enumerate([*graph.written, *graph.arguments, graph.positions], FIRST_ARRAY):
            steps = given_strides.get(value) or strides.dense(value.shape, value.dtype.itemsize)
            self._places[value] = Place(Buffer(number), 0, value.shape, steps, value.dtype)
        moves = (node for node in reversed(graph.nodes) if _is_move(node))
        self._destinations: dict[Value, Value] = {node.given[1]: node.result for node in moves}

    def add(self, node: Node) -> None:
        out, *inputs = node.given
        given: list[Any] = [None, *[self._place(x) if isinstance(x, Value) else x for x in inputs]]
        if out is not None:
            given[0] = self._destination(out, given[1]) if _is_move(node) else self._place(out)
            if _is_move(node) and _coincide(given[0], given[1]):
                return
        self._places[node.result] = self._add_step(node.operation, given, node)

    def _place(self, value: Value) -> Place:
        place = self._places.get(value)
        if place is None:
            assert value.parent is not None
            assert value.view is not None
            parent = self._place(value.parent)
            place = value.view.apply(parent)
            if place is None:
                place = value.view.apply(self._copy(parent, parent.dtype, _order_for(parent, value.shape)))
            assert place is not None
            self._places[value] = place
        return place

    def _destination(self, value: Value, part: Place) -> Place:
        """Of a result, or of a slice of a concatenation, which lies as the first part to arrive does."""
        whole = value.root
        if whole not in self._places:
            axes = zip(whole.shape, part.shape, part.strides, strict=True)
            telling = all(size > 1 and stride for full, size, stride in axes if full > 1)
            usual = _fresh(whole.shape, whole.dtype, strides.order_of(part.strides) if telling else None)
            self._places[whole] = self._home(whole, usual) or usual
        return self._place(value)

    def _home(self, value: Value, usual: Place) -> Place | None:
        """Where the value would save a copy, if that is not its `usual` place."""
        if value in self._destinations:
            return self._destination(self._destinations[value], usual)
        for child in value.views:
            assert child.view is not None
            seen = child.view.apply(usual)
            if seen is None:
                seen = child.view.apply(_fresh(value.shape, value.dtype, _order_for(usual, child.shape)))
                assert seen is not None
                home: Place | None = self._home(child, seen) or seen
            else:
                home = self._home(child, seen)
            if home and (home := child.view.undo(home, value.shape)):
                return home
        return None

    def _copy(self, place: Place, dtype: np.dtype[Any], order: Sizes | None = None) -> Place:
        out_dtype = None if dtype == place.dtype else arrays.type_name(dtype)
        operation = Copy(replace(self._options, out_dtype=out_dtype))
        return self._add_step(operation, [_fresh(place.shape, dtype, order), place], None)

    def _add_step(self, operation: AnyOperation, given: list[Any], node: Node | None) -> Place:
        """Gives the result's place."""
        checked = self._check(operation, given)
        if (
            checked.copied
            and not checked.from_values
            and given[0] is None
            and node
            and operation.has_epilogue
        ):
            checked = self._try_home(operation, given, node.result, checked)
        if checked.copied and not checked.from_values and not isinstance(operation, Copy):
            for position in checked.copied:
                given[position] = self._made_readable(operation, given, position, checked)
            checked = self._check(operation, given)
        call = checked.call
        if given[0] is None:
            assert node is not None
            given[0] = self._result_place(node.result, checked)
        bound = checked.bind(given[0].strides) or Bound(COPIES if call.multiply_adds else EMPTY)
        if 0 not in call.shape:
            self.steps.append(Step(operation, given, checked, bound, node))
        place: Place = given[0]
        return place

    def _try_home(self, operation: AnyOperation, given: list[Any], value: Value, checked: Checked) -> Checked:
        """A residual may lie as the result is wanted, though not as src does. Then neither is copied."""
        if home := self._home(value, _fresh(value.shape, value.dtype, checked.call.order)):
            there = self._check(operation, [home, *given[1:]])
            if not there.copied and there.bind(home.strides):
                given[0] = home
                return there
        return checked

    def _result_place(self, value: Value, checked: Checked) -> Place:
        call = checked.call
        buffer = Buffer(ARENA, math.prod(call.shape) * call.dtype.itemsize)
        usual = Place(buffer, 0, call.shape, checked.best_strides, call.dtype)
        if (home := self._home(value, usual)) and checked.bind(home.strides):
            return home
        return usual if checked.bind(usual.strides) else _fresh(call.shape, call.dtype, call.order)

    def _check(self, operation: AnyOperation, given: list[Any]) -> Checked:
        keys = [x if x is None else _signature(x) if type(x) is Place else literal(x) for x in given]
        return self._checked.get(operation, given, keys)

    def _made_readable(
        self, operation: AnyOperation, given: list[Any], position: int, checked: Checked
    ) -> Place:
        """A native copy of an input, in place of the one that the checks would make on each call."""
        place = given[position]
        dtype = checked.call.inputs[position - 1].dtype
        if not {arrays.type_name(dtype), arrays.type_name(place.dtype)} <= {*FLOATS, "float64"}:
            dtype = place.dtype.newbyteorder("=")
        free = operation.sides((*given[:position], *[None] * (len(given) - position)))
        if position in (free.get("mul"), free.get("add")):
            whole = views.broadcast(place.shape, checked.call.shape).apply(place)
            return self._copy(whole, dtype, checked.call.order)
        return self._copy(place, dtype)


def _order_for(place: Place, shape: Sizes) -> Sizes | None:
    """Of a copy that is to be given this shape. A shuffle of images' channels leaves them last."""
    sizes, steps = place.shape, place.strides
    is_shuffle = len(sizes) == 5 and shape == (sizes[0], sizes[1] * sizes[2], *sizes[3:])
    return (0, 3, 4, 1, 2) if is_shuffle and 0 < min(steps[1:3]) < steps[4] else None


def _signature(place: Place) -> Hashable:
    base = place.buffer.base
    return place.shape, place.strides, place.dtype, isinstance(base, int) or base.flags.aligned


def _is_move(node: Node) -> bool:
    """Whether it copies to a result or into a concatenation."""
    return type(node.operation) is Copy and node.given[0] is not None


def _coincide(first: Place, second: Place) -> bool:
    axes = zip(first.shape, first.strides, second.strides, strict=True)
    same_start = first.buffer is second.buffer and first.offset == second.offset
    return same_start and all(size == 1 or one == other for size, one, other in axes)
