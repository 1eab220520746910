"""Finds a graph's activations: those that are spelt out, and nodes with parameters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.frontends.spellings import Spelling, spelling_of
from brgemm.kernels.micro.activations import Activation, Clamp, HardSigmoid, LeakyRelu

WITH_BIAS = {"com.microsoft.BiasGelu": "gelu", "com.microsoft.FastGelu": "gelu_tanh"}  # of x + bias
WITH_PARAMETERS = {("LeakyRelu", 1): LeakyRelu, ("Clip", 2): Clamp, ("HardSigmoid", 2): HardSigmoid}


def find(graph: Graph, nodes: Sequence[Node]) -> dict[Node, Spelling]:
    """Each activation by its last node, but for those inside others: SiLU has a sigmoid."""
    found = dict[Node, Spelling]()
    inside = set[Node]()
    for node in reversed(nodes):
        if node in inside:
            continue
        if activation := _with_parameters(graph, node):
            found[node] = Spelling(node.input(0), activation, [node])
        elif spelling := spelling_of(graph, node.output(0)):
            found[node] = spelling
            inside.update(spelling.nodes)
    return found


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
        case "HardSigmoid":
            return _made(HardSigmoid, node.attribute("alpha", 0.2), node.attribute("beta", 0.5))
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
    elif kind := WITH_PARAMETERS.get((name, len(parameters))):
        activation = _made(kind, *parameters)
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
