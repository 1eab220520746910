"""Finds a product's weights as the file stores them, so that 16-bit and quantised ones are not widened."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.model import NIBBLES
from brgemm.frontends.onnx.reading.node import Node

GROUPS = (128, 64, 32, 16)  # the numbers of weights that may share a scale in a layer
LEVEL_TYPES = ("int8", "uint8", "float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True)
class Weights:
    """`(values - zero_points) * scales`, with a row for each output channel."""

    key: Hashable  # equal for the same weights
    values: Array
    scales: Array | None = None  # (OC,), or (OC, groups)
    zero_points: Array | None = None
    bits: int = 8
    group: int | None = None

    @property
    def oc(self) -> int:
        return len(self.values)

    @property
    def ic(self) -> int:
        return int(self.values.shape[1])

    def __str__(self) -> str:
        kind = f"int{self.bits}" if self.bits < 8 else self.values.dtype.name
        return f"{self.ic} -> {self.oc}, {kind}" + (f" in groups of {self.group}" if self.group else "")


def required(graph: Graph, name: str, what: str) -> Array:
    if (value := graph.constant(name)) is None:
        raise UnsupportedError(
            f"{what} computed by other nodes" if name in graph.static else f"{what} not constant"
        )
    return value


def read(graph: Graph, name: str, *, transposed: bool) -> Weights:
    """The constant matrix `name`, which is (IC, OC) if `transposed`."""
    if name not in graph.static:
        raise UnsupportedError("it has no constant weights")
    while (node := graph.writer.get(name)) and graph.is_near(name) and _keeps_values(graph, node):
        transposed ^= node.op == "Transpose" and node.attribute("perm") != [0, 1]
        name = node.input(0)
    if node and node.op == "DequantizeLinear" and (weights := _dequantized(graph, node, transposed)):
        return weights
    values = required(graph, name, "its weights are")
    if values.ndim != 2:
        raise UnsupportedError(f"its weights are {values.ndim}-D")
    return Weights((graph.key(name), transposed), values.T if transposed else values)


def _keeps_values(graph: Graph, node: Node) -> bool:
    before, after = graph.dtype(node.input(0)), graph.dtype(node.writes[0])
    widens = node.op == "Cast" and before == np.float16 and after == np.float32
    return widens or node.op == "Transpose" or graph.does_nothing(node)


def _dequantized(graph: Graph, node: Node, transposed: bool) -> Weights | None:
    """None if a layer cannot hold these levels, or scales that run this way."""
    levels, scales, zero_points = (graph.constant(node.input(index)) for index in range(3))
    if levels is None or scales is None or (node.input(2) and zero_points is None):
        return None
    if levels.ndim != 2 or levels.dtype.name not in LEVEL_TYPES:
        return None
    if zero_points is not None and not zero_points.astype(np.float32).any() and levels.dtype.kind not in "iu":
        zero_points = None
    stored = graph.dense.get(node.input(0))
    bits = 4 if stored is not None and stored.data_type in NIBBLES else 8
    block = node.attribute("block_size", 0)
    along_oc = node.attribute("axis", 1) % 2 == transposed
    key = *map(graph.key, node.reads), transposed, block, along_oc
    weights = Weights(key, levels.T if transposed else levels, bits=bits)
    if scales.size == 1 or (along_oc and not block):
        return per_channel(weights, scales, zero_points)
    if along_oc or not block or block % GROUPS[-1]:
        return None
    if transposed:
        scales, zero_points = scales.T, None if zero_points is None else zero_points.T
    return _in_blocks(weights, block, scales, zero_points)


def per_channel(weights: Weights, scales: Array | None, zero_points: Array | None) -> Weights:
    """With a scale and a zero point for the whole tensor, or for each output channel."""

    def spread(values: Array | None, what: str) -> Array | None:
        if values is not None and values.size != 1 and values.shape != (weights.oc,):
            raise UnsupportedError(f"its weights' {what} is neither one value nor one for each column")
        return None if values is None else np.broadcast_to(values.reshape(-1), weights.oc)

    return replace(weights, scales=spread(scales, "scale"), zero_points=spread(zero_points, "zero point"))


def _in_blocks(weights: Weights, block: int, scales: Array, zero_points: Array | None) -> Weights:
    """A block that is longer than any group becomes several."""
    group = next(size for size in GROUPS if block % size == 0)
    block_of_group = np.arange(math.ceil(weights.ic / group)) * group // block
    if zero_points is not None:
        zero_points = zero_points[:, block_of_group]
    return replace(weights, scales=scales[:, block_of_group], zero_points=zero_points, group=group)


def of_batch_norm(graph: Graph, node: Node) -> tuple[Array, Array, Array]:
    """The gain, the mean and the shift of `(x - mean) * gain + shift`, in float32."""
    if len(node.writes) != 1 or node.attribute("training_mode"):
        raise UnsupportedError("it is in training")
    given = [required(graph, name, "its statistics are").astype(np.float32) for name in node.inputs[1:]]
    weight, shift, mean, variance = given
    if any(x.shape != (weight.size,) for x in given):
        raise UnsupportedError("its statistics are not one for each channel")
    return weight / np.sqrt(variance + np.float32(node.attribute("epsilon", 1e-5))), mean, shift


def of_matmul_nbits(graph: Graph, node: Node) -> Weights:
    oc, ic, bits, block = (node.attribute(name, 4) for name in ("N", "K", "bits", "block_size"))
    if node.input(4) or node.attribute("weight_prepacked"):
        raise UnsupportedError("its weights are reordered, by g_idx or weight_prepacked")
    if bits not in (2, 4, 8) or block <= 0 or block % GROUPS[-1]:
        raise UnsupportedError(f"its weights have {bits} bits, in blocks of {block}")
    blocks = math.ceil(ic / block)

    def table(index: int, what: str, columns: int) -> Array:
        """An input with a row for each output channel. Bytes hold several values, lowest first."""
        values = required(graph, node.input(index), f"its {what} are")
        packed = values.dtype == np.uint8
        stored_columns = math.ceil(columns * bits / 8) if packed else columns
        if values.size != oc * stored_columns:
            raise UnsupportedError(f"its {what} do not have the size that N, K and block_size imply")
        values = values.reshape(oc, stored_columns)
        if not packed or bits == 8:
            return values
        parts = [values >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        return np.stack(parts, axis=-1).reshape(oc, stored_columns * len(parts))[:, :columns]

    levels = table(1, "weights", blocks * block)[:, :ic]
    scales = table(2, "scales", blocks)
    middle = np.full((oc, blocks), 2 ** (bits - 1), np.uint8)
    zero_points = table(3, "zero points", blocks) if node.input(3) else middle
    key = (*map(graph.key, filter(None, node.inputs[1:4])), oc, ic, bits, block)
    return _in_blocks(Weights(key, levels, bits=max(bits, 4)), block, scales, zero_points)
