"""A model's graph as edges: who makes each value, who reads it, and which values are constant."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError
from brgemm.frontends.onnx.model import Model

STANDARD = ("", "ai.onnx")
RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")  # how the operators' names start
CONSTANT_TYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


class Node:
    def __init__(self, proto: onnx.NodeProto) -> None:
        self.proto = proto
        self.op: str = proto.op_type if proto.domain in STANDARD else f"{proto.domain}.{proto.op_type}"
        self.inputs: tuple[str, ...] = tuple(proto.input)
        self.writes: tuple[str, ...] = tuple(filter(None, proto.output))
        self.name: str = proto.name or next(iter(self.writes), self.op)
        self.subgraphs: list[onnx.GraphProto] = [
            graph for a in proto.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)
        ]
        outer = (name for graph in self.subgraphs for name in _outer_reads(graph))
        self.reads: tuple[str, ...] = tuple(filter(None, dict.fromkeys([*self.inputs, *outer])))

    def input(self, index: int) -> str:
        """Empty if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        return next((helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name), default)


def _outer_reads(graph: onnx.GraphProto) -> Iterator[str]:
    nodes = [Node(proto) for proto in graph.node]
    local = {
        *(value.name for value in graph.input),
        *(tensor.name for tensor in graph.initializer),
        *(tensor.values.name for tensor in graph.sparse_initializer),
        *(name for node in nodes for name in node.writes),
    }
    reads = [*(name for node in nodes for name in node.reads), *(value.name for value in graph.output)]
    return (name for name in reads if name not in local)


class Graph:
    """The nodes that the outputs depend on. `fed` names the initializers that the caller overrides."""

    def __init__(self, model: Model, fed: Collection[str] = ()) -> None:
        self.model, graph = model, model.proto.graph
        self.opset = max((o.version for o in model.proto.opset_import if o.domain in STANDARD), default=0)
        self.dense = {x.name: x for x in graph.initializer if x.name not in fed}
        self.sparse = {x.values.name: x for x in graph.sparse_initializer if x.values.name not in fed}
        self.static = {*self.dense, *self.sparse}  # the values that are the same in every run
        self.inputs = {value.name: value for value in graph.input if value.name not in self.static}
        self.outputs = dict.fromkeys(value.name for value in graph.output)

        self.writer: dict[str, Node] = {}
        for node in map(Node, graph.node):
            for name in node.writes:
                if name in self.writer or name in self.inputs or name in self.static:
                    raise InvalidArgumentError(f"the model defines {name!r} twice")
                self.writer[name] = node
        self.nodes = self.ancestors(self.outputs)
        self.readers: defaultdict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                self.readers[name].append(node)
            pure = node.op == node.proto.op_type and not node.subgraphs and not node.op.startswith(RANDOM)
            if pure and self.static.issuperset(node.reads) and onnx.defs.has(node.op):
                self.static.update(node.writes)
        for name in (*self.readers, *self.outputs):
            if not (name in self.writer or name in self.inputs or name in self.static):
                raise InvalidArgumentError(f"the model reads {name!r}, which nothing defines")

    def ancestors(self, names: Iterable[str]) -> list[Node]:
        """The nodes that these values depend on, each after those that it reads from."""
        edges: dict[Node, list[Node]] = {}
        waiting = [self.writer[name] for name in names if name in self.writer]
        while waiting:
            if (node := waiting.pop()) not in edges:
                edges[node] = [self.writer[name] for name in node.reads if name in self.writer]
                waiting += edges[node]
        try:
            return list(TopologicalSorter(edges).static_order())
        except CycleError as error:
            raise InvalidArgumentError(f"the model has a cycle through {error.args[1][0].name!r}") from None

    def private(self, name: str, nodes: Collection[Node]) -> bool:
        """Whether nothing but `nodes` needs this value."""
        return name not in self.outputs and all(reader in nodes for reader in self.readers[name])

    def only_reader(self, name: str) -> Node | None:
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def constant(self, name: str) -> Array | None:
        """An initializer or a Constant, also through the Identity and Transpose nodes of exporters."""
        if name in self.dense:
            return self._array(self.dense[name])
        if name not in self.static or not (node := self.writer.get(name)):
            return None
        if node.op == "Constant":
            for a in node.proto.attribute:
                if a.name == "value":
                    return self._array(a.t)
                if a.name in CONSTANT_TYPES:
                    return np.array(helper.get_attribute_value(a), CONSTANT_TYPES[a.name])
        elif node.op in ("Identity", "Transpose") and (value := self.constant(node.input(0))) is not None:
            order = node.attribute("perm", range(value.ndim)[:: -1 if node.op == "Transpose" else 1])
            return value.transpose(order) if sorted(order) == list(range(value.ndim)) else None
        return None

    def scalar(self, name: str) -> Array | None:
        """A constant that leaves the shape of any layer's result alone, as a 0-D array."""
        value = self.constant(name)
        return value.reshape(()) if value is not None and value.shape in ((), (1,)) else None

    def _array(self, tensor: onnx.TensorProto) -> Array:
        source = tensor
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            source = onnx.TensorProto()  # reading fills the message in
            source.CopyFrom(tensor)
        try:
            return numpy_helper.to_array(source, self.model.folder)
        except (OSError, KeyError, TypeError, ValueError, onnx.checker.ValidationError) as error:
            raise InvalidArgumentError(f"the tensor {tensor.name!r} cannot be read: {error}") from error
