"""The patterns: a product with constant weights, then whatever a layer's epilogue can do after it.

    Gemm or MatMul                           [Add a bias]  [activation]  [Mul]  [Add]
    [DynamicQuantizeLinear]  MatMulInteger   [Cast to float              [Mul]  [Add]]

A node joins a match only if nothing else needs the value that it consumes.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx import activations
from brgemm.frontends.onnx.graph import Graph, Node
from brgemm.kernels.activations import Activation

FIRST_OPSET = 7  # before it, broadcasting had other rules
LONGEST_INTEGER_SUM = 2**31 // 255**2  # whatever zero point a run brings


@dataclass(eq=False)
class Match:
    """`activation(gain * src @ weights.T + bias) * alpha * mul + beta * add`. The strings name values."""

    nodes: list[Node]
    src: str
    weights: str
    shape: tuple[int, int]  # OC, IC
    dtype: np.dtype[Any]  # of the weights
    result: np.dtype[Any]
    transpose_weights: bool
    transpose_src: bool = False
    transpose_result: bool = False  # the weights are on the left
    gain: float = 1.0  # folded into the weights
    bias: Array | None = None
    rank: int = 0  # a bias with leading axes gives them to the result
    activation: Activation = None
    alpha: float = 1.0
    mul: str = ""
    beta: float = 1.0
    add: str = ""
    src_zero_point: str = ""
    wei_zero_point: Array | None = None
    fusions: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.nodes[0].name

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.src, self.mul, self.add, self.src_zero_point)))

    @property
    def writes(self) -> tuple[str, ...]:
        return self.nodes[-1].writes

    def absorb(self, what: str, *nodes: Node) -> None:
        self.nodes += nodes
        self.fusions.append(what)


@dataclass(eq=False)
class Quantizer:
    """A DynamicQuantizeLinear, and the Mul nodes that join its scale to each layer's.

    Several layers may share it, so it is a step of its own. All its results stay readable.
    """

    nodes: list[Node]
    factors: list[Array]  # the constant of each Mul

    @property
    def reads(self) -> tuple[str, ...]:
        return self.nodes[0].reads

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(name for node in self.nodes for name in node.writes)


def _product(graph: Graph, node: Node, types: Collection[str], *, either_side: bool = True) -> Match:
    a, b = node.input(0), node.input(1)
    if not (a and b) or len(node.writes) != 1 or graph.opset < FIRST_OPSET:
        raise UnsupportedError(f"it is not a {node.op} of opset {FIRST_OPSET} or later")
    if {a, b} <= graph.static:
        raise UnsupportedError("both operands are constant, so ONNX Runtime computes it once")
    left = either_side and a in graph.static
    name, src = (a, b) if left else (b, a)
    if (weights := graph.constant(name)) is None:
        computed = "its weights are computed by other nodes"
        raise UnsupportedError(computed if name in graph.static else "it has no constant weights")
    if weights.ndim != 2:
        raise UnsupportedError(f"its weights are {weights.ndim}-D")
    if weights.dtype.name not in types:
        raise UnsupportedError(f"its weights are {weights.dtype.name}, not {' or '.join(types)}")
    # With the weights on the left, A @ B is computed as (B.T @ A.T).T.
    flip_a, flip_b = bool(node.attribute("transA")), not node.attribute("transB")
    flip_weights, flip_src = (flip_a, flip_b) if left else (flip_b, flip_a)
    oc, ic = weights.shape[:: -1 if flip_weights else 1]
    return Match([node], src, name, (oc, ic), weights.dtype, weights.dtype, flip_weights, flip_src, left)


def _matmul(graph: Graph, node: Node) -> Match:
    return _product(graph, node, ("float32", "float16"))


def _gemm(graph: Graph, node: Node) -> Match:
    match = _matmul(graph, node)
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    if match.dtype == np.float32:
        match.gain = alpha
    else:
        match.alpha = alpha  # scaled weights would be rounded to 16 bits
    if beta and (c := node.input(2)) and not _take_bias(graph, match, c, beta):
        match.add, match.beta = c, beta
    return match


def _matmul_integer(graph: Graph, node: Node) -> Match:
    match = _product(graph, node, ("int8", "uint8"), either_side=False)
    match.result, match.src_zero_point = np.dtype(np.int32), node.input(2)
    if match.shape[1] > LONGEST_INTEGER_SUM:
        raise UnsupportedError(f"a sum of more than {LONGEST_INTEGER_SUM} products can overflow int32")
    if (zero := graph.constant(node.input(2))) is not None and zero.size != 1:
        raise UnsupportedError("its input has a zero point for each row")
    if node.input(3):
        match.wei_zero_point = zero = graph.constant(node.input(3))
        if zero is None or (zero.size != 1 and zero.shape != match.shape[:1]):
            raise UnsupportedError("its weights' zero point is not a constant, or one for each column")
    cast = graph.only_reader(node.writes[0])
    if cast and cast.op == "Cast" and cast.attribute("to") == onnx.TensorProto.FLOAT:
        match.result = np.dtype(np.float32)
        match.absorb("cast", cast)
    return match


PRODUCTS: dict[str, Callable[[Graph, Node], Match]] = {
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MatMulInteger": _matmul_integer,
}


def match_at(graph: Graph, node: Node) -> Match:
    """A product with its bias and activation. UnsupportedError gives the reason for leaving it."""
    match = PRODUCTS[node.op](graph, node)
    if match.dtype.kind != "f" or match.add or match.alpha != 1:
        return match
    add, other = _next(graph, match, "Add")
    if add and match.bias is None and _take_bias(graph, match, other):
        match.absorb("bias", add)
    if found := activations.following(graph, match.writes[0], match.result):
        match.activation, nodes = found
        match.absorb(str(match.activation), *nodes)
    return match


def quantizers(graph: Graph, matches: Collection[Match]) -> list[Quantizer]:
    """Those that make a match's src."""
    found = []
    for node in dict.fromkeys(graph.writer.get(match.src) for match in matches):
        if node and node.op == "DynamicQuantizeLinear" and (len(node.inputs), len(node.writes)) == (1, 3):
            found.append(quantizer := Quantizer([node], []))
            for reader in graph.readers[scale := node.writes[1]]:
                if reader.op == "Mul" and len(reader.inputs) == 2 and len(reader.writes) == 1:
                    factor = graph.constant(reader.inputs[reader.inputs[0] == scale])
                    if factor is not None and factor.dtype == np.float32:
                        quantizer.nodes.append(reader)
                        quantizer.factors.append(factor)
    return found


def extend(graph: Graph, match: Match, ready: Callable[[str], bool], claimed: Collection[Node]) -> None:
    """Take in a Mul, then an Add, by values that are `ready` when the product is due."""
    if match.transpose_result:
        return
    for op, slot in (("Mul", "mul"), ("Add", "add")):
        node, other = _next(graph, match, op)
        if node and node not in claimed and match.result.kind == "f" and not match.add and ready(other):
            setattr(match, slot, other)
            match.absorb(slot, node)


def _next(graph: Graph, match: Match, op: str) -> tuple[Node | None, str]:
    """The binary node that alone reads the match's result, and its other operand."""
    node = graph.only_reader(match.writes[0])
    if node and node.op == op and len(node.inputs) == len(node.reads) == 2:
        return node, node.inputs[node.inputs[0] == match.writes[0]]
    return None, ""


def _take_bias(graph: Graph, match: Match, name: str, factor: float = 1.0) -> bool:
    """Make a constant the bias, if it varies only with the output channel."""
    value, oc = graph.constant(name), match.shape[0]
    if value is None or value.dtype != match.dtype or match.alpha != 1:
        return False
    axis = -1
    if match.transpose_result:
        # The channels are the rows, unless src is a vector, so its rank must be known.
        declared = graph.inputs.get(match.src)
        rank = len(declared.type.tensor_type.shape.dim) if declared else 0
        if not rank and match.nodes[0].op != "Gemm":
            return False
        axis = -1 if rank == 1 else -2
    if value.size != 1 and not (value.ndim >= -axis and value.size == value.shape[axis] == oc):
        return False
    match.bias = np.broadcast_to(value.reshape(-1).astype(np.float32) * np.float32(factor), oc)
    match.rank = value.ndim
    return True
