"""Layer norm and RMS norm, as exporters spell them out and as one node."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.expressions import AnyOf, Expression, Named, match_at
from brgemm.frontends.onnx.patterns import calling, elementwise
from brgemm.frontends.onnx.patterns.tasks import Context, Task, Tensor
from brgemm.frontends.onnx.reading.graph import ROW_MEAN, Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.frontends.onnx.walk import Kind
from brgemm.primitives.rows.norms import Norm


def _is_scalar(graph: Graph, name: str) -> bool:
    return graph.scalar(name) is not None


def _is_row(graph: Graph, name: str) -> bool:
    return name in graph.static and len(graph.shape(name)) == 1


def _norm_of(x: Expression) -> Expression:
    """x over its root mean square, perhaps times a weight and plus a bias."""
    mean_square = (ROW_MEAN, AnyOf(("Pow", x, 2.0), ("Mul", x, x)))
    root = ("Sqrt", ("Add", mean_square, Named("epsilon", _is_scalar)))
    plain = AnyOf(("Div", x, root), ("Mul", x, AnyOf(("Reciprocal", root), ("Div", 1.0, root))))
    weighted = ("Mul", plain, Named("weight", _is_row))
    return AnyOf(("Add", weighted, Named("bias", _is_row)), weighted, plain)


SPELLINGS = {"layer_norm": _norm_of(("Sub", "x", (ROW_MEAN, "x"))), "rms_norm": _norm_of("x")}
NODES = {
    "LayerNormalization": "layer_norm",
    "RMSNormalization": "rms_norm",
    "SimplifiedLayerNormalization": "rms_norm",
}
WITH_SKIP = {  # of the sum of two inputs and a bias
    "com.microsoft.SkipLayerNormalization": "layer_norm",
    "com.microsoft.SkipSimplifiedLayerNormalization": "rms_norm",
}


def spelt_out(context: Context, last: Node) -> list[Task]:
    graph = context.graph
    for operation, expression in SPELLINGS.items():
        if match := match_at(graph, expression, last.output(0)):
            reads = tuple(match.values.get(name, "") for name in ("x", "weight", "bias"))
            epsilon = float(np.asarray(graph.scalar(match.values["epsilon"])))
            run = _normaliser(context, operation, context.float_type(*reads), epsilon, axis=-1)
            return [Task(list(match.nodes), reads, last.writes, run, _describe(operation, "spelt out"))]
    return []


def one_node(context: Context, node: Node) -> list[Task]:
    graph = context.graph
    operation = NODES[node.op]
    axis = node.attribute("axis", -1)
    reads = tuple(map(node.input, range(3)))
    epsilon = node.attribute("epsilon", 1e-5)
    run = _normaliser(context, operation, context.float_type(*reads), epsilon, axis)
    tasks = [Task([node], reads, node.writes[:1], run, _describe(operation, node.proto.op_type))]
    for name, statistic in zip(node.proto.output[1:], (_mean, _reciprocal_spread), strict=False):
        if name and graph.needed(name):
            if operation != "layer_norm" or graph.dtype(name) != np.float32:
                raise UnsupportedError("its statistics are needed")
            tasks.append(
                Task([node], reads[:1], (name,), partial(statistic, axis, epsilon), kind=Kind.PYTHON)
            )
    return tasks


def _mean(axis: int, _: float, x: Array) -> Any:
    return x.mean(tuple(range(axis % x.ndim, x.ndim)), np.float64, keepdims=True).astype(np.float32)


def _reciprocal_spread(axis: int, epsilon: float, x: Array) -> Any:
    variance = x.var(tuple(range(axis % x.ndim, x.ndim)), np.float64, keepdims=True)
    return ((variance + epsilon) ** -0.5).astype(np.float32)


def with_skip(context: Context, node: Node) -> list[Task]:
    graph = context.graph
    operation = WITH_SKIP[node.op]
    if any(name and graph.needed(name) for name in map(node.output, (1, 2))):
        raise UnsupportedError("its statistics are needed")
    x, skip, weight, fourth, fifth = map(node.input, range(5))
    reads = (x, skip, weight, fourth, fifth) if operation == "layer_norm" else (x, skip, weight, "", fourth)
    # In float16, the sum could overflow, or lose the digits that the norm is about to magnify.
    dtype = context.float_type(*reads)
    wide = np.dtype(np.float32)
    widen, narrow = elementwise.convert(context, dtype, wide), elementwise.convert(context, wide, dtype)
    normalise = _normaliser(context, operation, wide, node.attribute("epsilon", 1e-12), axis=-1)
    add = elementwise.arithmetic(context, "Add", wide)
    gives_sum = bool(node.output(3))

    def run(x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor, input_bias: Tensor) -> Any:
        total = add(widen(x), skip)
        total = total if input_bias is None else add(total, input_bias)
        y = narrow(normalise(total, weight, bias))
        return (y, narrow(total)) if gives_sum else y

    writes = tuple(filter(None, map(node.output, (0, 3))))
    return [Task([node], reads, writes, run, _describe(operation, node.proto.op_type))]


def _describe(operation: str, form: str) -> str:
    return f"{form}, {'layer norm' if operation == 'layer_norm' else 'RMS norm'}"


def _normaliser(
    context: Context, operation: str, dtype: np.dtype[Any], epsilon: float, axis: int
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """The norm over `axis` and all later ones."""
    kernel = calling.kernel(context, Norm(context.options, operation, epsilon), dtype, None, None)
    multiply, add = (elementwise.arithmetic(context, op, dtype) for op in ("Mul", "Add"))
    takes_bias = operation == "layer_norm"

    def run(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        shape = x.shape[axis:]
        fit = (weight is None or weight.shape == shape) and (
            bias is None or (takes_bias and bias.shape == shape)
        )
        if fit and len(shape) == 1:
            return kernel(x, weight, bias)
        y = kernel(x.reshape(math.prod(x.shape[:axis]), math.prod(shape)), None, None).reshape(x.shape)
        y = y if weight is None else multiply(y, weight)
        return y if bias is None else add(y, bias)

    return run
