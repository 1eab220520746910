"""`torch_backend`: it rewrites Dynamo's graph, with one call in place of each stretch."""

import itertools
import math
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from brgemm import log
from brgemm.errors import FallbackWarning, UnsupportedError, choice
from brgemm.frontends.torch import attachment, internals, operations
from brgemm.frontends.torch.compiled.calls import example, node_name
from brgemm.frontends.torch.compiled.lowerings import SLIGHT
from brgemm.frontends.torch.compiled.plan import Plan
from brgemm.frontends.torch.compiled.stretch import Stretch, reads
from brgemm.frontends.torch.compiled.views import VIEWS
from brgemm.frontends.torch.model import HEAD_NAMES
from brgemm.frontends.torch.records import ROOT, Settings, Site
from brgemm.frontends.torch.rowwise import LEAST_ELEMENTS

OPTIONS = ("quantize", "compute", "target")
HEAD = re.compile(
    rf"(modules|self)_({'|'.join(HEAD_NAMES)})_(parameters_)?weight_?$"
)  # Dynamo's name for one
TEAM_ELEMENTS = 1 << 15  # from which PyTorch shares an operation among its threads
NEEDS_GRADIENTS = (
    "PyTorch, not brgemm, is running this compiled model: the call needs gradients. For inference, call it "
    "under torch.no_grad() or torch.inference_mode(): eval() is not enough."
)


def torch_backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The back end behind `torch.compile(model, backend="brgemm")`.

    Args:
        module, example_inputs: A graph and its inputs, from Dynamo.
        options: "quantize", "compute" and "target", as for `offload`.
        mode: Is ignored. PyTorch's modes concern its own compiler.
    """
    settings = Settings.check(
        **{choice("an option", name, OPTIONS): x for name, x in (options or {}).items()}
    )
    site = Site(ROOT, settings)
    try:
        internals.self_test()
    except UnsupportedError as error:
        warnings.warn(f"{error}. Nothing is taken", FallbackWarning, stacklevel=1)
        return module.forward
    if not site.target.isa.arch:
        return module.forward
    inputs = list(module.graph.find_nodes(op="placeholder"))
    results = internals.tree_leaves(
        [example(node) for node in module.graph.nodes if node.op != "placeholder"]
    )
    if any(isinstance(x, Tensor) and x.requires_grad and not x.is_leaf for x in results):
        warnings.warn(NEEDS_GRADIENTS, FallbackWarning, stacklevel=1)
        return module.forward

    head = Site(ROOT, replace(settings, quantize="int8")) if settings.quantize == "int4" else site
    sites = [head if _is_head(node) else site for node in inputs]

    with torch.no_grad():
        make_plan = partial(Plan, module.graph, example_inputs, site)
        plan = attachment.hosted(module, site, make_plan, (example_inputs, sites))
    rewriter = _Rewriter(plan, site)
    forward = fx.GraphModule(module, rewriter.graph).forward
    # A team waits for every thread at each step, and our pool does not. But the pool must not meet a team
    # that is spinning, which on x86-64 it does for milliseconds after any operation.
    on_team = rewriter.wakes_team or not site.scalar_peer

    def run(*given: Any) -> Any:
        return attachment.hosted(module, site, partial(forward, *given), (given, sites), on_team)

    return run


def _is_head(node: Node) -> bool:
    return bool(HEAD.search(node.name)) or any(node_name(user) == "embedding" for user in node.users)


def _elements(node: Node) -> float:
    """In the call that is being compiled. A size that depends on values may be any."""
    tensors = (x for x in internals.tree_leaves(example(node)) if internals.is_plain_fake(x))
    counts = [internals.hint(x.numel()) for x in tensors]
    return math.inf if None in counts else sum(counts)


class _Rewriter:
    """Makes `graph`. Its nodes keep their order, so it changes tensors and draws random numbers as before."""

    def __init__(self, plan: Plan, site: Site) -> None:
        self._plan = plan
        self._site = site
        self._position = {node: index for index, node in enumerate([*plan.early, *plan.nodes])}
        groups = [group for group in self._neighbours() if self._pays(group)]
        sources = [self._sources(group) for group in groups]
        inside = {node for group in groups for last in group for node in plan.steps[last].nodes}
        kept = [node for node in plan.nodes if node not in inside and node not in plan.views]
        needed = self._with_views([*kept, *(x for node in kept for x in node.all_input_nodes)])
        needed.update(node for found in sources for node in found if node not in plan.views)

        touched = {x for node in kept if node.op != "output" for x in (node, *node.all_input_nodes)}
        self.wakes_team = any(_elements(x) >= TEAM_ELEMENTS for x in touched - plan.weights.keys())

        self.graph = fx.Graph()
        self._copies: dict[Node, Node] = {}
        starts = {group[0]: (group, found) for group, found in zip(groups, sources, strict=True)}
        for node in self._position:
            if node in starts:
                self._add_stretch(*starts[node], needed)
            elif node not in inside and (node in needed or node not in plan.views):
                self._keep(node)
        for node, reason in plan.left.items():
            if node.op != "output":
                log.info("%s is left to PyTorch: %s", node.name, reason)

    def _neighbours(self) -> list[list[Node]]:
        """Runs of steps. One also ends where a size comes or goes that no product by weights depends on.

        The length of a decoder's past is such a size. It is new in each call, but the other steps' are not.
        """
        plan = self._plan
        symbols = {}
        for node in plan.steps.keys() - plan.views:
            values = [example(x) for x in (node, *self._sources([node]))]
            symbols[node] = internals.symbols(values)
        by_weights = [x for x in symbols if any(w in plan.weights for w in self._sources([x]))]
        shared = set().union(*(symbols[node] for node in by_weights if node_name(node) not in SLIGHT))
        for node in plan.nodes:
            if node in symbols and isinstance(example(next(iter(node.all_input_nodes), None)), tuple):
                symbols[node] = symbols.get(node.all_input_nodes[0], symbols[node])  # a tuple stays inside
        nodes = [node for node in plan.nodes if node in symbols or node in plan.left]
        runs = itertools.groupby(nodes, lambda node: symbols[node] - shared if node in symbols else None)
        return [list(run) for own, run in runs if own is not None]

    def _pays(self, group: list[Node]) -> bool:
        """PyTorch is quicker at a few small sums and copies than a program is to start."""
        if any(len(self._plan.steps[x].nodes) > 1 or node_name(x) not in SLIGHT | VIEWS for x in group):
            return True
        return self._site.scalar_peer and sum(map(_elements, group)) >= LEAST_ELEMENTS

    def _with_views(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes, and all that the views among them are made from."""
        found = set()
        pending = list(nodes)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += node.all_input_nodes if node in self._plan.views else []
        return found

    def _sources(self, group: list[Node]) -> set[Node]:
        """The views that the steps read, and the values from outside."""
        return self._with_views(x for node in group for x in reads(self._plan.steps[node])) - set(group)

    def _keep(self, node: Node) -> None:
        """`offload`'s own table may still take the operation."""
        kept = self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)
        name = "matmul" if node.target is operator.matmul else node.target
        function = getattr(Tensor, name, None) if node_name(node) and isinstance(name, str) else name
        if node.op.startswith("call") and function in operations.EVERYWHERE:
            kept.op, kept.target = "call_function", operations.offered(function)

    def _add_stretch(self, group: list[Node], sources: set[Node], needed: set[Node]) -> None:
        plan = self._plan
        inner = sorted({*group, *(sources & plan.views)}, key=self._position.__getitem__)
        outer = sorted(sources - plan.views, key=self._position.__getitem__)
        # The largest comes first, as the least likely to be shared with other layers.
        weights = sorted((x for x in outer if x in plan.weights), key=lambda x: -plan.weights[x].numel())
        operands = [node for node in outer if node not in plan.weights]
        outputs = [node for node in group if node in needed]
        stretch = Stretch(self._site, [plan.steps[node] for node in inner], weights, operands, outputs)
        call = self.graph.call_function(stretch.run, tuple(self._copies[x] for x in weights + operands))
        for index, node in enumerate(outputs):
            self._copies[node] = self.graph.call_function(operator.getitem, (call, index))
