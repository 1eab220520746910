"""The report of who runs which of a graph's layers."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from brgemm.frontends.onnx.ort.cuts import is_product, products_within
from brgemm.frontends.onnx.patterns.search import Findings
from brgemm.frontends.onnx.patterns.tasks import Task
from brgemm.frontends.onnx.reading import numpy_operators
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.frontends.onnx.walk import Tally
from brgemm.frontends.report import Cut, Fusion, Left, Report, Taken, Unfused
from brgemm.graph.running import ExplainedStep

AS_NODES = {"gate": "mul", "residual": "add"}  # a program's words
RISC_V_LEAD = 8  # about how many times longer ONNX Runtime's scalar code takes for a product


def describe(top: Findings, stock_threads: int) -> Report:
    tasks = list[Task]()
    left = list[Left]()
    cuts = list[Cut]()
    for findings in top.everywhere():
        graph = findings.context.graph
        place = {node: index for index, node in enumerate(graph.nodes)}
        tasks += sorted((task for task in findings.tasks if task.what), key=lambda task: place[task.nodes[0]])
        left += _left(graph, findings.reasons, taken=findings.claimed)
        cuts += [_cut(nodes, stock_threads if findings is top else 1) for nodes in findings.cuts]
    weights = _weights(top)
    return Report(
        taken=tuple(Taken(task.name, task.what) for task in tasks),
        fusions=tuple(Fusion(task.name, ", ".join(task.fusions)) for task in tasks if task.fusions),
        left=tuple(left),
        nbytes=sum(layer.nbytes for layer in top.context.layers.values()),
        share=weights[True] / weights.total() if weights.total() else None,
        unfused=tuple(Unfused(task.name, task.unfused) for task in tasks if task.unfused),
        cuts=tuple(cuts),
    )


def _cut(nodes: list[Node], threads: int) -> Cut:
    counts = Counter(node.proto.op_type for node in nodes)
    what = ", ".join(op if count == 1 else f"{count} {op}" for op, count in counts.items())
    return Cut(nodes[0].name, what + "; ONNX Runtime has the threads" * (threads > 1))


def _weights(top: Findings) -> Counter[bool]:
    """The weights of the products that are taken, and of those that are not."""
    weights = Counter[bool]()
    for findings in top.everywhere():
        graph = findings.context.graph
        for node in graph.nodes:
            if node not in findings.branches and (is_product(node) or products_within(graph, node)):
                weights[node in findings.claimed] += _count_weights(graph, node)
    return weights


def is_mostly_left(findings: Findings) -> bool:
    """Whether ONNX Runtime's products would take longer than ours, to judge by their weights."""
    weights = _weights(findings)
    lead = RISC_V_LEAD if findings.context.options.target.isa.arch == "riscv64" else 1
    return not findings.branches and weights[False] * lead > weights[True]


def nothing_taken(graph: Graph, reasons: Mapping[Node, str], obstacle: str) -> Report:
    """`obstacle` is the reason for the products that have none of their own."""
    general = {node: obstacle for node in graph.nodes if obstacle and is_product(node)}
    return Report(left=tuple(_left(graph, {**general, **reasons}, taken=())), share=0)


def after_runs(report: Report, tally: Tally, steps: Mapping[str, ExplainedStep]) -> Report:
    """With what the programs fused, and the share of the multiply-adds if all could be counted."""
    steps = dict(steps)  # which another thread may be adding to
    fusions = {row.name: [row.what] for row in report.fusions}
    for name, step in steps.items():
        if step.fused:
            fusions.setdefault(name, []).extend(AS_NODES.get(word, word) for word in step.fused)
    more = replace(
        report,
        fusions=tuple(Fusion(name, ", ".join(words)) for name, words in fusions.items()),
        unfused=(*report.unfused, *(Unfused(name, step.apart) for name, step in steps.items() if step.apart)),
        time_in_cuts=min(tally.seconds_in_cuts / tally.seconds, 1) if report.cuts and tally.seconds else None,
    )
    total = tally.taken + tally.left
    return (
        replace(more, share=tally.taken / total, share_of="multiply-adds")
        if total and tally.complete
        else more
    )


def _left(graph: Graph, reasons: Mapping[Node, str], taken: Collection[Node]) -> Iterator[Left]:
    """Every product, and every other node that has a reason or what look like weights."""
    for node in graph.nodes:
        if node in taken:
            continue
        if not graph.static.isdisjoint(node.writes):
            if is_product(node):
                yield Left(node.name, "its operands are constant, so ONNX Runtime computes it once")
        elif node in reasons:
            yield Left(node.name, reasons[node])
        elif inside := products_within(graph, node):
            yield from (Left(inner.name, f"it is inside the {node.op} {node.name}") for inner in inside)
        elif is_product(node) or (node.op not in numpy_operators.OPERATORS and _count_weights(graph, node)):
            yield Left(node.name, f"no pattern starts with {node.op}")


def _count_weights(graph: Graph, node: Node) -> int:
    """The elements of its constant inputs that are more than a row."""
    shapes = [[size or 1 for size in graph.shape(name)] for name in node.reads if name in graph.static]
    shapes += [list(tensor.dims) for body in node.subgraphs for tensor in body.initializer]
    return sum(math.prod(shape) for shape in shapes if sum(size > 1 for size in shape) > 1)
