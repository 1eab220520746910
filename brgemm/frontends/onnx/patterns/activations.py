"""The ways in which graphs spell activations. A new spelling is one expression."""

import math
from typing import Any

import numpy as np

from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.frontends.onnx.patterns.expressions import AnyOf, Expression, match_at
from brgemm.frontends.onnx.patterns.tasks import Spelling
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.kernels.micro.activations import Activation, Clamp, LeakyRelu

X = "x"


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
    "relu": ("Relu", X),
    "sigmoid": ("Sigmoid", X),
    "tanh": ("Tanh", X),
}
WITH_BIAS = {"com.microsoft.BiasGelu": "gelu", "com.microsoft.FastGelu": "gelu_tanh"}  # of x + bias


def ending_at(graph: Graph, last: Node) -> Spelling | None:
    """The activation whose result this node gives."""
    if activation := _with_parameters(graph, last):
        return Spelling(last.input(0), activation, [last])
    for name, expression in SPELLINGS.items():
        if match := match_at(graph, expression, last):
            return Spelling(match.values[X], name, list(match.nodes))
    return None


def _with_parameters(graph: Graph, node: Node) -> Activation:
    match node.op:
        case "Gelu":
            return {"none": "gelu", "tanh": "gelu_tanh"}.get(node.attribute("approximate", "none"))
        case "Swish":
            return "silu" if node.attribute("alpha", 1) == 1 else None
        case "com.microsoft.QuickGelu":
            return "silu" if node.attribute("alpha") == 1 else None
        case "LeakyRelu":
            return _made(LeakyRelu, node.attribute("alpha", 0.01))
        case "Clip" if (dtype := graph.dtype(node.input(0))) is not None and dtype.kind == "f":
            most = np.finfo(dtype).max
            lo = graph.scalar(node.input(1)) if node.input(1) else node.attribute("min", -most)
            hi = graph.scalar(node.input(2)) if node.input(2) else node.attribute("max", most)
            return None if lo is None or hi is None else _made(Clamp, lo, hi)
    return None


def inside(node: Node) -> Activation:
    """The activation that ONNX Runtime's optimiser has put into a FusedGemm or a FusedConv."""
    name = node.attribute("activation")
    parameters = node.attribute("activation_params") or [node.attribute("activation_alpha", 0.01)]
    activation: Activation = None
    if name in ("Relu", "Sigmoid", "Tanh"):
        activation = name.lower()
    elif (name, len(parameters)) in (("LeakyRelu", 1), ("Clip", 2)):
        activation = _made(Clamp if name == "Clip" else LeakyRelu, *parameters)
    if name and not activation:
        raise UnsupportedError(f"there is no kernel for its activation, {name}")
    return activation


def _made(kind: Any, *parameters: Any) -> Activation:
    """None where ONNX Runtime has its own answer: to NaN or crossed bounds, and to 0 times -inf."""
    try:
        activation: Activation = kind(*map(float, parameters))
    except InvalidArgumentError:
        return None
    return None if activation == LeakyRelu(0) else activation
