"""A model's graph as edges: who makes each value, who reads it, its type, and which values are constant."""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.frontends.expressions import Made, is_number
from brgemm.frontends.onnx.reading import inference, numpy_operators
from brgemm.frontends.onnx.reading.model import NUMERIC, Model
from brgemm.frontends.onnx.reading.node import STANDARD, Node, outer_reads
from brgemm.frontends.onnx.reading.wire import LARGE
from brgemm.frontends.spellings import HARD_GATE

RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")  # how the operators' names start
# The longest chain that is walked again for each of its readers. Longer ones would take quadratic time.
NEAR = 32
MOST_FOLDED = 2**24  # bytes of large folded constants that are kept, as later ones may follow from them
ROW_MEAN = "RowMean"  # in an expression, a ReduceMean that keeps the last axis, with a size of 1
CONSTANT_TYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


class Unit(Protocol):
    """A node, or a task that stands for some."""

    @property
    def name(self) -> str: ...
    @property
    def reads(self) -> tuple[str, ...]: ...


U = TypeVar("U", bound=Unit)


def ancestors(names: Iterable[str], writer: Mapping[str, U], known: Collection[str] = ()) -> list[U]:
    """The units that these values need beside those `known`, each soon after those that it reads from."""
    done: dict[U, None] = {}
    path: dict[U | None, Any] = {None: iter(names)}  # each open unit, with the values that it has yet to get
    while path:
        unit, waiting = next(reversed(path.items()))
        sources = (writer[name] for name in waiting if name in writer and name not in known)
        source = next((source for source in sources if source not in done), None)
        if source is None:
            path.popitem()
            if unit is not None:
                done[unit] = None
        elif source in path:
            raise InvalidArgumentError(f"the model has a cycle through {source.name!r}")
        else:
            path[source] = iter(source.reads)
    return list(done)


class Graph:
    """The nodes that the outputs depend on. `fed` names the initializers that the caller overrides.

    With `within`, it is a branch of an If in another graph.
    """

    def __init__(
        self, model: Model, fed: Collection[str] = (), within: "tuple[Graph, onnx.GraphProto] | None" = None
    ) -> None:
        self.model = model
        graph = within[1] if within else model.proto.graph
        self.opset = max((o.version for o in model.proto.opset_import if o.domain in STANDARD), default=0)
        self.dense = {x.name: x for x in graph.initializer if x.name not in fed}  # and Constant nodes' values
        self.sparse = {x.values.name: x for x in graph.sparse_initializer if x.values.name not in fed}
        self.static = {*self.dense, *self.sparse}  # the values that are the same in every run
        self.inputs = {value.name: value for value in graph.input if value.name not in self.static}
        self.results = tuple(value.name for value in graph.output)
        self.outputs = dict.fromkeys(self.results)  # each of those once
        self._functions = {(function.domain, function.name): function for function in model.proto.functions}
        self.writer: dict[str, Node] = {}
        self._scope = object()
        self._inherited: dict[str, Hashable] = {}  # the keys of outer constants
        if within:
            self._inherit(*within)
        for node in map(Node, graph.node):
            self._define(node)
        self.nodes = ancestors(self.outputs, self.writer)
        self.readers: defaultdict[str, list[Node]] = defaultdict(list)
        self.sizes: set[str] = set()  # the values that follow from shapes and constants alone
        self.distance: dict[str, int] = {}  # of those and of static values: the nodes on their longest path
        for node in self.nodes:
            self._link(node)
        for name in (*self.readers, *self.outputs):
            if not self._defined(name):
                raise InvalidArgumentError(f"the model reads {name!r}, which nothing defines")
        self.types = inference.infer(self._outline())
        self._constants: dict[str, Array | None] = {"": None}  # None if NumPy cannot compute it
        self._large: deque[tuple[str, int]] = deque()  # some of those, oldest first, with their bytes
        self._large_bytes = 0

    def _inherit(self, outer: "Graph", branch: onnx.GraphProto) -> None:
        """Take over the outer constants that the branch needs. Other outer values become its inputs."""
        names = dict.fromkeys(outer_reads(branch))
        nodes = ancestors((name for name in names if name in outer.static), outer.writer)
        for name in dict.fromkeys([*names, *(name for node in nodes for name in node.reads)]):
            type = outer.types.get(name, inference.UNKNOWN)
            if self._defined(name) or name in outer.sparse or not (name in outer.static or type.portable):
                raise UnsupportedError(f"{name!r} cannot pass into its branches")
            if name in outer.static:
                self._inherited[name] = outer.key(name)
            elif type.portable and type.shape:
                element = type.portable.tensor_type.elem_type
                self.inputs[name] = helper.make_tensor_value_info(name, element, type.shape)
            else:
                self.inputs[name] = onnx.ValueInfoProto(name=name, type=type.portable)
            if name in outer.dense:
                self.dense[name] = outer.dense[name]
                self.static.add(name)
        for node in nodes:
            self._define(node)

    def key(self, name: str) -> Hashable:
        """Equal for one constant in all of a model's graphs, whose branches may use a name for two."""
        return self._inherited.get(name, (self._scope, name))

    def _defined(self, name: str) -> bool:
        return name in self.writer or name in self.inputs or name in self.static

    def _define(self, node: Node) -> None:
        if twice := next(filter(self._defined, node.writes), None):
            raise InvalidArgumentError(f"the model defines {twice!r} twice")
        if (tensor := _constant_tensor(node)) is not None:
            self.dense[node.writes[0]] = tensor
            self.static.add(node.writes[0])
        else:
            self.writer.update(dict.fromkeys(node.writes, node))

    def _link(self, node: Node) -> None:
        for name in node.reads:
            self.readers[name].append(node)
        pure = "." not in node.op and not node.subgraphs and not node.op.startswith(RANDOM)
        if pure and self.static.issuperset(node.reads):
            self.static.update(node.writes)
        elif node.op == "Shape" or (pure and all(x in self.sizes or x in self.static for x in node.reads)):
            self.sizes.update(node.writes)
        else:
            return
        farthest = max((self.distance.get(name, 0) for name in node.reads), default=0)
        self.distance.update(dict.fromkeys(node.writes, farthest + 1))

    def _outline(self) -> onnx.ModelProto:
        """The model with its large constants as inputs, and every value as an output of no stated type."""
        outline = self.model.emptied()
        graph = outline.graph
        graph.node.extend(node.proto for node in self.nodes)
        graph.input.extend(self.inputs.values())
        graph.sparse_initializer.extend(self.sparse.values())
        for name, tensor in self.dense.items():
            if self.model.is_large(tensor):
                graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
            else:
                graph.initializer.append(tensor)
                graph.initializer[-1].name = name
        for name in (*self.inputs, *self.dense, *(name for node in self.nodes for name in node.writes)):
            graph.output.add(name=name)
        return outline

    def bodies(self, node: Node) -> list[Sequence[onnx.NodeProto]]:
        """The nodes of its subgraphs, or of the function that it calls."""
        function = self._functions.get((node.proto.domain, node.proto.op_type))
        return [subgraph.node for subgraph in node.subgraphs] + ([function.node] if function else [])

    def dtype(self, name: str) -> np.dtype[Any] | None:
        """None unless the value is a tensor of one of NumPy's numeric types."""
        return self.types.get(name, inference.UNKNOWN).dtype

    def shape(self, name: str) -> tuple[int | None, ...]:
        """Empty for a scalar, and if the rank is not known."""
        return self.types.get(name, inference.UNKNOWN).shape

    def is_enclosed(self, node: Node, nodes: Collection[Node]) -> bool:
        """Whether only `nodes` need the node's results."""
        return self.outputs.keys().isdisjoint(node.writes) and self.is_read_within(node, nodes)

    def is_read_within(self, node: Node, nodes: Collection[Node]) -> bool:
        """The same, but for the caller."""
        return all(reader in nodes for name in node.writes for reader in self.readers[name])

    def needed(self, name: str) -> bool:
        return name in self.outputs or bool(self.readers[name])

    def does_nothing(self, node: Node) -> bool:
        if node.op == "Cast":
            before, after = self.dtype(node.input(0)), self.dtype(node.writes[0])
            return before is not None and after is not None and before == after
        return node.op == "Identity"

    def _idle_before(self, name: str) -> list[Node]:
        """The nodes that only pass a value on until it is this one, in order."""
        idle: list[Node] = []
        while len(idle) < NEAR and (node := self.writer.get(name)) and self.does_nothing(node):
            idle.append(node)
            name = node.input(0)
        return idle[::-1]

    def source(self, name: str) -> str:
        """The value that this one is a copy of."""
        idle = self._idle_before(name)
        return idle[0].input(0) if idle else name

    def made(self, name: str) -> Made | None:
        """For an expression, in which Identity nodes, and Casts that change nothing, may stand anywhere."""
        idle = self._idle_before(name)
        node = self.writer.get(idle[0].input(0) if idle else name)
        if not node or len(node.writes) != 1:
            return None
        if node.op == "ReduceMean" and node.attribute("keepdims", 1):
            given = self.constant(node.input(1))
            axes = node.attribute("axes") if given is None else given.tolist()
            if axes in ([-1], [len(self.shape(node.input(0))) - 1]):
                return Made(ROW_MEAN, node.inputs[:1], [node, *idle])
        if node.op == "HardSigmoid":
            line = np.array([node.attribute("alpha", 0.2), node.attribute("beta", 0.5)], np.float32)
            if is_number(line[0], 1 / 6) and is_number(line[1], 0.5):
                return Made(HARD_GATE, node.inputs, [node, *idle])
        return Made(node.op, node.inputs, [node, *idle])

    def constant(self, name: str) -> Array | None:
        """An initializer or a Constant, or what NumPy makes of them."""
        if name in self._constants or name not in self.static:
            return self._constants.get(name)
        if name not in self.dense:
            return self._fold(name)
        value = self.model.array(self.dense[name])
        if value.nbytes < LARGE:
            self._constants[name] = value
        return value

    def scalar(self, name: str) -> Array | None:
        """A constant that leaves the shape of any layer's result alone, as a 0-D array."""
        value = self.constant(name) if self.shape(name) in ((), (1,)) else None
        return value.reshape(()) if value is not None and value.shape in ((), (1,)) else None

    def _fold(self, name: str) -> Array | None:
        nodes = ancestors([name], self.writer, known=self._constants)
        for node in nodes:
            results = self._results(node) or [None] * len(node.writes)
            for written, value in zip(node.writes, results, strict=True):
                self._constants[written] = value
                if value is not None and value.nbytes >= LARGE:
                    self._large.append((written, value.nbytes))
                    self._large_bytes += value.nbytes
        value = self._constants.get(name)
        while self._large_bytes > MOST_FOLDED:
            oldest, nbytes = self._large.popleft()
            self._constants.pop(oldest, None)
            self._large_bytes -= nbytes
        return value

    def _results(self, node: Node) -> Sequence[Any] | None:
        """Of a static node whose operands have been folded. None if NumPy cannot compute them."""
        build = numpy_operators.OPERATORS.get(node.op)
        if node.op == "QuantizeLinear" and not node.attribute("precision"):
            build = partial(numpy_operators.quantize_weights, result=self.dtype(node.output(0)))
        if not build or not self.sparse.keys().isdisjoint(node.reads):
            return None
        if node.op == "Cast" and node.attribute("to") not in NUMERIC:
            return None
        operands = {name: self.constant(name) for name in node.reads}
        if any(value is None for value in operands.values()):
            return None
        try:
            with np.errstate(all="ignore"):
                result = build(node)(*map(operands.get, node.inputs))
        except (ValueError, IndexError, TypeError):
            return None  # ONNX Runtime will say what is wrong
        return result if len(node.writes) > 1 else [result]

    def is_near(self, name: str) -> bool:
        return self.distance.get(name, 0) <= NEAR


def _constant_tensor(node: Node) -> onnx.TensorProto | None:
    if node.op != "Constant" or len(node.writes) != 1 or len(node.proto.attribute) != 1:
        return None
    kind = node.proto.attribute[0].name
    if kind in CONSTANT_TYPES:
        return numpy_helper.from_array(np.array(node.attribute(kind), CONSTANT_TYPES[kind]))
    return node.proto.attribute[0].t if kind == "value" else None
