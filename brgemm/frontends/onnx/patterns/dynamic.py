"""Products of 8-bit weights and a src whose scale and zero point come with each run.

[DynamicQuantizeLinear]  MatMulInteger  [Cast to float  [Mul  [Add]]]
DynamicQuantizeMatMul or MatMulIntegerToFloat, which are the same in one node
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from brgemm.arrays import FLOAT32, Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns import calling, elementwise, integers, layers
from brgemm.frontends.onnx.patterns.tasks import Chain, Context, Task, Tensor
from brgemm.frontends.onnx.patterns.weights import Weights
from brgemm.frontends.onnx.reading.node import Node
from brgemm.primitives.rows.functions import quantize_dynamic, translate

# The high byte of a zero point as int16: of a uint8, and of each int8.
NO_SIGN = np.zeros(1, np.uint8)
SIGNS = bytes([0] * 128 + [255] * 128)


def dynamic_quantize_linear(context: Context, node: Node) -> list[Task]:
    if context.graph.dtype(node.input(0)) != np.float32 or len(node.writes) != 3:
        return []
    elementwise.arithmetic(context, "Add", FLOAT32)  # which raises if the target has no kernels
    return [Task([node], node.inputs, node.writes, partial(quantize_dynamic, **context.choices))]


def _dynamic_layer(
    context: Context, found: Weights, src: str, zero_point: str, **options: Any
) -> Callable[..., Tensor]:
    """It takes src, `mul`, `add` and src's zero point. With no name, src is `quantize_dynamic`'s."""
    graph = context.graph
    if (dtype := graph.dtype(src) if src else np.dtype(np.uint8)) is None:
        raise UnsupportedError("its input is not int8 or uint8")
    if any(size != 1 for size in graph.shape(zero_point)):
        raise UnsupportedError("its input has a zero point for each row")
    layer = layers.for_bytes(context, found, dtype, **options)
    shifted = calling.function(layer._shifted())
    choices = context.choices

    def run(levels: Tensor, mul: Tensor, add: Tensor, zero: Tensor) -> Tensor:
        if zero is None:
            return layer(levels, mul=mul, add=add)
        low = zero.reshape(1)
        high = NO_SIGN if dtype == np.uint8 else translate(low, SIGNS, dtype.name, **choices)
        return shifted(levels, mul, add, np.concatenate([low, high]))

    return run


def _noting_quantiser(chain: Chain, src: str) -> None:
    if (node := chain.graph.writer.get(src)) and node.op == "DynamicQuantizeLinear":
        chain.fusions.insert(0, "quantize")


def _with_scales(context: Context, run: Callable[..., Tensor], scales: Any) -> Callable[..., Tensor]:
    """It takes src, src's scale, its zero point and a bias. `scales` are the weights'."""
    multiply = elementwise.arithmetic(context, "Mul", FLOAT32)
    row = np.array(scales, FLOAT32)
    return lambda levels, scale, zero, bias: run(levels, multiply(scale, row), bias, zero)


def _absorb_scales(chain: Chain, oc: int) -> tuple[str, Array] | None:
    """A Mul by the product of one number and the weights' scales. Gives that number's name, and those."""
    graph = chain.graph
    if not (node := chain.next("Mul")):
        return None
    product = graph.writer.get(node.other_input(chain.result))
    for scale, name in (product.inputs, product.inputs[::-1]) if product and product.op == "Mul" else ():
        source = graph.writer.get(scale)
        scales = graph.constant(name)
        if (
            source
            and source.op == "DynamicQuantizeLinear"
            and scales is not None
            and scales.shape in ((), (1,), (oc,))
        ):
            chain.absorb("mul", node)
            return scale, np.broadcast_to(scales, oc)
    return None


def matmul_integer(context: Context, node: Node) -> list[Task]:
    graph = context.graph
    src = node.input(0)
    zero_point = node.input(2)
    chain = Chain(context, node)
    found = integers.read_bytes(graph, node.input(1), scale="", zero_point=node.input(3))
    cast = chain.next("Cast")
    to_float = cast is not None and cast.attribute("to") == TensorProto.FLOAT
    if cast and to_float:
        chain.absorb("cast", cast)
    _noting_quantiser(chain, src)
    run = _dynamic_layer(context, found, src, zero_point, scale=1.0 if to_float else None)
    if not to_float or not (scaled := _absorb_scales(chain, found.oc)):
        return [chain.task(str(found), found.ic, (src, "", "", zero_point), run)]
    (scale, scales), bias = scaled, ""
    if (add := chain.next("Add")) and graph.shape(name := add.other_input(chain.result)) == (found.oc,):
        bias = name
        chain.absorb("add", add)
    return [
        chain.task(str(found), found.ic, (src, scale, zero_point, bias), _with_scales(context, run, scales))
    ]


def matmul_integer_to_float(context: Context, node: Node) -> list[Task]:
    src, name, scale, wei_scale, zero_point, wei_zero_point, bias = map(node.input, range(7))
    if context.graph.dtype(node.writes[0]) != np.float32:
        raise UnsupportedError("its result is not float32")
    found = integers.read_bytes(context.graph, name, wei_scale, wei_zero_point)
    chain = Chain(context, node)
    _noting_quantiser(chain, src)
    run = _with_scales(context, _dynamic_layer(context, found, src, zero_point, scale=1.0), found.scales)
    return [chain.task(str(found), found.ic, (src, scale, zero_point, bias), run)]


def dynamic_quantize_matmul(context: Context, node: Node) -> list[Task]:
    src, name, wei_scale, wei_zero_point, bias = map(node.input, range(5))
    found = integers.read_bytes(context.graph, name, wei_scale, wei_zero_point)
    choices = context.choices
    multiply = _with_scales(context, _dynamic_layer(context, found, "", "", scale=1.0), found.scales)

    def run(src: Tensor, bias: Tensor) -> Tensor:
        return multiply(*quantize_dynamic(src, **choices), bias)

    return [Chain(context, node).task(str(found), found.ic, (src, bias), run)]
