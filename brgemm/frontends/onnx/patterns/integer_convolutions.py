"""Convolutions of 8-bit src and 8-bit weights, whose sums are exact.

DequantizeLinear of both operands, Conv  [activation]  [QuantizeLinear]
QLinearConv, which is the same in one node
ConvInteger  [Cast to float]
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns import convolutions, integers
from brgemm.frontends.onnx.patterns.convolutions import Filters
from brgemm.frontends.onnx.patterns.integers import Quantized
from brgemm.frontends.onnx.patterns.tasks import Chain, Context, Task, Tensor
from brgemm.frontends.onnx.patterns.weights import Weights
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.frontends.onnx.walk import Kind


def _read(graph: Graph, name: str, scale: str, zero_point: str, bias: str) -> tuple[Filters, Weights]:
    """The second has the scales and zero points, and a row for each output channel."""
    values = convolutions.read_weights(graph, name)
    rows = Weights(graph.key(name), values.reshape(len(values), -1))
    filters = Filters(rows.key, values, convolutions.read_bias(graph, bias, rows.oc))
    return filters, integers.with_levels(graph, rows, scale, zero_point)


def _dequantized(graph: Graph, node: Node) -> tuple[Filters, Weights] | None:
    """A Conv's weights, if they are made from bytes whose scales go by the output channel."""
    source = graph.writer.get(node.input(1))
    if not source or source.op != "DequantizeLinear" or source.attribute("block_size"):
        return None
    try:
        filters, found = _read(graph, source.input(0), source.input(1), source.input(2), node.input(2))
    except UnsupportedError:
        return None
    is_single = graph.scalar(source.input(1)) is not None
    return (filters, found) if is_single or source.attribute("axis", 1) % filters.values.ndim == 0 else None


def conv(context: Context, node: Node) -> list[Task]:
    """Any Conv. It is one of floats, unless both operands are dequantised."""
    src = integers.dequantized(context.graph, node.input(0))
    chain = Chain(context, node)
    if not src or not (stored := _dequantized(context.graph, node)):
        return convolutions.convolution(context, node)
    filters, found = stored
    scales = src.scale * np.asarray(found.scales, np.float32)
    options = integers.epilogue(chain, src, scales, filters.bias.astype(np.float32), found.ic)
    return [_task(chain, src, filters, wei_zero_point=found.zero_points, **options)]


def _task(chain: Chain, src: Quantized, filters: Filters, add: Array | None, **options: Any) -> Task:
    run = convolutions.sliding(chain.context, chain.nodes[0], filters, src.dtype, **options)
    if add is not None:
        run = partial(run, add=add.reshape(-1, *[1] * (filters.values.ndim - 2)))
    return convolutions.task(chain, filters, (src.name,), run)


def qlinear_conv(context: Context, node: Node) -> list[Task]:
    graph = context.graph
    filters, found = _read(graph, *map(node.input, (3, 4, 5, 8)))
    src = integers.quantized(graph, *map(node.input, (0, 1, 2)))
    result = integers.quantized(graph, node.writes[0], node.input(6), node.input(7))
    if not src or not result:
        raise UnsupportedError("its input or its result lacks one constant scale and zero point")
    scales = src.scale * np.asarray(found.scales, np.float32)
    options = integers.scaling(src, scales, result, filters.bias, found.ic)
    return [_task(Chain(context, node), src, filters, wei_zero_point=found.zero_points, **options)]


def conv_integer(context: Context, node: Node) -> list[Task]:
    graph = context.graph
    src = node.input(0)
    zero_point = node.input(2)
    chain = Chain(context, node)
    filters, found = _read(graph, node.input(1), scale="", zero_point=node.input(3), bias="")
    if (dtype := graph.dtype(src)) is None or math.prod(x or 1 for x in graph.shape(zero_point)) > 1:
        raise UnsupportedError("its input is not bytes with one zero point")
    fixed = graph.scalar(zero_point) if zero_point else 0
    scale = None
    if (cast := chain.next("Cast")) and cast.attribute("to") == TensorProto.FLOAT:
        scale = 1.0
        chain.absorb("cast", cast)
    zeros = {"src_zero_point": int(fixed or 0), "wei_zero_point": found.zero_points}
    layer = convolutions.sliding(context, node, filters, dtype, scale=scale, **zeros)
    if fixed is not None:
        return [convolutions.task(chain, filters, (src,), layer)]

    def run(levels: Tensor, zero: Tensor) -> Tensor:
        return layer(levels, src_zero_point=zero.reshape(()))

    return [replace(convolutions.task(chain, filters, (src, zero_point), run), kind=Kind.PYTHON)]
