"""The ways in which graphs spell activations. A new spelling is one expression."""

import math
from typing import Any, NamedTuple

from brgemm.frontends.expressions import AnyOf, Edges, Expression, match_at
from brgemm.kernels.micro.activations import Activation

X = "x"
HARD_GATE = "HardGate"  # in an expression, the HardSigmoid of x / 6 + 1 / 2


def _gelu(odd: Expression) -> Expression:
    """x * (odd + 1) / 2, however it is bracketed."""
    cdf = ("Add", odd, 1.0)
    return AnyOf(*(("Mul", ("Mul", a, b), c) for a, b, c in ((X, cdf, 0.5), (X, 0.5, cdf), (cdf, 0.5, X))))


_ERF = ("Erf", AnyOf(("Div", X, math.sqrt(2)), ("Mul", X, math.sqrt(0.5))))
_CUBE = AnyOf(("Pow", X, 3.0), ("Mul", ("Mul", X, X), X))
_TANH = ("Tanh", ("Mul", ("Add", X, ("Mul", _CUBE, 0.044715)), math.sqrt(2 / math.pi)))

SPELLINGS: dict[str, Expression] = {
    "gelu": AnyOf(_gelu(_ERF), ("com.microsoft.Gelu", X)),
    "gelu_tanh": AnyOf(_gelu(_TANH), ("com.microsoft.FastGelu", X)),
    "silu": ("Mul", X, ("Sigmoid", X)),
    "hardswish": AnyOf(("HardSwish", X), ("Mul", X, (HARD_GATE, X))),
    "relu": ("Relu", X),
    "sigmoid": ("Sigmoid", X),
    "tanh": ("Tanh", X),
}


class Spelling(NamedTuple):
    """The nodes that apply an activation to the value `x`. The last gives the result."""

    x: Any
    activation: Activation
    nodes: list[Any]


def spelling_of(graph: Edges, value: Any) -> Spelling | None:
    """The activation whose result is this value."""
    for name, expression in SPELLINGS.items():
        if match := match_at(graph, expression, value):
            return Spelling(match.values[X], name, list(match.nodes))
    return None
