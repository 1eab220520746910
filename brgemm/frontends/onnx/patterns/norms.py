"""Layer norm and RMS norm, as exporters spell them out and as one node."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns import rows
from brgemm.frontends.onnx.patterns.expressions import ROW_MEAN, AnyOf, Expression, Named, is_scalar, match_at
from brgemm.frontends.onnx.patterns.tasks import Context, Task
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node


def _is_row(graph: Graph, name: str) -> bool:
    return name in graph.static and len(graph.shape(name)) == 1


def _norm_of(x: Expression) -> Expression:
    """x over its root mean square, perhaps times a weight and plus a bias."""
    mean_square = (ROW_MEAN, AnyOf(("Pow", x, 2.0), ("Mul", x, x)))
    root = ("Sqrt", ("Add", mean_square, Named("epsilon", is_scalar)))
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
        if match := match_at(graph, expression, last):
            reads = tuple(match.values.get(name, "") for name in ("x", "weight", "bias"))
            epsilon = float(np.asarray(graph.scalar(match.values["epsilon"])))
            run = _normaliser(rows.kernel(context, operation, _common_type(graph, reads), epsilon), axis=-1)
            return [Task(list(match.nodes), reads, last.writes, run, _describe(operation, "spelt out"))]
    return []


def one_node(context: Context, node: Node) -> list[Task]:
    graph, operation, axis = context.graph, NODES[node.op], node.attribute("axis", -1)
    reads, epsilon = tuple(map(node.input, range(3))), node.attribute("epsilon", 1e-5)
    normalise = _normaliser(rows.kernel(context, operation, _common_type(graph, reads), epsilon), axis)
    what = _describe(operation, node.proto.op_type)
    if not any(map(graph.needed, node.writes[1:])):
        return [Task([node], reads, node.writes[:1], normalise, what)]
    if operation != "layer_norm" or any(graph.dtype(name) != np.float32 for name in node.writes[1:]):
        raise UnsupportedError("its statistics are needed")
    wanted = [bool(node.output(index)) for index in range(3)]

    def with_statistics(x: Array, weight: Array, bias: Array | None) -> list[Any]:
        axes = tuple(range(axis % x.ndim, x.ndim))
        mean, variance = (
            moment(x, axes, np.float64, keepdims=True).astype(np.float32) for moment in (np.mean, np.var)
        )
        results = normalise(x, weight, bias), mean, 1 / np.sqrt(variance + np.float32(epsilon))
        return [result for result, is_wanted in zip(results, wanted, strict=True) if is_wanted]

    return [Task([node], reads, node.writes, with_statistics, what)]


def with_skip(context: Context, node: Node) -> list[Task]:
    graph, operation = context.graph, WITH_SKIP[node.op]
    if any(name and graph.needed(name) for name in map(node.output, (1, 2))):
        raise UnsupportedError("its statistics are needed")
    x, skip, weight, fourth, fifth = map(node.input, range(5))
    reads = (x, skip, weight, fourth, fifth) if operation == "layer_norm" else (x, skip, weight, "", fourth)
    dtype = _common_type(graph, reads)
    wide = np.dtype(np.float32)
    normalise = _normaliser(rows.kernel(context, operation, wide, node.attribute("epsilon", 1e-12)), axis=-1)
    add = rows.binary(context, "Add", wide)
    gives_sum = bool(node.output(3))

    def run(x: Array, skip: Array, weight: Array, bias: Array | None, input_bias: Array | None) -> Any:
        total = add(x, skip) if input_bias is None else add(add(x, skip), input_bias)
        y = normalise(total, weight, bias)
        return (y, total) if gives_sum else y

    def widened(*operands: Array | None) -> Any:
        """In float16, the sum could overflow, or lose the digits that the norm is about to magnify."""
        results = run(*(None if x is None else x.astype(wide) for x in operands))
        return [x.astype(dtype) for x in results] if gives_sum else results.astype(dtype)

    writes = tuple(filter(None, map(node.output, (0, 3))))
    return [
        Task(
            [node], reads, writes, run if dtype == wide else widened, _describe(operation, node.proto.op_type)
        )
    ]


def _describe(operation: str, form: str) -> str:
    return f"{form}, {'layer norm' if operation == 'layer_norm' else 'RMS norm'}"


def _common_type(graph: Graph, names: tuple[str, ...]) -> np.dtype[Any]:
    dtype = rows.float_type(graph, names[0])
    if any(name and graph.dtype(name) != dtype for name in names):
        raise UnsupportedError("its operands differ in type")
    return dtype


def _normaliser(
    kernel: Callable[..., Array], axis: int
) -> Callable[[Array, Array | None, Array | None], Array]:
    """The norm over `axis` and all later ones."""

    def run(x: Array, weight: Any, bias: Any) -> Any:
        shape = x.shape[axis:]
        fit = (weight is None or weight.shape == shape) and (bias is None or bias.shape == shape)
        if fit and len(shape) == 1:
            return kernel(np.ascontiguousarray(x), weight, bias)
        matrix = x.reshape(math.prod(x.shape[:axis]), math.prod(shape))
        if fit:
            weight, bias = (None if row is None else row.ravel() for row in (weight, bias))
            return kernel(matrix, weight, bias).reshape(x.shape)
        y = kernel(matrix).reshape(x.shape)  # the others broadcast
        y = y if weight is None else y * weight
        return y if bias is None else y + bias

    return run
