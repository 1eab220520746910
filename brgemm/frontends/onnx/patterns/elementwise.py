"""The work between layers: views, arithmetic, lone activations and softmax. The report leaves it out."""

import math
from collections.abc import Callable
from contextlib import suppress
from operator import methodcaller
from typing import Any

import numpy as np

from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns import activations, calling, weights
from brgemm.frontends.onnx.patterns.tasks import Context, Task, Tensor
from brgemm.frontends.onnx.reading import numpy_operators
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.frontends.onnx.walk import Kind
from brgemm.frontends.spellings import Spelling
from brgemm.kernels.micro.activations import Activation, Clamp
from brgemm.primitives.common import recording
from brgemm.primitives.rows.arithmetic import Activate, Arithmetic
from brgemm.primitives.rows.copy import Copy
from brgemm.primitives.rows.norms import Softmax

Function = Callable[..., Tensor]
ARITHMETIC = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
FEW = 2048  # elements. NumPy has the same bits, and is done with so few before a new shape is planned
PIECEWISE_LINEAR = ("Relu", "LeakyRelu", "Clip")  # even scalar code is quick at these
LAST_AXIS_ONLY_FROM = 13  # the opset. Before it, Softmax ran over its axis and all later ones


def arithmetic(context: Context, op: str, dtype: np.dtype[Any]) -> Function:
    kernel = calling.kernel(context, Arithmetic(context.options, ARITHMETIC[op]), dtype, dtype)
    ufunc = getattr(np, ARITHMETIC[op])

    def run(a: Tensor, b: Tensor) -> Tensor:
        if a.size < FEW > b.size and not recording.thread.recorder:
            try:
                return np.asarray(ufunc(a, b))
            except ValueError:  # the kernel's check says it better
                pass
        return kernel(a, b)

    return run


def activate(context: Context, activation: Activation, dtype: np.dtype[Any]) -> Function:
    if not activation:
        return lambda x: x
    return calling.kernel(context, Activate(context.options_with(activation=activation)), dtype)


def convert(context: Context, before: np.dtype[Any], after: np.dtype[Any]) -> Function:
    """Between float types."""
    if before == after:
        return lambda x: x
    return calling.kernel(context, Copy(context.options_with(out_dtype=after.name)), before)


def cheap(context: Context, node: Node) -> list[Task]:
    """A node that NumPy can run: as a view or on a kernel, where it can be."""
    graph = context.graph
    op = node.op
    is_numeric = all(graph.dtype(name) is not None for name in (*node.reads, *node.writes))
    if op not in numpy_operators.OPERATORS or len(node.writes) != len(node.proto.output) or not is_numeric:
        return []
    reads = node.inputs
    run = numpy_operators.OPERATORS[op](node)
    operand = graph.constant(node.input(1)) if op in ("Reshape", "Gather") else None
    if op == "Reshape" and operand is not None and ((operand > 0) | (operand == -1)).all():
        reads, run = reads[:1], methodcaller("reshape", operand.tolist())
    frozen = reads[numpy_operators.SIZES_FROM.get(op, len(reads)) :]
    picks_one = op == "Gather" and operand is not None and not operand.ndim
    kind = Kind.PYTHON
    if op == "Shape":
        kind = Kind.SHAPE
    elif op in numpy_operators.VIEWS or picks_one or graph.does_nothing(node):
        kind = Kind.VIEW
    elif node.writes[0] not in graph.sizes:
        with suppress(UnsupportedError):
            if on_kernel := _on_kernel(context, node):
                run = on_kernel
                kind = Kind.KERNEL
    return [Task([node], reads, node.writes, run, kind=kind, frozen=frozen, cheap=True)]


def _on_kernel(context: Context, node: Node) -> Function | None:
    dtype = context.float_type(*node.inputs)
    if node.op == "Cast":
        return convert(context, dtype, context.float_type(*node.writes))
    if node.op == "Neg":
        multiply = arithmetic(context, "Mul", dtype)
        minus_one = np.array(-1, dtype)
        return lambda x: multiply(x, minus_one)
    return arithmetic(context, node.op, dtype) if node.op in ARITHMETIC else None


def lone_activation(context: Context, spelling: Spelling) -> list[Task]:
    x, activation, nodes = spelling
    run = activate(context, activation, context.float_type(x))
    return [
        Task(nodes, (x,), nodes[-1].writes, run, cheap=len(nodes) == 1 and nodes[0].op in PIECEWISE_LINEAR)
    ]


def gelu_with_bias(context: Context, node: Node) -> list[Task]:
    dtype = context.float_type(*node.inputs)
    add = arithmetic(context, "Add", dtype)
    gelu = activate(context, activations.WITH_BIAS[node.op], dtype)
    return [
        Task([node], node.inputs, node.writes, lambda x, bias=None: gelu(x if bias is None else add(x, bias)))
    ]


def prelu(context: Context, node: Node) -> list[Task]:
    dtype = context.float_type(*node.inputs)
    add, multiply = (arithmetic(context, op, dtype) for op in ("Add", "Mul"))
    above, below = (activate(context, Clamp(*ends), dtype) for ends in ((0, math.inf), (-math.inf, 0)))
    return [Task([node], node.inputs, node.writes, lambda x, slope: add(above(x), multiply(below(x), slope)))]


def swish(context: Context, node: Node) -> list[Task]:
    """Or QuickGelu, with an alpha that is not SiLU's."""
    dtype = context.float_type(node.input(0))
    alpha = np.array(node.attribute("alpha", 1.0 if node.op == "Swish" else 1.702), dtype)
    multiply = arithmetic(context, "Mul", dtype)
    sigmoid = activate(context, "sigmoid", dtype)
    return [Task([node], node.inputs, node.writes, lambda x: multiply(x, sigmoid(multiply(x, alpha))))]


def batch_norm(context: Context, node: Node) -> list[Task]:
    """One that no convolution has taken in."""
    dtype = context.float_type(node.input(0))
    gain, mean, shift = weights.of_batch_norm(context.graph, node)
    shift = shift - mean * gain  # as in ONNX Runtime
    multiply, add = (arithmetic(context, op, dtype) for op in ("Mul", "Add"))
    narrow = convert(context, gain.dtype, dtype)

    def run(x: Tensor) -> Tensor:
        if x.shape[1:2] != gain.shape:
            raise ValueError(f"its input is {x.shape}, and it has {len(gain)} channels")
        column = -1, *[1] * (x.ndim - 2)
        return narrow(add(multiply(x, gain.reshape(column)), shift.reshape(column)))

    return [Task([node], node.inputs[:1], node.writes, run, cheap=True)]


def rotary_table(context: Context, node: Node) -> list[Task]:
    """The Sin and the Cos of the same angles are few, and all that a decoder would need ONNX Runtime for."""
    graph = context.graph
    angles = node.input(0)
    if not {"Sin", "Cos"} <= {reader.op for reader in graph.readers[angles]}:
        return []
    run = numpy_operators.elementwise(getattr(np, node.op.lower()))(node)
    return [Task([node], (angles,), node.writes, run, kind=Kind.PYTHON, cheap=True)]


def softmax_axis(graph: Graph, node: Node) -> int:
    return int(node.attribute("axis", -1 if graph.opset >= LAST_AXIS_ONLY_FROM else 1))


def _small_softmax(x: Tensor) -> Tensor:
    if x.dtype != np.float32 or not x.ndim or not 0 < x.size < 4 * FEW:
        return None
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def softmax(context: Context, node: Node) -> list[Task]:
    dtype = context.float_type(node.input(0))
    kernel = calling.kernel(context, Softmax(context.options), dtype, if_small=_small_softmax)
    axis = softmax_axis(context.graph, node)
    flattens = context.graph.opset < LAST_AXIS_ONLY_FROM

    def run(x: Tensor) -> Tensor:
        if x.shape[axis] and flattens:
            return kernel(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)
        return kernel(x.swapaxes(axis, -1)).swapaxes(axis, -1)

    return [Task([node], node.inputs, node.writes, kernel if axis == -1 else run)]
