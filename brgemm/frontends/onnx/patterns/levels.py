"""Keeps 8-bit tensors in 8 bits between layers, in the QDQ and QOperator forms.

Element-wise nodes that start from one tensor of bytes are computed here, on the 256 values that a byte can
have. So however many they are, a run looks each byte up once. Views move the bytes, and keep their table.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns import calling, elementwise
from brgemm.frontends.onnx.patterns.integers import Quantized, dequantized, quantized
from brgemm.frontends.onnx.patterns.tasks import Context, Task
from brgemm.frontends.onnx.reading.node import INTERNAL, Node
from brgemm.frontends.onnx.reading.numpy_operators import ELEMENTWISE, VIEWS
from brgemm.frontends.onnx.walk import Kind
from brgemm.frontends.spellings import Spelling
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import Activation, LeakyRelu
from brgemm.primitives.rows.functions import dequantize, quantize
from brgemm.primitives.rows.levels import Levels, LevelsArithmetic, Translate

EVERY_BYTE = np.arange(256, dtype=np.uint8)
FUNCTIONS = ELEMENTWISE | dict[str, Any](Abs=np.abs, Exp=np.exp, Erf=np.vectorize(math.erf, [np.float32]))
REARRANGING = VIEWS.keys() - {"Concat", "Expand", "Shape"}
ARITHMETIC = ("Add", "Sub", "Mul")
# ONNX Runtime's operators that dequantise their inputs, do one of these, and quantise the result.
IN_ONE_NODE = {f"com.microsoft.QLinear{op}": op for op in ("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu")}
WIDEST_STEP = 2**12  # levels of a result, for one of an operand. With more, float32's rounding would show


class Coded(NamedTuple):
    """A tensor that has `table[byte]` for each byte of the tensor `source`."""

    source: str
    dtype: np.dtype[Any]  # of the source
    table: Array


class Follower:
    """Its `visit` is a pattern that must see a graph's nodes in order. Tasks that nothing reads never run."""

    def __init__(self, context: Context, spellings: Mapping[Node, Spelling]) -> None:
        self._context = context
        self._graph = context.graph
        self._spellings = spellings  # by their last nodes
        self._coded: dict[str, Coded] = {}
        self._names: dict[
            tuple[str, str, bytes], str
        ] = {}  # of those that a task writes, by source and table
        self._tasks: list[Task] = []  # for the present node

    def visit(self, _: Context, node: Node) -> list[Task]:
        self._tasks = []
        if node.op == "DequantizeLinear":
            self._dequantize(node)
        elif node.op == "QuantizeLinear":
            self._quantize(node)
        elif node.op in IN_ONE_NODE:
            self._in_one_node(node)
        elif node.op in REARRANGING:
            self._rearrange(node)
        elif self._graph.dtype(node.output(0)) == np.float32 and (coded := self._computed(node)):
            self._coded[node.writes[0]] = coded
        return self._tasks

    def _floats(self, src: Quantized) -> Coded:
        coded = self._coded.get(src.name) or Coded(src.name, src.dtype, EVERY_BYTE.view(src.dtype))
        return coded._replace(table=src.levels.to_floats(coded.table))

    def _computed(self, node: Node) -> Coded | None:
        """The result of an element-wise node, if its operands are numbers and floats of one source."""
        if spelling := self._spellings.get(node):
            x = self._coded.get(spelling.x)
            return x and x._replace(table=_activated(x.table, spelling.activation))
        found = [self._coded[name] for name in node.inputs if name in self._coded]
        if node.op not in FUNCTIONS or len({x.source for x in found}) != 1:
            return None
        has_axes = any(self._graph.shape(name) for name in node.inputs if name in self._coded)
        tables = [self._coded[x].table if x in self._coded else self._graph.scalar(x) for x in node.inputs]
        if any(x is None for x in tables) or (any(map(self._graph.shape, node.inputs)) and not has_axes):
            return None  # a number in a list would give a lone value an axis
        return found[0]._replace(table=FUNCTIONS[node.op](*tables))

    def _rearrange(self, node: Node) -> None:
        if (x := self._coded.get(node.input(0))) and x.table.dtype == np.float32:
            for task in elementwise.cheap(self._context, node):
                moved = {name: f"{INTERNAL}bytes/{name}" for name in node.writes}
                self._coded.update((name, x._replace(source=source)) for name, source in moved.items())
                reads = x.source, *task.reads[1:]
                self._tasks.append(replace(task, reads=reads, writes=tuple(moved.values()), cheap=False))

    def _dequantize(self, node: Node) -> None:
        if src := dequantized(self._graph, node.output(0)):
            self._coded[node.writes[0]] = self._floats(src)
            self._add_scaling(node, dequantize, src.name, node.writes[0], src, cheap=True)

    def _quantize(self, node: Node) -> None:
        graph = self._graph
        x = node.input(0)
        result = quantized(graph, node.output(0), node.input(1), node.input(2))
        if not result or node.attribute("precision"):
            return
        if not graph.dtype(x) == graph.dtype(node.input(1)) == np.float32:
            return
        before = graph.writer.get(x)
        if coded := self._coded.get(x):
            self._finish(node, coded, result)
        elif before and before.op == "Concat" and not self._coded.keys().isdisjoint(before.inputs):
            self._concatenate(node, before, [self._coded.get(name, name) for name in before.inputs], result)
        elif not (before and self._quantize_arithmetic(node, before, result)):
            self._add_scaling(node, quantize, x, result.name, result, cheap=True)

    def _quantize_arithmetic(self, node: Node, before: Node, result: Quantized) -> bool:
        """A clamp may come between, since it gives the same levels after rounding as before."""
        activation = None
        spelling = self._spellings.get(before)
        if spelling and activations.split(spelling.activation)[0] in ("relu", "clamp"):
            activation, before = spelling.activation, self._graph.writer.get(spelling.x, before)
        operands = [*filter(None, (dequantized(self._graph, name) for name in before.inputs))]
        if before.op not in ARITHMETIC or len(operands) != 2 or _is_coarse(before.op, operands, result):
            return False
        self._combine(node, before.op, operands, result, activation)
        return True

    def _in_one_node(self, node: Node) -> None:
        graph = self._graph
        op = IN_ONE_NODE[node.op]
        count = {"Add": 2, "Mul": 2, "Concat": len(node.inputs) // 3}.get(op, 1)
        of_result, first = (0, 2) if op == "Concat" else (3 * count, 0)
        result = quantized(graph, node.output(0), node.input(of_result), node.input(of_result + 1))
        triples = (range(at, at + 3) for at in range(first, first + 3 * count, 3))
        operands = [*filter(None, (quantized(graph, *map(node.input, triple)) for triple in triples))]
        if not result or not 0 < len(operands) == count or _is_coarse(op, operands, result):
            raise UnsupportedError("its scales and zero points are not single constants of like sizes")
        x, *others = map(self._floats, operands)
        if op == "Concat":
            self._concatenate(node, node, [x, *others], result)
        elif not others:
            activation: Activation = (
                "sigmoid" if op == "Sigmoid" else LeakyRelu(node.attribute("alpha", 0.01))
            )
            self._finish(node, x._replace(table=_activated(x.table, activation)), result)
        elif x.source == others[0].source:
            self._finish(node, x._replace(table=FUNCTIONS[op](x.table, others[0].table)), result)
        else:
            self._combine(node, op, operands, result)

    # These add the tasks that give a node's `result`.

    def _combine(
        self, node: Node, op: str, operands: list[Quantized], result: Quantized, clamp: Activation = None
    ) -> None:
        left, right = operands
        name = elementwise.ARITHMETIC[op]
        raw = replace(result, name=f"{INTERNAL}bytes/{result.name}")
        operation = LevelsArithmetic(self._context.options, name, left.levels, right.levels, result.levels)
        self._tasks.append(Task([node], (left.name, right.name), (raw.name,), calling.function(operation)))
        x = self._floats(raw)
        self._finish(node, x._replace(table=_activated(x.table, clamp)), result)

    def _concatenate(self, node: Node, concat: Node, parts: list[Coded | str], result: Quantized) -> None:
        """Each part is floats. A program writes its levels straight into their place."""
        names = []
        for index, part in enumerate(parts):
            name = f"{INTERNAL}part {index}/{result.name}"
            if isinstance(part, Coded):
                name = self._looked_up(node, _rounded(part, result.levels), name)
            else:
                self._add_scaling(node, quantize, part, name, result, cheap=False)
            names.append(name)
        self._tasks.append(
            Task([node], tuple(names), (result.name,), VIEWS["Concat"](concat), kind=Kind.VIEW)
        )

    def _finish(self, node: Node, floats: Coded, result: Quantized) -> None:
        self._coded[result.name] = coded = _rounded(floats, result.levels)
        if (name := self._looked_up(node, coded, result.name)) != result.name:
            self._tasks.append(Task([node], (name,), (result.name,), itemgetter(...), kind=Kind.VIEW))

    def _looked_up(self, node: Node, levels: Coded, name: str) -> str:
        """A tensor that has these levels: one that there is already, or else `name`."""
        table = levels.table.tobytes()
        type = levels.table.dtype.name
        if table == EVERY_BYTE.tobytes() and type == levels.dtype:
            return levels.source
        if (key := (levels.source, type, table)) not in self._names:
            self._names[key] = name
            run = calling.function(Translate(self._context.options, table, type))
            self._tasks.append(Task([node], (levels.source,), (name,), run))
        return self._names[key]

    def _add_scaling(self, node: Node, function: Any, x: str, y: str, by: Quantized, *, cheap: bool) -> None:
        scale, zero_point = np.array(by.scale), np.array(by.zero_point, by.dtype)
        run = partial(function, scale=scale, zero_point=zero_point, **self._context.choices)
        self._tasks.append(Task([node], (x,), (y,), run, cheap=cheap))


def _rounded(floats: Coded, levels: Levels) -> Coded:
    return floats._replace(table=levels.from_floats(floats.table))


def _activated(table: Array, activation: Activation) -> Array:
    name, *parameters = activations.split(activation)
    return np.asarray(activations.FUNCTIONS[name](table, *parameters), np.float32)


def _is_coarse(op: str, operands: list[Quantized], result: Quantized) -> bool:
    scales = [float(x.scale) for x in operands]
    step = math.prod(scales) if op == "Mul" else max(scales)
    return op in ARITHMETIC and not step / result.scale <= WIDEST_STEP
