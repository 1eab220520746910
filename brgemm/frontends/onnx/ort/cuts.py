"""A cut is nodes that ONNX Runtime runs in one go. Their multiply-adds are counted, for the report."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from onnx import helper

from brgemm.frontends.onnx.reading import inference
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import INTERNAL, Node
from brgemm.frontends.onnx.walk import Tally

Run: TypeAlias = Callable[..., Any]  # takes RunOptions or None, and then what a cut reads
Shape: TypeAlias = list[int]
Formula: TypeAlias = Callable[[Shape, Shape], float]  # of the shapes of a node's first two inputs
# Words in the names of the operators that multiply and add.
PRODUCTS = ("MatMul", "Gemm", "Conv", "Einsum", "Attention", "LSTM", "GRU", "RNN", "MoE")


@dataclass(eq=False)
class Cut:
    """The nodes of one session, but for those that make its constants."""

    nodes: list[Node]
    reads: tuple[str, ...]
    writes: tuple[str, ...]  # what later tasks, or the caller, want of it


def is_product(node: Node) -> bool:
    return any(word in node.proto.op_type for word in PRODUCTS)


def _matmul(node: Node) -> Formula:
    flipped = bool(node.attribute("transA"))

    def count(a: Shape, b: Shape) -> float:
        depth = a[-2] if flipped and len(a) > 1 else a[-1]
        batch = math.prod(np.broadcast_shapes(a[:-2], b[:-2]))
        return batch * math.prod(a[-2:]) * math.prod(b[-2:]) / max(depth, 1)

    return count


def _convolution(node: Node) -> Formula:
    """As if the padding kept the size."""
    stride = 1 if node.op == "ConvTranspose" else math.prod(node.attribute("strides", ()))
    return lambda x, wei: x[0] * math.prod(x[2:]) * math.prod(wei) / stride


FORMULAS: dict[str, Callable[[Node], Formula]] = {
    **dict.fromkeys(("MatMul", "Gemm", "MatMulInteger", "FusedMatMul", "FusedGemm"), _matmul),
    **dict.fromkeys(("Conv", "ConvTranspose", "ConvInteger", "FusedConv"), _convolution),
}


def add_meters(graph: Graph, cut: Cut, tally: Tally) -> Callable[[Run], Run]:
    """Make a cut give the shapes of its products' inputs too. Gives a wrapper that counts its runs."""
    formulas = {}
    for node in cut.nodes:
        if node.proto.op_type in FORMULAS:
            formulas[node] = FORMULAS[node.proto.op_type](node)
        elif is_product(node) or products_within(graph, node):
            tally.complete = False
    first = len(cut.writes)
    for node in formulas:
        for index in range(2):
            shape = f"{INTERNAL}{node.writes[0]}/shape/{index}"
            graph.types[shape] = inference.Type(dtype=np.dtype(np.int64))
            cut.nodes.append(Node(helper.make_node("Shape", [node.input(index)], [shape])))
            cut.writes += (shape,)
    counts = list(formulas.values())

    def counted(run: Run, *operands: Any) -> Any:
        start = time.perf_counter()
        results = run(*operands)
        tally.seconds_in_cuts += time.perf_counter() - start
        if counts:
            shapes = [shape.tolist() for shape in results[first:]]
            tally.left += sum(f(a, b) for f, a, b in zip(counts, shapes[::2], shapes[1::2], strict=True))
        return results

    return lambda run: partial(counted, run)


def products_within(graph: Graph, node: Node) -> list[Node]:
    """Those in its subgraphs, or in the function that it calls."""
    found, waiting = [], [node]
    while waiting:
        for inner in (Node(proto) for body in graph.bodies(waiting.pop()) for proto in body):
            if graph.bodies(inner):
                waiting.append(inner)
            elif is_product(inner):
                found.append(inner)
    return found
