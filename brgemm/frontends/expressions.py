"""The language in which patterns of several nodes are declared, and its matcher. Operators have ONNX's names.

("Mul", "x", ("Sigmoid", "x"))    an operator and its operands. Add and Mul match in either order
"x"                               any value, but the same one throughout
0.5                               a constant
Named("weight", test)             a value that passes a test
AnyOf(first, second)              either, with the first preferred
"""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from brgemm.arrays import Array

TOLERANCE = 1e-5  # exporters write their constants to six digits or more


class Made(NamedTuple):
    """How a value is made."""

    op: str
    operands: Sequence[Any]
    nodes: Sequence[Any]  # the one that computes it, and any that only pass it on


class Edges(Protocol):
    """What the matcher asks of a framework's graph."""

    def made(self, value: Any) -> Made | None: ...

    def source(self, value: Any) -> Hashable:
        """Equal for values of which one is a copy of the other."""

    def scalar(self, value: Any) -> Array | None:
        """The number, if the value is a constant that changes no shape by broadcasting."""

    def is_enclosed(self, node: Any, nodes: Collection[Any]) -> bool:
        """Whether only `nodes` need the node's results."""


@dataclass(frozen=True)
class Named:
    name: str
    test: Callable[[Any, Any], bool]  # of the graph and the value


class AnyOf:
    def __init__(self, *choices: "Expression") -> None:
        self.choices = choices


Expression: TypeAlias = str | float | tuple[Any, ...] | Named | AnyOf


@dataclass(frozen=True)
class Match:
    values: dict[str, Any] = field(default_factory=dict)  # what each name in the expression stands for
    nodes: tuple[Any, ...] = ()  # each after those that it reads from


def match_at(
    graph: Edges, expression: Expression, value: Any, is_enclosed: Callable[..., bool] | None = None
) -> Match | None:
    """The preferred way in which this value is the expression, and nothing else needs the values inside.

    `is_enclosed` replaces the graph's test of that.
    """
    made = graph.made(value)
    if not made or len(made.nodes) > 1 or made.op not in _last_operators(expression):
        return None
    for match in _matches(graph, expression, value, Match()):
        if all((is_enclosed or graph.is_enclosed)(node, match.nodes) for node in match.nodes[:-1]):
            return match
    return None


@functools.cache
def _last_operators(expression: Any) -> frozenset[str]:
    if isinstance(expression, tuple):
        return frozenset(expression[:1])
    return frozenset().union(*map(_last_operators, expression.choices))


def _matches(graph: Edges, expression: Expression, value: Any, so_far: Match) -> Iterator[Match]:
    """Each way in which the value is this expression."""
    if isinstance(expression, AnyOf):
        for choice in expression.choices:
            yield from _matches(graph, choice, value, so_far)
    elif isinstance(expression, float):
        if is_number(graph.scalar(value), expression):
            yield so_far
    elif isinstance(expression, Named):
        if expression.test(graph, value):
            yield from _matches(graph, expression.name, value, so_far)
    elif isinstance(expression, str):
        if expression not in so_far.values:
            yield Match({**so_far.values, expression: value}, so_far.nodes)
        elif graph.source(so_far.values[expression]) == graph.source(value):
            yield so_far
    else:
        yield from _operator_matches(graph, expression, value, so_far)


def _operator_matches(
    graph: Edges, expression: tuple[Any, ...], value: Any, so_far: Match
) -> Iterator[Match]:
    op, *operands = expression
    made = graph.made(value)
    if not made or made.op != op or len(made.operands) != len(operands):
        return
    for order in (made.operands, made.operands[::-1]) if op in ("Add", "Mul") else (made.operands,):
        for match in _all_match(graph, operands, order, so_far):
            yield Match(match.values, tuple(dict.fromkeys([*match.nodes, *made.nodes])))


def _all_match(
    graph: Edges, expressions: Sequence[Expression], values: Sequence[Any], so_far: Match
) -> Iterator[Match]:
    if not expressions:
        yield so_far
        return
    for match in _matches(graph, expressions[0], values[0], so_far):
        yield from _all_match(graph, expressions[1:], values[1:], match)


def is_number(value: Array | None, number: float) -> bool:
    if value is None or value.dtype.kind not in "fi":
        return False
    rounded = value.dtype.kind == "f" and value == value.dtype.type(number)
    return bool(rounded) or math.isclose(float(value), number, rel_tol=TOLERANCE)
