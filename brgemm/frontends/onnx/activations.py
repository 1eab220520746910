"""The ways in which graphs spell activations. A new spelling is one expression."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from brgemm.errors import InvalidArgumentError
from brgemm.frontends.onnx.graph import Graph, Node
from brgemm.kernels.activations import Activation, Clamp, LeakyRelu

# X, a constant, or an operator and its operands. Add and Mul match in either order.
Expression: TypeAlias = str | float | tuple[Any, ...]
X = "x"
TOLERANCE = 1e-5  # exporters write their constants to six digits or more


def _gelus(odd: Expression) -> list[Expression]:
    """x * (odd + 1) / 2, however it is bracketed."""
    cdf = ("Add", odd, 1.0)
    return [("Mul", ("Mul", a, b), c) for a, b, c in ((X, cdf, 0.5), (X, 0.5, cdf), (cdf, 0.5, X))]


def _tanh_of(cube: Expression) -> Expression:
    return "Tanh", ("Mul", ("Add", X, ("Mul", cube, 0.044715)), math.sqrt(2 / math.pi))


SPELLINGS: dict[str, list[Expression]] = {
    "gelu": [
        *_gelus(("Erf", ("Div", X, math.sqrt(2)))),
        *_gelus(("Erf", ("Mul", X, math.sqrt(0.5)))),
        ("com.microsoft.Gelu", X),
    ],
    "gelu_tanh": [
        *_gelus(_tanh_of(("Pow", X, 3.0))),
        *_gelus(_tanh_of(("Mul", ("Mul", X, X), X))),
        ("com.microsoft.FastGelu", X),
    ],
    "silu": [("Mul", X, ("Sigmoid", X))],
    "relu": [("Relu", X)],
    "sigmoid": [("Sigmoid", X)],
    "tanh": [("Tanh", X)],
}


def _operators(expression: Expression) -> list[str]:
    if not isinstance(expression, tuple):
        return []
    return [expression[0], *(op for part in expression[1:] for op in _operators(part))]


_USED = [_operators(expression) for group in SPELLINGS.values() for expression in group]
OPERATORS, LONGEST = {op for ops in _USED for op in ops}, max(map(len, _USED))


def following(graph: Graph, x: str, dtype: np.dtype[Any]) -> tuple[Activation, list[Node]] | None:
    """The activation that alone reads `x`, and its nodes, of which the last gives the result."""
    node = graph.only_reader(x)
    if node and node.input(0) == x and (activation := _with_parameters(graph, node, dtype)):
        return activation, [node]
    for last in _downstream(graph, x):
        for name, expressions in SPELLINGS.items():
            for expression in expressions:
                nodes = _match(graph, expression, last.writes[0], x)
                if nodes and all(graph.private(v, nodes) for v in (x, *(n.writes[0] for n in nodes[:-1]))):
                    return name, nodes
    return None


def _with_parameters(graph: Graph, node: Node, dtype: np.dtype[Any]) -> Activation:
    try:
        if node.op == "Gelu":
            return {b"none": "gelu", b"tanh": "gelu_tanh"}.get(node.attribute("approximate", b"none"))
        if node.op == "Swish":
            return "silu" if node.attribute("alpha", 1) == 1 else None
        if node.op == "LeakyRelu":
            return LeakyRelu(node.attribute("alpha", 0.01))
        if node.op == "Clip":
            most = np.finfo(dtype).max
            lo, hi = (
                graph.scalar(node.input(index)) if node.input(index) else node.attribute(name, default)
                for index, name, default in ((1, "min", -most), (2, "max", most))
            )
            return None if lo is None or hi is None else Clamp(float(lo), float(hi))
    except InvalidArgumentError:
        pass  # NaN, or crossed bounds: ONNX Runtime has its own answer
    return None


def _downstream(graph: Graph, x: str) -> Iterator[Node]:
    """The nodes that could end an activation of `x`."""
    names = [x]
    for _ in range(LONGEST):
        nodes = dict.fromkeys(n for name in names for n in graph.readers[name] if n.op in OPERATORS)
        yield from nodes
        names = [node.writes[0] for node in nodes]


def _match(graph: Graph, expression: Expression, name: str, x: str) -> list[Node] | None:
    """The nodes that compute the value `name` as this expression of `x`, if any do."""
    if isinstance(expression, str):
        return [] if name == x else None
    if isinstance(expression, float):
        value = graph.scalar(name)
        if value is None or value.dtype.kind not in "fi":
            return None
        rounded = value.dtype.kind == "f" and value == value.dtype.type(expression)
        return [] if rounded or math.isclose(float(value), expression, rel_tol=TOLERANCE) else None
    op, *operands = expression
    node = graph.writer.get(name)
    if not node or node.op != op or len(node.inputs) != len(operands):
        return None
    for inputs in (node.inputs, node.inputs[::-1]) if op in ("Add", "Mul") else (node.inputs,):
        parts = [_match(graph, *pair, x) for pair in zip(operands, inputs, strict=True)]
        if None not in parts:
            return [*dict.fromkeys(inner for part in parts for inner in part or ()), node]
    return None
