"""A task stands for some nodes. It computes on arrays, and records the same work in a program's trace."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.frontends.onnx.walk import Call, Kind, Tally
from brgemm.frontends.spellings import Spelling
from brgemm.graph.running import ExplainedStep
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common.options import Options

Tensor: TypeAlias = Any  # an ndarray, or in a trace a Value


@dataclass(eq=False)
class Task:
    """`run` takes the tensors in `reads`, with None for "". It gives the one or the many in `writes`.

    It may take views, concatenate, and call layers and operations; anything else needs `Kind.PYTHON`. It must
    not give an operand itself, nor hold a node or weights, which would keep the model in memory.
    """

    nodes: list[Node]  # that it stands for. The first gives it its name
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    run: Callable[..., Any]
    what: str = ""  # for the report, which leaves a task out without it
    count: Callable[..., float] | None = None  # its multiply-adds, from its result and then its operands
    kind: Kind = Kind.KERNEL
    frozen: tuple[str, ...] = ()  # the reads whose numbers `run` looks at. A program is made for those
    only: Callable[[tuple[str, ...]], Sequence[Call]] | None = None  # the calls that give just these writes
    cheap: bool = False  # not worth a cut, so a session that is there anyway may run its node instead
    fusions: list[str] = field(default_factory=list)
    unfused: str = ""  # why the node after it is not part of it

    @property
    def name(self) -> str:
        return self.nodes[0].name

    def call(self) -> Call:
        call = Call(
            self.name, self.run, self.reads, self.writes, self.kind, self.frozen, self.count, self.only
        )
        is_where = self.cheap and self.nodes[0].op == "Where" and self.kind is Kind.PYTHON
        return call._replace(meaning="Where") if is_where else call


@dataclass(frozen=True)
class Context:
    """What the tasks of one model share."""

    graph: Graph  # the model's, or a branch of it
    options: Options  # the session's target and threads
    quantize: str | None = None
    compute: str | None = None
    activations: dict[str, Spelling] = field(default_factory=dict)  # the graph's, by their `x`
    layers: dict[Hashable, Any] = field(default_factory=dict)  # nodes that do the same thing share one
    kernels: dict[Hashable, Any] = field(default_factory=dict)  # the same, for those with no weights
    tally: Tally = field(default_factory=Tally)
    constants: dict[Hashable, Array | None] = field(default_factory=dict)  # those that runs read
    steps: dict[str, ExplainedStep] = field(default_factory=dict)  # of the programs, by their tasks' names

    def constant(self, name: str) -> Array | None:
        """One for runs to read. Branches share it."""
        if (key := self.graph.key(name)) not in self.constants:
            self.constants[key] = self.graph.constant(name)
        return self.constants[key]

    @property
    def choices(self) -> dict[str, Any]:
        """`options`, as the keywords of a layer or a public function."""
        return {"threads": self.options.threads, "target": self.options.named}

    def options_with(self, **changes: Any) -> Options:
        return replace(self.options, **changes)

    def float_type(self, *names: str) -> np.dtype[Any]:
        """That of these values. Raises UnsupportedError unless they have one type, and it has kernels."""
        dtype = self.graph.dtype(names[0])
        if dtype is None or dtype not in (np.float32, np.float16):
            kind = "" if dtype is None else f"{dtype.name}, "
            raise UnsupportedError(f"its input is {kind}not float32 or float16")
        if any(name and self.graph.dtype(name) != dtype for name in names):
            raise UnsupportedError("its operands differ in type")
        return dtype


class Chain:
    """A layer's node, and those after it whose constants are packed with its weights.

    One joins if nothing else needs its operand. Gates and residuals are a program's to fuse.
    """

    def __init__(self, context: Context, node: Node) -> None:
        self.context = context
        self.graph = context.graph
        self.nodes = [node]
        self.fusions: list[str] = []
        self._unfused = ""

    @property
    def result(self) -> str:
        return self.nodes[-1].writes[0]

    def next(self, *operators: str) -> Node | None:
        """The node that alone reads the result, if it is one of these, and reads it once."""
        node = next((node for node in self.graph.readers[self.result] if node.op in operators), None)
        if not node or node.inputs.count(self.result) != 1:
            return None
        is_programs = node.op in ("Add", "Mul") and self.graph.static.isdisjoint(node.inputs)  # to explain
        return node if self._are_alone([node], quietly=is_programs) else None

    def absorb(self, what: str, *nodes: Node) -> None:
        self.nodes += nodes
        self.fusions.append(what)
        self._unfused = ""

    def absorb_activation(self) -> Activation:
        spelling = self.context.activations.get(self.result)
        if not spelling or not self._are_alone(spelling.nodes):
            return None
        self.absorb(str(spelling.activation), *spelling.nodes)
        return spelling.activation

    def _are_alone(self, nodes: list[Node], *, quietly: bool = False) -> bool:
        """Whether nothing else needs the result. If something does, the report will say so."""
        others = [f"{x.op} {x.name}" for x in self.graph.readers[self.result] if x not in nodes]
        others += ["the caller"] * (self.result in self.graph.outputs)
        if others and not quietly:
            self._unfused = (
                f"{nodes[-1].op} {nodes[-1].name} is apart, since {others[0]} also reads its input"
            )
        return not others

    def task(self, what: str, depth: float, reads: tuple[str, ...], run: Callable[..., Any]) -> Task:
        """`depth` is the multiply-adds for each element of the result."""
        return Task(
            self.nodes,
            reads,
            (self.result,),
            run,
            what=f"{self.nodes[0].proto.op_type}, {what}",
            count=lambda result, *_: result.size * depth,
            fusions=self.fusions,
            unfused=self._unfused,
        )
