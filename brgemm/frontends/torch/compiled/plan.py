"""Which nodes of Dynamo's graph our operations take. Each is first tried on stand-ins."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from brgemm.errors import BrgemmError
from brgemm.frontends.torch import internals, operands
from brgemm.frontends.torch.compiled import patterns
from brgemm.frontends.torch.compiled.calls import example, lowering_of, node_name
from brgemm.frontends.torch.compiled.lowerings import array
from brgemm.frontends.torch.compiled.patterns import Step
from brgemm.frontends.torch.compiled.views import VIEWS
from brgemm.frontends.torch.internals import tree_leaves
from brgemm.frontends.torch.operands import FLOAT_TYPES, MASK_TYPES
from brgemm.frontends.torch.records import Declined, Site, describe
from brgemm.frontends.torch.rowwise import ACTIVATIONS
from brgemm.graph.tracing import Trace
from brgemm.graph.values import Value
from brgemm.primitives.common.options import Options

# What a lowering raises for arguments that it does not know.
REFUSALS = (Declined, BrgemmError, TypeError, ValueError, AttributeError, LookupError, ArithmeticError)
IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv")
# These change a tensor's shape or memory, after which Dynamo's record of what it was is lost.
RESHAPERS = {"as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_", "swapdims_", "t_"}
RESHAPERS |= {"transpose_", "unsqueeze_"}


class Plan:
    """It first drops the nodes that do nothing from `graph`.

    Attributes:
        weights: The inputs that programs hold, with their values now: parameters and batch norms' statistics.
        early: The inputs, and the nodes that only unwrap a number among them.
        steps: What is taken, by the node whose result it gives.
        views: Those of the steps that give a view or a size. They are repeated wherever they are needed.
        left: The reason for each node that PyTorch keeps.
    """

    def __init__(self, graph: fx.Graph, inputs: Sequence[Any], site: Site) -> None:
        self._site = site
        given = dict(zip(graph.find_nodes(op="placeholder", sort=True), inputs, strict=True))
        self.weights = {node: x for node, x in given.items() if _is_weight(node, x)}
        self.early = [*given, *(user for node in given if _is_wrapped_number(node) for user in node.users)]
        self.steps: dict[Node, Step] = {}
        self.views: set[Node] = set()
        self.left: dict[Node, str] = {}
        self._known: dict[Node, Any] = dict(self.weights)  # and their views
        _simplify(graph)
        early = set(self.early)
        self.nodes = [node for node in graph.nodes if node not in early]
        self._position = {node: index for index, node in enumerate(self.nodes)}
        if any(getattr(x.target, "__name__", x.target) in RESHAPERS or "out" in x.kwargs for x in self.nodes):
            self.left = dict.fromkeys(self.nodes, "the graph may change a tensor's shape in place")
            return

        covered: set[Node] = set()
        for node in reversed(self.nodes):
            if node not in covered and (step := next(self._patterns(node), None)):
                self.steps[node] = step
                covered.update(step.nodes)
        for node in self.nodes:
            try:
                if node not in covered:
                    self._take(node)
            except (*REFUSALS, RuntimeError) as error:
                self.left[node] = str(error)

    def _patterns(self, node: Node) -> Iterator[Step]:
        for step in patterns.ending_at(node):
            nodes = tuple(sorted(step.nodes, key=self._position.__getitem__))
            # Another node among them might change what they read.
            if self._position[node] - self._position[nodes[0]] == len(nodes) - 1:
                try:
                    self._try(step, node)
                except REFUSALS:
                    continue
                yield step._replace(nodes=nodes)

    def _take(self, node: Node) -> None:
        name = node_name(node)
        result = example(node)
        if not name or result is None:
            raise Declined("there is no operation for it")
        if not _tensors([result, *map(example, node.all_input_nodes)]):  # arithmetic on sizes
            if getattr(operator, name, None) is not node.target:
                raise Declined("it is not one of Python's operators")
            self.steps[node] = Step(lambda _, *args: node.target(*args), node.args, {}, (node,))  # type: ignore[operator]
            self.views.add(node)
            return

        step = Step(lowering_of(node.target), node.args, node.kwargs, (node,))
        source = node.args[0]
        is_alias = not _storages(result).isdisjoint(_storages(list(map(example, node.all_input_nodes))))
        is_view = name in VIEWS and (is_alias or not _tensors(result))
        if name == "getitem" and isinstance(example(source), tuple | list):
            if source not in self.steps:
                raise Declined("it is a part of PyTorch's result")
            is_view = source in self.views
        elif _is_in_place(node):
            if source not in self.steps or source in self.views or not self._ends_at(source, node):
                raise Declined("it changes a tensor that something else may see")
        elif is_alias and not is_view:
            raise Declined("it gives its input back")
        if not is_view and any(x.dtype not in FLOAT_TYPES for x in _tensors(result)):
            raise Declined("its result is not of a float type")

        value = self._try(step, node)
        self.steps[node] = step
        if _tensors(value):
            self._known[node] = value
        if is_view:
            self.views.add(node)

    def _ends_at(self, value: Any, last: Node) -> bool:
        """Whether only our own steps up to `last` read the value, or any view of it."""
        return all(
            user is last
            or (
                self._position[user] < self._position[last]
                and user not in self.left
                and (user not in self.views or self._ends_at(user, last))
            )
            for user in value.users
        )

    def _try(self, step: Step, node: Node) -> Any:
        """The step's result on stand-ins. Raises unless it has the node's shape and type."""
        trace = Trace(Options.check(target=self._site.settings.target))

        def stand_in(item: Any) -> Any:
            if isinstance(item, Tensor):
                return Value(trace, *_kind(item))
            return tuple(map(stand_in, item)) if isinstance(item, tuple | list) else _number(item)

        values: dict[Node, Any] = {}
        args, kwargs = fx.map_arg(
            (step.args, step.kwargs),
            lambda x: self._known[x] if x in self._known else values.setdefault(x, stand_in(example(x))),
        )
        result = trace.during(lambda: step.lowering(self._site, *args, **kwargs))
        ours = [array(x) for x in tree_leaves(result) if isinstance(x, Value | Tensor | np.ndarray)]
        if [(x.shape, x.dtype) for x in ours] != list(map(_kind, _tensors(example(node)))):
            raise Declined("PyTorch's result has another shape or type")
        return result


def _number(item: Any) -> Any:
    """Its value in the call that is being compiled."""
    number = internals.hint(item)
    if not isinstance(number, int | float) and item is not None:
        raise Declined("it depends on a tensor's values")
    return number


def _kind(tensor: Tensor) -> tuple[tuple[int, ...], Any]:
    """The shape and the type of the array for one of Dynamo's tensors."""
    shape = tuple(map(_number, tensor.shape)) if internals.is_plain_fake(tensor) else (0,)
    if 0 in shape or tensor.dtype not in MASK_TYPES:
        raise Declined(f"no kernel reads its {describe(tensor.dtype)} tensor, or that is empty")
    return shape, MASK_TYPES[tensor.dtype]


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _storages(values: Any) -> set[Any]:
    return {x.untyped_storage() for x in _tensors(values) if internals.is_plain_fake(x)}


def _is_weight(node: Node, given: Any) -> bool:
    is_statistic = any(node_name(user) == "batch_norm" and node in user.args[1:] for user in node.users)
    is_held = type(given) is nn.Parameter or is_statistic
    return is_held and not operands.obstacle(given, "it") and not internals.symbols(example(node))


def _is_wrapped_number(node: Node) -> bool:
    """Dynamo passes a float that may change as a tensor."""
    return all(node_name(user) == "item" for user in node.users)


def _is_in_place(node: Node) -> bool:
    name = node_name(node)
    if name in ACTIVATIONS:
        return bool(node.kwargs.get("inplace")) or node.args[-1] is True
    return (name in IN_PLACE_OPERATORS or name.endswith("_")) and isinstance(example(node), Tensor)


def _simplify(graph: fx.Graph) -> None:
    """Drop what gives its input back, and let an operation in place give the tensor that later nodes read."""
    seen: set[Node] = set()
    same = {node for node in graph.nodes if node.args and example(node) is example(node.args[0])}
    for node in list(graph.nodes):
        seen.add(node)
        name = node_name(node)
        source = node.args[0] if node.args else None
        if not isinstance(source, Node) or not isinstance(example(node), Tensor):
            continue
        is_same = node in same
        if name.startswith("dropout") and getattr(torch.nn.functional, name, None) is node.target:
            given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
            is_idle = given.get("training") is False or given.get("p") == 0
        else:
            is_idle = is_same and name in ("to", "float", "type_as") and "memory_format" not in node.kwargs
        if is_idle:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif is_same and _is_in_place(node):
            source.replace_all_uses_with(node, lambda user: user not in seen)
