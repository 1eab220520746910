"""A node of a graph, with the values that it reads and writes."""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import helper

INTERNAL = "brgemm.internal/"  # starts the names that are not the model's
STANDARD = ("", "ai.onnx")  # domains
# ONNX Runtime's copies of standard operators, which take more types in old opsets.
ALIASES = {f"com.microsoft.{op}": op for op in ("QuantizeLinear", "DequantizeLinear")}


class Node:
    def __init__(self, proto: onnx.NodeProto) -> None:
        self.proto = proto
        op = proto.op_type if proto.domain in STANDARD else f"{proto.domain}.{proto.op_type}"
        self.op: str = ALIASES.get(op, op)
        self.inputs: tuple[str, ...] = tuple(proto.input)
        self.writes: tuple[str, ...] = tuple(filter(None, proto.output))
        self.name: str = proto.name or next(iter(self.writes), self.op)
        self.subgraphs: list[onnx.GraphProto] = [
            graph for a in proto.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)
        ]
        outer = (name for graph in self.subgraphs for name in outer_reads(graph))
        self.reads: tuple[str, ...] = tuple(filter(None, dict.fromkeys([*self.inputs, *outer])))

    def input(self, index: int) -> str:
        """Empty if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def output(self, index: int) -> str:
        """Empty if it is left out."""
        return self.proto.output[index] if index < len(self.proto.output) else ""

    def other_input(self, name: str) -> str:
        """The second operand of a binary node, beside this one."""
        first, second = self.inputs
        return second if first == name else first

    def attribute(self, name: str, default: Any = None) -> Any:
        """Text comes as `str`."""
        value = next((helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name), default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def outer_reads(graph: onnx.GraphProto) -> Iterator[str]:
    """The values that a subgraph reads from the graphs round it."""
    nodes = [Node(proto) for proto in graph.node]
    local = {
        *(value.name for value in graph.input),
        *(tensor.name for tensor in graph.initializer),
        *(tensor.values.name for tensor in graph.sparse_initializer),
        *(name for node in nodes for name in node.writes),
    }
    reads = [*(name for node in nodes for name in node.reads), *(value.name for value in graph.output)]
    return (name for name in reads if name not in local)
