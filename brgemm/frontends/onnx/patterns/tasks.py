"""A task is work that Python starts: a kernel, a NumPy call or an ONNX Runtime session."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from brgemm.frontends.onnx.ort.cuts import Tally
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.kernels.micro.activations import Activation


@dataclass(eq=False)
class Task:
    """`run` takes the values in `reads`, with None for "". It gives that in `writes`, or a sequence of them.

    It must hold no node or weights, which would keep the model in memory.
    """

    nodes: list[Node]  # that it stands for. The first gives it its name
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    run: Callable[..., Any]
    what: str = ""  # for the report, which leaves a task out without it
    fusions: list[str] = field(default_factory=list)
    # The Mul and the Add that it could still do on its way out, with the other operand's place in `reads`.
    sides: dict[str, int] = field(default_factory=dict)
    depth: float = 0  # its multiply-adds for each element of the result, unless `run` adds them to the tally
    cheap: bool = False  # not worth a cut, so a session that is there anyway may run its node instead

    @property
    def name(self) -> str:
        return self.nodes[0].name


@dataclass(frozen=True)
class Settings:
    target: str | None
    threads: int | None
    quantize: str | None = None
    compute: str | None = None


@dataclass(frozen=True)
class Spelling:
    """The nodes that apply an activation to the value `x`. The last gives the result."""

    x: str
    activation: Activation
    nodes: list[Node]


@dataclass(frozen=True)
class Context:
    """What the patterns of one graph share."""

    graph: Graph
    settings: Settings
    activations: dict[str, Spelling] = field(default_factory=dict)  # by `x`, if nothing else needs it
    layers: dict[Hashable, Any] = field(default_factory=dict)  # nodes that do the same thing share one
    kernels: dict[Hashable, Any] = field(default_factory=dict)  # the same, for those with no weights
    tally: Tally = field(default_factory=Tally)


class Chain:
    """A node, and those that follow it into one task. One joins if nothing else needs its operand."""

    def __init__(self, context: Context, node: Node) -> None:
        self.context, self.graph = context, context.graph
        self.nodes = [node]
        self.fusions: list[str] = []

    @property
    def result(self) -> str:
        return self.nodes[-1].writes[0]

    def next(self, *operators: str) -> Node | None:
        """The node that alone reads the result, if it is one of these, and reads it once."""
        node = self.graph.only_reader(self.result)
        return node if node and node.op in operators and node.inputs.count(self.result) == 1 else None

    def absorb(self, what: str, *nodes: Node) -> None:
        self.nodes += nodes
        self.fusions.append(what)

    def absorb_activation(self) -> Activation:
        if not (spelling := self.context.activations.get(self.result)):
            return None
        self.absorb(str(spelling.activation), *spelling.nodes)
        return spelling.activation

    def task(
        self, what: str, depth: float, reads: tuple[str, ...], run: Callable[..., Any], **sides: int
    ) -> Task:
        what = f"{self.nodes[0].proto.op_type}, {what}"
        return Task(self.nodes, reads, (self.result,), run, what, self.fusions, sides, depth)
