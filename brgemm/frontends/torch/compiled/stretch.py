"""Neighbouring steps, which run as one program for each set of weights and shapes."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, get_num_threads, is_grad_enabled
from torch.fx import Node

from brgemm import log
from brgemm.errors import UnsupportedError
from brgemm.frontends.torch import packed
from brgemm.frontends.torch.compiled.calls import example, on_pytorch
from brgemm.frontends.torch.compiled.lowerings import array, type_of
from brgemm.frontends.torch.compiled.patterns import Step
from brgemm.frontends.torch.internals import is_transformed
from brgemm.frontends.torch.operands import GRADIENTS, MASK_TYPES, Sizes, new, order_of, read
from brgemm.frontends.torch.records import Declined, Site, describe
from brgemm.graph.closure import Closure
from brgemm.graph.function import Program
from brgemm.graph.running import Executable
from brgemm.primitives.rows.functions import copy
from brgemm.tables import remember

MOST_PROGRAMS = 32  # of one stretch, for one set of weights
MOST_SETS = 16  # of programs that one weight keeps
# A program takes several times as long to build as its steps take to run one by one. So shapes get one when
# they have come so often before: while there is room, and once another must go.
CALLS_BEFORE, CALLS_BEFORE_EVICTING = 1, 16


class _Layout(NamedTuple):
    dtype: torch.dtype
    order: Sizes  # of the axes in memory, the outermost first


class _Built(NamedTuple):
    executable: Executable
    shapes: list[Sizes]  # of its results


@dataclass
class _Programs:
    """For weights that are as `version` says. Each table is by the operands' shapes."""

    version: packed.Version
    built: dict[Hashable, _Built] = field(default_factory=dict)
    calls: dict[Hashable, int] = field(default_factory=dict)  # that ran without a program


class _Walk:
    """Calls steps one after another, and lets go of each value after its last use."""

    def __init__(self, steps: Sequence[Step], inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._inputs, self._outputs = inputs, outputs
        uses = Counter([*outputs, *(node for step in steps for node in reads(step))])
        self._steps: list[tuple[Step, list[Node]]] = []
        for step in steps:
            uses.subtract(reads(step))
            self._steps.append((step, [node for node in reads(step) if not uses[node]]))

    def __call__(self, site: Site, given: Sequence[Any]) -> list[Any]:
        values = dict(zip(self._inputs, given, strict=True))
        for step, spent in self._steps:
            args, kwargs = fx.map_arg((step.args, step.kwargs), values.__getitem__)
            values[step.nodes[-1]] = step.lowering(site, *args, **kwargs)
            for node in spent:
                del values[node]
        return [values[node] for node in self._outputs]


def reads(step: Step) -> list[Node]:
    found: dict[Node, None] = {}
    fx.map_arg((step.args, step.kwargs), found.setdefault)
    return list(found)


def _unlowered(node: Node) -> Step:
    call: Callable[..., Any] = partial(on_pytorch, node.target)
    return Step(lambda _, *args, **kwargs: call(*args, **kwargs), node.args, node.kwargs, (node,))


class Stretch:
    """`run` takes the values of `weights` and then of `operands`, and gives those of `outputs`.

    Each is a new tensor, laid out as PyTorch's would be.
    """

    def __init__(
        self, site: Site, steps: list[Step], weights: list[Node], operands: list[Node], outputs: list[Node]
    ) -> None:
        self._site = site
        self._name = f"the steps up to {steps[-1].nodes[-1].name}"
        self._weight_count = len(weights)
        self._layouts = [_Layout(x.dtype, order_of(x)) for x in map(example, outputs)]
        self._lowered = _Walk(steps, weights + operands, outputs)
        originals = [_unlowered(node) for step in steps for node in step.nodes]
        self._original = _Walk(originals, weights + operands, outputs)
        self._own_sets: dict[Hashable, _Programs] = {}  # if there is no weight to keep them
        self._token = object()  # stands for the stretch, which a weight must not keep alive
        self._is_new = True

    def run(self, *given: Any) -> list[Any]:
        try:
            if not is_transformed():
                return self._on_kernels(given[: self._weight_count], given[self._weight_count :])
        except (Declined, ValueError, UnsupportedError) as error:
            log.info("PyTorch runs %s: %s", self._name, error)
        return self._original(self._site, given)

    def _on_kernels(self, weights: Sequence[Tensor], given: Sequence[Any]) -> list[Tensor]:
        if is_grad_enabled() and any(weight.requires_grad for weight in weights):
            raise Declined(GRADIENTS)
        operands = [read(x, MASK_TYPES) if isinstance(x, Tensor) else x for x in given]
        built = self._find(weights, operands)
        if built is None:
            values = self._values([*weights, *operands])
            return [self._tensor(value, layout) for value, layout in zip(values, self._layouts, strict=True)]
        tensors, results = [], []
        for shape, (dtype, order) in zip(built.shapes, self._layouts, strict=True):
            tensor, result = new(shape, dtype, order)
            tensors.append(tensor)
            results.append(result.transpose(order))
        executable = built.executable
        arguments = [x for x in operands if type(x) is np.ndarray]
        if not executable.shortcut or executable.shortcut((arguments, results)) is None:
            if executable.should_learn:
                executable.learn((arguments, results), Closure(None), lambda: True)
            executable.run(arguments, [], results)
        return tensors

    def _values(self, given: list[Any]) -> list[Any]:
        values = list(map(array, self._lowered(self._site, given)))
        if list(map(type_of, values)) != [describe(layout.dtype) for layout in self._layouts]:
            raise Declined("its weights' type has changed")
        return values

    def _tensor(self, value: Any, layout: _Layout) -> Tensor:
        tensor, out = new(value.shape, *layout)
        copy(value, out=out, **self._site.options())
        return tensor

    def _find(self, weights: Sequence[Tensor], operands: list[Any]) -> _Built | None:
        """None if the steps are to run one by one: for new shapes, or if a weight's writes cannot be seen."""
        identity = self._token, *map(id, weights)
        programs = self._sets(weights).get(identity)
        if programs is None or not programs.version.holds(weights):
            version = packed.Version(weights)
            if not version.is_watched:
                log.info("%s run one by one: %s", self._name, packed.UNWATCHED)
                return None
            programs = remember(self._sets(weights), identity, _Programs(version), MOST_SETS)

        key = (
            get_num_threads(),
            *[(x.shape, x.strides, x.dtype) if type(x) is np.ndarray else repr(x) for x in operands],
        )
        if built := programs.built.get(key):
            return built
        calls = programs.calls.pop(key, 0)
        is_full = len(programs.built) >= MOST_PROGRAMS
        if calls < (CALLS_BEFORE_EVICTING if is_full else CALLS_BEFORE) and not self._is_new:
            remember(programs.calls, key, calls + 1)
            return None
        self._is_new = False
        return remember(programs.built, key, self._build(weights, operands), MOST_PROGRAMS)

    def _sets(self, weights: Sequence[Tensor]) -> dict[Hashable, _Programs]:
        """The first weight keeps them, so that they are freed with the model."""
        return packed.copies_of(weights[0]).programs if weights else self._own_sets

    def _build(self, weights: Sequence[Tensor], operands: list[Any]) -> _Built:
        shapes: list[Sizes] = []

        def function(*arguments: Any) -> list[Any]:
            stand_ins = iter(arguments)
            given = [next(stand_ins) if type(x) is np.ndarray else x for x in operands]
            values = self._values([*weights, *given])
            shapes.extend(value.shape for value in values)
            return [value.transpose(x.order) for value, x in zip(values, self._layouts, strict=True)]

        program = Program(function, self._site.threads(), self._site.settings.target)
        executable = program.executable(*[x for x in operands if type(x) is np.ndarray])
        log.info("%s are a program:\n%s", self._name, executable.explain())
        return _Built(executable, shapes)
