"""Finds the tasks that stand for a graph's nodes. A new operator is a function, and a row of OPERATORS."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns import (
    activations,
    attention,
    attention_nodes,
    convolutions,
    dynamic,
    elementwise,
    images,
    integer_convolutions,
    integers,
    levels,
    norms,
    products,
)
from brgemm.frontends.onnx.patterns.tasks import Context, Task
from brgemm.frontends.onnx.reading.graph import Graph, ancestors
from brgemm.frontends.onnx.reading.model import UnreadableError
from brgemm.frontends.onnx.reading.node import INTERNAL, Node

# Gives the tasks, or none if the node is not the pattern's. UnsupportedError is the reason for leaving it.
Pattern: TypeAlias = Callable[[Context, Node], list[Task]]

# Declared as expressions, so they are found from their last node.
SPELT_OUT: list[Pattern] = [attention.spelt_out, norms.spelt_out]
# Found from their first node, and may take in what follows it.
OPERATORS: dict[str, Pattern] = {
    "MatMul": products.matmul,
    "Gemm": products.matmul,
    "MatMulInteger": dynamic.matmul_integer,
    "QLinearMatMul": integers.qlinear_matmul,
    "com.microsoft.FusedMatMul": products.matmul,
    "com.microsoft.FusedGemm": products.matmul,
    "com.microsoft.MatMulNBits": products.matmul_nbits,
    "com.microsoft.MatMulIntegerToFloat": dynamic.matmul_integer_to_float,
    "com.microsoft.DynamicQuantizeMatMul": dynamic.dynamic_quantize_matmul,
    "com.microsoft.QGemm": integers.qlinear_matmul,
    "DynamicQuantizeLinear": dynamic.dynamic_quantize_linear,
    "Conv": integer_convolutions.conv,
    "QLinearConv": integer_convolutions.qlinear_conv,
    "ConvInteger": integer_convolutions.conv_integer,
    "ConvTranspose": convolutions.transposed,
    "com.microsoft.FusedConv": convolutions.convolution,
    "Attention": attention_nodes.standard,
    "com.microsoft.Attention": attention_nodes.with_projection,
    "com.microsoft.MultiHeadAttention": attention_nodes.multi_head,
    "com.microsoft.GroupQueryAttention": attention_nodes.grouped,
    **dict.fromkeys(norms.NODES, norms.one_node),
    **dict.fromkeys(norms.WITH_SKIP, norms.with_skip),
    **dict.fromkeys(("MaxPool", "AveragePool", "com.microsoft.QLinearAveragePool"), images.pool),
    **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool"), images.global_pool),
    "com.microsoft.QLinearGlobalAveragePool": images.global_pool,
    "ReduceMean": images.spatial_mean,
    **dict.fromkeys(("Resize", "Upsample"), images.resize),
    "Pad": images.pad,
    "BatchNormalization": elementwise.batch_norm,
    "Softmax": elementwise.softmax,
    **dict.fromkeys(("Sin", "Cos"), elementwise.rotary_table),
    "PRelu": elementwise.prelu,
    **dict.fromkeys(("Swish", "com.microsoft.QuickGelu"), elementwise.swish),
    **dict.fromkeys(activations.WITH_BIAS, elementwise.gelu_with_bias),
}
FIRST_OPSET = 7  # before it, broadcasting had other rules


@dataclass
class Findings:
    context: Context
    tasks: list[Task] = field(default_factory=list)  # of two that write a value, the later one counts
    reasons: dict[Node, str] = field(default_factory=dict)  # for leaving a node to ONNX Runtime
    claimed: set[Node] = field(default_factory=set)
    branches: dict[Node, list["Findings"]] = field(default_factory=dict)  # of each If that is entered
    cuts: list[list[Node]] = field(default_factory=list)  # once the graph has been cut

    def everywhere(self) -> Iterator["Findings"]:
        """These, and those of all the branches."""
        yield self
        for branches in self.branches.values():
            for branch in branches:
                yield from branch.everywhere()

    @property
    def has_layers(self) -> bool:
        return any(task.what for findings in self.everywhere() for task in findings.tasks)

    def writers(self) -> dict[str, Task | Node]:
        """What gives each value that is not constant: a task, or else its node."""
        graph = self.context.graph
        nodes = {name: node for name, node in graph.writer.items() if name not in graph.static}
        return {**nodes, **{name: task for task in self.tasks for name in task.writes}}

    def left(self) -> list[Node]:
        """The nodes that only ONNX Runtime can run, here and in the branches."""
        return [
            unit
            for findings in self.everywhere()
            for unit in ancestors(findings.context.graph.outputs, findings.writers())
            if isinstance(unit, Node) and unit not in findings.branches
        ]

    def attempt(self, pattern: Pattern, node: Node) -> None:
        if node in self.claimed:
            return
        try:
            with np.errstate(all="ignore"):
                tasks = pattern(self.context, node)
        except UnreadableError:
            raise
        except (UnsupportedError, ValueError) as error:  # ONNX Runtime may still have an answer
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


def find(context: Context) -> Findings:
    graph = context.graph
    nodes = [node for node in graph.nodes if graph.static.isdisjoint(node.writes)]
    computing = [node for node in nodes if graph.sizes.isdisjoint(node.writes)]
    spellings = activations.find(graph, computing)
    context.activations.update((spelling.x, spelling) for spelling in spellings.values())
    spelt = {node for spelling in spellings.values() for node in spelling.nodes}

    findings = Findings(context, [task for node in nodes for task in elementwise.cheap(context, node)])
    for node in reversed(computing):  # so that the longest match comes first
        for pattern in SPELT_OUT:
            findings.attempt(pattern, node)
    for node in nodes:
        if node.op in OPERATORS and graph.dtype(node.output(0)) is None:  # so it may not even be valid
            findings.reasons[node] = "its result is not known to be of one of NumPy's types"
        elif node.op in OPERATORS and node not in spelt:
            findings.attempt(OPERATORS[node.op], node)
        elif node.op == "If":
            findings.attempt(lambda context, node: _enter(findings, node), node)
    follower = levels.Follower(context, spellings)
    for node in computing:
        findings.attempt(follower.visit, node)
    for node in spellings:
        findings.attempt(lambda context, last: elementwise.lone_activation(context, spellings[last]), node)
    return findings


def _enter(findings: Findings, node: Node) -> list[Task]:
    """Look into an If's branches. Its task comes later, when they have been cut."""
    context = findings.context
    branches = []
    for name in ("then_branch", "else_branch"):
        if not (body := node.attribute(name)) or len(body.output) != len(node.proto.output) or body.input:
            return []
        graph = Graph(context.graph.model, within=(context.graph, body))
        if reason := obstacle(graph):
            raise UnsupportedError(reason)
        branches.append(find(replace(context, graph=graph, activations={})))
    if any(x.has_layers for x in branches) or not any(x.left() for x in branches):
        findings.branches[node] = branches
        findings.claimed.add(node)
    return []
