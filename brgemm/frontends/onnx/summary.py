"""The report of who runs which of a graph's layers."""

from collections.abc import Iterator, Mapping, Sequence

import onnx

from brgemm.frontends.onnx.graph import Graph, Node
from brgemm.frontends.onnx.patterns import PRODUCTS, Match, Quantizer
from brgemm.frontends.report import Fusion, Left, Report, Taken
from brgemm.primitives.layer import InnerProduct


def describe(
    graph: Graph,
    layers: Mapping[Match, InnerProduct],
    quantizers: Sequence[Quantizer],
    reasons: Mapping[Node, str],
) -> Report:
    taken = {node for units in (layers, quantizers) for unit in units for node in unit.nodes}
    quantized = {quantizer.writes[0] for quantizer in quantizers}
    fusions = {match: ["quantize"] * (match.src in quantized) + match.fusions for match in layers}
    functions = {(f.domain, f.name): f.node for f in graph.model.proto.functions}

    def products_within(node: Node) -> Iterator[Node]:
        bodies: list[Sequence[onnx.NodeProto]] = [subgraph.node for subgraph in node.subgraphs]
        bodies.append(functions.get((node.proto.domain, node.proto.op_type), ()))
        for inner in (Node(proto) for body in bodies for proto in body):
            yield from [inner] if inner.op in PRODUCTS else products_within(inner)

    left = []
    for node in graph.nodes:
        shapes = (graph.dense[name].dims for name in node.inputs if name in graph.dense)
        has_matrix = any(sum(size > 1 for size in shape) > 1 for shape in shapes)
        if node in reasons:
            left.append(Left(node.name, reasons[node]))
        elif inside := list(products_within(node)):
            left += [Left(inner.name, f"it is inside the {node.op} {node.name}") for inner in inside]
        elif has_matrix and node not in taken and graph.static.isdisjoint(node.writes):
            left.append(Left(node.name, f"no pattern starts with {node.op}"))
    return Report(
        tuple(Taken(m.name, f"{m.nodes[0].op}, {m.shape[1]} -> {m.shape[0]}, {m.dtype}") for m in layers),
        tuple(Fusion(match.name, ", ".join(what)) for match, what in fusions.items() if what),
        tuple(left),
        sum(layer.nbytes for layer in set(layers.values())),
    )
