"""The language in which patterns of several nodes are declared, and its matcher.

    ("Mul", "x", ("Sigmoid", "x"))    an operator and its operands. Add and Mul match in either order
    "x"                               any value, but the same one throughout
    0.5                               a constant
    Named("weight", test)             a value that passes a test
    AnyOf(first, second)              either, with the first preferred

Identity nodes, and Casts that change nothing, may stand anywhere.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from brgemm.frontends.onnx.reading.graph import NEAR, Graph
from brgemm.frontends.onnx.reading.node import Node

TOLERANCE = 1e-5  # exporters write their constants to six digits or more
ROW_MEAN = "RowMean"  # stands for a ReduceMean that keeps the last axis, with a size of 1


@dataclass(frozen=True)
class Named:
    name: str
    test: Callable[[Graph, str], bool]


class AnyOf:
    def __init__(self, *choices: "Expression") -> None:
        self.choices = choices


Expression: TypeAlias = str | float | tuple[Any, ...] | Named | AnyOf


@dataclass(frozen=True)
class Match:
    values: dict[str, str] = field(default_factory=dict)  # what each name in the expression stands for
    nodes: tuple[Node, ...] = ()  # each after those that it reads from

    def node(self, *operators: str) -> Node:
        """The first that is one of these."""
        return next(node for node in self.nodes if node.op in operators)


def is_scalar(graph: Graph, name: str) -> bool:
    return graph.scalar(name) is not None


def match_at(graph: Graph, expression: Expression, last: Node) -> Match | None:
    """The preferred match that ends with this node, and whose inner values nothing else needs."""
    if last.op not in _last_operators(expression) or len(last.writes) != 1:
        return None
    for match in _matches(graph, expression, last.writes[0], Match()):
        inner = (name for node in match.nodes[:-1] for name in node.writes)
        if all(graph.private(name, match.nodes) for name in inner):
            return match
    return None


@functools.cache
def _last_operators(expression: Any) -> frozenset[str]:
    if isinstance(expression, tuple):
        return frozenset(expression[:1])
    return frozenset().union(*map(_last_operators, expression.choices))


def _matches(graph: Graph, expression: Expression, name: str, so_far: Match) -> Iterator[Match]:
    """Each way in which the value `name` is this expression."""
    if isinstance(expression, AnyOf):
        for choice in expression.choices:
            yield from _matches(graph, choice, name, so_far)
    elif isinstance(expression, float):
        if _is_number(graph, name, expression):
            yield so_far
    elif isinstance(expression, Named):
        if expression.test(graph, name):
            yield from _matches(graph, expression.name, name, so_far)
    elif isinstance(expression, str):
        if expression not in so_far.values:
            yield Match({**so_far.values, expression: name}, so_far.nodes)
        elif _source(graph, so_far.values[expression])[0] == _source(graph, name)[0]:
            yield so_far
    else:
        yield from _operator_matches(graph, expression, name, so_far)


def _operator_matches(graph: Graph, expression: tuple[Any, ...], name: str, so_far: Match) -> Iterator[Match]:
    op, *operands = expression
    name, idle = _source(graph, name)
    if not (node := graph.writer.get(name)):
        return
    node_op, inputs = (ROW_MEAN, node.inputs[:1]) if _is_row_mean(graph, node) else (node.op, node.inputs)
    if node_op != op or len(inputs) != len(operands):
        return
    for order in (inputs, inputs[::-1]) if op in ("Add", "Mul") else (inputs,):
        for match in _all_match(graph, operands, order, so_far):
            yield Match(match.values, tuple(dict.fromkeys([*match.nodes, node, *idle])))


def _all_match(
    graph: Graph, expressions: Sequence[Expression], names: Sequence[str], so_far: Match
) -> Iterator[Match]:
    if not expressions:
        yield so_far
        return
    for match in _matches(graph, expressions[0], names[0], so_far):
        yield from _all_match(graph, expressions[1:], names[1:], match)


def _source(graph: Graph, name: str) -> tuple[str, list[Node]]:
    """The value that this one is a copy of, and the nodes between them."""
    idle: list[Node] = []
    while len(idle) < NEAR and (node := graph.writer.get(name)) and graph.does_nothing(node):
        idle.append(node)
        name = node.input(0)
    return name, idle[::-1]


def _is_number(graph: Graph, name: str, number: float) -> bool:
    value = graph.scalar(name)
    if value is None or value.dtype.kind not in "fi":
        return False
    rounded = value.dtype.kind == "f" and value == value.dtype.type(number)
    return bool(rounded) or math.isclose(float(value), number, rel_tol=TOLERANCE)


def _is_row_mean(graph: Graph, node: Node) -> bool:
    if node.op != "ReduceMean" or not node.attribute("keepdims", 1):
        return False
    given = graph.constant(node.input(1))
    axes = node.attribute("axes") if given is None else given.tolist()
    return axes in ([-1], [len(graph.shape(node.input(0))) - 1])
