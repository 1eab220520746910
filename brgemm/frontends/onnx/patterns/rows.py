"""The work between products that has kernels of its own: softmax, lone activations, sums and products.

The report leaves these out, as it does what NumPy runs.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.frontends.onnx.patterns.tasks import Context, Spelling, Task
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.rows import functions

BINARY = {"Add": ("add", np.add), "Mul": ("multiply", np.multiply)}
LEAST_ELEMENTS = 512  # with fewer, NumPy has added them before a kernel has started
PIECEWISE_LINEAR = ("Relu", "LeakyRelu", "Clip")  # even scalar code is quick at these
LAST_AXIS_ONLY_FROM = 13  # the opset. Before it, Softmax ran over its axis and all later ones


def float_type(graph: Graph, name: str) -> np.dtype[Any]:
    dtype = graph.dtype(name)
    if dtype is None or dtype not in (np.float32, np.float16):
        kind = "" if dtype is None else f"{dtype.name}, "
        raise UnsupportedError(f"its input is {kind}not float32 or float16")
    return dtype


def kernel(
    context: Context, operation: Activation, dtype: np.dtype[Any], eps: float = 0.0
) -> Callable[..., Array]:
    """Raises UnsupportedError if the target has none."""
    one, settings = np.ones(1, dtype), context.settings
    choices: dict[str, Any] = {"threads": settings.threads, "target": settings.target, "impl": "jit"}

    def rms_norm(x: Array, weight: Array | None = None, bias: Array | None = None) -> Any:
        y = functions.rms_norm(x, weight, eps, **choices)
        return y if bias is None else functions.combine("add", y, bias, **choices)

    known: dict[Activation, Callable[..., Array]] = {
        "layer_norm": partial(functions.layer_norm, eps=eps, **choices),
        "rms_norm": rms_norm,
        "softmax": partial(functions.softmax, **choices),
        **{name: partial(functions.combine, name, **choices) for name in ("add", "multiply")},
    }
    run = known.get(operation) or partial(functions.activate, activation=operation, **choices)
    try:
        run(*[one] * (2 if operation in ("add", "multiply") else 1))
    except InvalidArgumentError as error:
        raise UnsupportedError(str(error)) from error
    return run


def binary(context: Context, op: str, dtype: np.dtype[Any]) -> Callable[[Array, Array], Array]:
    """Add or Mul, on a kernel when the operands need no broadcasting."""
    operation, ufunc = BINARY[op]
    rows = kernel(context, operation, dtype)

    def run(a: Array, b: Array) -> Array:
        if (
            a.size >= LEAST_ELEMENTS
            and b.shape in (a.shape, ())
            and a.flags.c_contiguous
            and b.flags.c_contiguous
        ):
            return rows(a, b)
        return np.asarray(ufunc(a, b))

    return run


def _if_there_is_a_kernel(context: Context, operation: Activation, x: str, nodes: list[Node]) -> list[Task]:
    with suppress(UnsupportedError):
        rows = kernel(context, operation, float_type(context.graph, x))
        cheap = len(nodes) == 1 and nodes[0].op in PIECEWISE_LINEAR
        return [Task(nodes, (x,), nodes[-1].writes, rows, cheap=cheap)]
    return []


def lone_activation(context: Context, spelling: Spelling) -> list[Task]:
    return _if_there_is_a_kernel(context, spelling.activation, spelling.x, spelling.nodes)


def softmax_axis(graph: Graph, node: Node) -> int:
    return int(node.attribute("axis", -1 if graph.opset >= LAST_AXIS_ONLY_FROM else 1))


def softmax(context: Context, node: Node) -> list[Task]:
    graph, x = context.graph, node.input(0)
    if softmax_axis(graph, node) not in (-1, len(graph.shape(x)) - 1):
        return []
    return _if_there_is_a_kernel(context, "softmax", x, [node])
