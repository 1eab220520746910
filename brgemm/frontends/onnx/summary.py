"""The report of who runs which of a graph's layers."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from brgemm.frontends.onnx.ort.cuts import Tally, is_product, products_within
from brgemm.frontends.onnx.patterns.search import Findings
from brgemm.frontends.onnx.reading import numpy_operators
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.frontends.report import Fusion, Left, Report, Taken

# Operators that do no work worth a row, whatever constants they read.
MOVING = (*numpy_operators.OPERATORS, "Pad")


def describe(findings: Findings) -> Report:
    graph = findings.context.graph
    place = {node: index for index, node in enumerate(graph.nodes)}
    tasks = sorted((task for task in findings.tasks if task.what), key=lambda task: place[task.nodes[0]])
    weights = {node: _count_weights(graph, node) for node in graph.nodes if is_product(node)}
    taken = sum(count for node, count in weights.items() if node in findings.claimed)
    return Report(
        taken=tuple(Taken(task.name, task.what) for task in tasks),
        fusions=tuple(Fusion(task.name, ", ".join(task.fusions)) for task in tasks if task.fusions),
        left=tuple(_left(graph, findings.reasons, taken=findings.claimed)),
        nbytes=sum(layer.nbytes for layer in findings.context.layers.values()),
        share=taken / sum(weights.values()) if any(weights.values()) else None,
    )


def nothing_taken(graph: Graph, reasons: Mapping[Node, str], obstacle: str) -> Report:
    """`obstacle` is the reason for the products that have none of their own."""
    general = {node: obstacle for node in graph.nodes if obstacle and is_product(node)}
    return Report(left=tuple(_left(graph, {**general, **reasons}, taken=())), share=0)


def after_runs(report: Report, tally: Tally) -> Report:
    """With the share of the multiply-adds, once there are some and if all could be counted."""
    total = tally.taken + tally.left
    return (
        replace(report, share=tally.taken / total, share_of="multiply-adds")
        if total and tally.complete
        else report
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
        elif is_product(node) or (node.op not in MOVING and _count_weights(graph, node)):
            yield Left(node.name, f"no pattern starts with {node.op}")


def _count_weights(graph: Graph, node: Node) -> int:
    """The elements of its constant inputs that are more than a row."""
    shapes = ([size or 1 for size in graph.shape(name)] for name in node.inputs if name in graph.static)
    return sum(math.prod(shape) for shape in shapes if sum(size > 1 for size in shape) > 1)
