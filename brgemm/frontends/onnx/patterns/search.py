"""Finds the tasks that can stand for a graph's nodes. A new operator is a function, and a row of STARTS."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import methodcaller
from typing import TypeAlias

import numpy as np

from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns import (
    activations,
    attention,
    attention_nodes,
    convolutions,
    integers,
    norms,
    products,
    rows,
)
from brgemm.frontends.onnx.patterns.tasks import Context, Settings, Spelling, Task
from brgemm.frontends.onnx.reading import numpy_operators
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import INTERNAL, Node

# Gives the tasks, or none if the node is not the pattern's. UnsupportedError is the reason for leaving it.
Pattern: TypeAlias = Callable[[Context, Node], list[Task]]

# Declared as expressions, so they are found from their last node.
ENDS: list[Pattern] = [attention.spelt_out, norms.spelt_out]
# Found from their first node, and take in what follows it.
STARTS: dict[str, Pattern] = {
    "MatMul": products.matmul,
    "Gemm": products.matmul,
    "MatMulInteger": integers.matmul_integer,
    "QLinearMatMul": integers.qlinear_matmul,
    "com.microsoft.FusedMatMul": products.matmul,
    "com.microsoft.FusedGemm": products.matmul,
    "com.microsoft.MatMulNBits": products.matmul_nbits,
    "com.microsoft.MatMulIntegerToFloat": integers.matmul_integer_to_float,
    "com.microsoft.DynamicQuantizeMatMul": integers.dynamic_quantize_matmul,
    "com.microsoft.QGemm": integers.qlinear_matmul,
    "Conv": convolutions.convolution,
    "ConvTranspose": convolutions.transposed,
    "com.microsoft.FusedConv": convolutions.convolution,
    "Attention": attention_nodes.standard,
    "com.microsoft.Attention": attention_nodes.with_projection,
    "com.microsoft.MultiHeadAttention": attention_nodes.multi_head,
    "com.microsoft.GroupQueryAttention": attention_nodes.grouped,
    **dict.fromkeys(norms.NODES, norms.one_node),
    **dict.fromkeys(norms.WITH_SKIP, norms.with_skip),
    "QuantizeLinear": integers.quantize_linear,
    "Softmax": rows.softmax,
}
FIRST_OPSET = 7  # before it, broadcasting had other rules


@dataclass
class Findings:
    context: Context
    tasks: list[Task] = field(default_factory=list)  # of two that write a value, the later one counts
    reasons: dict[Node, str] = field(default_factory=dict)  # for leaving a node to ONNX Runtime
    claimed: set[Node] = field(default_factory=set)

    def attempt(self, pattern: Pattern, node: Node) -> None:
        if node in self.claimed:
            return
        try:
            with np.errstate(all="ignore"):
                tasks = pattern(self.context, node)
        except UnsupportedError as error:
            self.reasons[node] = str(error)
        else:
            self.tasks += tasks
            self.claimed.update(node for task in tasks for node in task.nodes)


def obstacle(graph: Graph) -> str:
    """The reason for not looking at a graph at all, if there is one."""
    if 0 < graph.opset < FIRST_OPSET:
        return f"the model's opset is before {FIRST_OPSET}"
    if any(str(name).startswith(INTERNAL) for name in graph.types):
        return f"the model has names that start with {INTERNAL}"
    return "" if graph.types else "the types in the model cannot be inferred"


def find(graph: Graph, settings: Settings) -> Findings:
    nodes = [node for node in graph.nodes if graph.static.isdisjoint(node.writes)]
    computing = [node for node in nodes if graph.sizes.isdisjoint(node.writes)]
    spellings = _spellings(graph, computing)
    fusable = {found.x: found for found in spellings.values() if graph.private(found.x, found.nodes)}
    context = Context(graph, settings, fusable)
    findings = Findings(context, [_in_numpy(context, node) for node in nodes if _has_numpy_form(graph, node)])
    for node in reversed(computing):  # so that the longest match comes first
        for pattern in ENDS:
            findings.attempt(pattern, node)
    for node in nodes:
        if node.op in STARTS and graph.dtype(node.output(0)) is None:  # so it may not even be valid
            findings.reasons[node] = "its result is not known to be of one of NumPy's types"
        elif node.op in STARTS:
            findings.attempt(STARTS[node.op], node)
    for node in spellings:
        findings.attempt(lambda context, last: rows.lone_activation(context, spellings[last]), node)
    return findings


def _spellings(graph: Graph, nodes: list[Node]) -> dict[Node, Spelling]:
    """Each activation by its last node, but for those inside others: SiLU has a sigmoid."""
    found, inside = dict[Node, Spelling](), set[Node]()
    for node in reversed(nodes):
        if node not in inside and (spelling := activations.ending_at(graph, node)):
            found[node] = spelling
            inside.update(spelling.nodes)
    return found


def _has_numpy_form(graph: Graph, node: Node) -> bool:
    if node.op not in numpy_operators.OPERATORS or len(node.writes) != len(node.proto.output):
        return False
    types = [graph.dtype(name) for name in (*node.reads, *node.writes)]
    if any(dtype is None for dtype in types):
        return False
    # NumPy computes on float16 in software.
    return node.op not in numpy_operators.ARITHMETIC or np.float16 not in types


def _in_numpy(context: Context, node: Node) -> Task:
    """The task for such a node, by a quicker way where there is one."""
    run = numpy_operators.OPERATORS[node.op](node)
    sizes = context.graph.constant(node.input(1)) if node.op == "Reshape" else None
    if sizes is not None and ((sizes > 0) | (sizes == -1)).all():
        return Task([node], node.inputs[:1], node.writes, methodcaller("reshape", sizes.tolist()), cheap=True)
    if node.op in rows.BINARY and context.graph.dtype(node.writes[0]) == np.float32:
        with suppress(UnsupportedError):
            run = rows.binary(context, node.op, np.dtype(np.float32))
    return Task([node], node.inputs, node.writes, run, cheap=True)
