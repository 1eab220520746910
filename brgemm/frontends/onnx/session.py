"""`OnnxSession`: the part of ONNX Runtime's interface that inference needs."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from brgemm.errors import InvalidArgumentError, invalid
from brgemm.frontends.onnx.graph import Graph
from brgemm.frontends.onnx.model import load
from brgemm.frontends.onnx.program import Program
from brgemm.frontends.onnx.signature import Argument, Input
from brgemm.primitives.gemm.options import Options

OVERRIDES_FROM = 4  # the IR version. Before it, every initializer had to be listed as an input


class OnnxSession:
    """Runs a model's linear layers on generated kernels, and the remainder in ONNX Runtime.

    `path` may also be the bytes of a model, or a `ModelProto`. `.report` says who runs what.
    Several threads may call `run` at once.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | bytes | onnx.ModelProto,
        target: str | None = None,
        *,
        threads: int | None = None,
    ) -> None:
        options = Options.check(target=target, threads=threads)
        self._settings = options.named, options.threads
        model = load(path)
        graph = Graph(model)
        self._program = Program(graph, *self._settings)
        self.report = self._program.report

        declared = model.proto.graph
        overrides = model.proto.ir_version >= OVERRIDES_FROM
        self._inputs = {v.name: Input(v) for v in declared.input if overrides or v.name in graph.inputs}
        self._defaults = frozenset(self._inputs.keys() - graph.inputs.keys())
        self._absent = {name: None for name in graph.inputs if self._inputs[name].optional}
        self._required = graph.inputs.keys() - self._absent.keys()
        self._outputs = {value.name: Argument.of(value) for value in declared.output}
        # Packing has copied the weights, so the model is kept only if it may have to be cut afresh.
        self._model = (copy.deepcopy(model) if model.proto is path else model) if self._defaults else None
        self._overridden = frozenset[str](), self._program

    def get_inputs(self) -> list[Argument]:
        return [x.argument for name, x in self._inputs.items() if name not in self._defaults]

    def get_overridable_initializers(self) -> list[Argument]:
        return [x.argument for name, x in self._inputs.items() if name in self._defaults]

    def get_outputs(self) -> list[Argument]:
        return list(self._outputs.values())

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs, in that order; or all of them, for None."""
        names, feeds = self._check_names(output_names), self._check_feeds(input_feed)
        program = self._program
        if self._model and (fed := self._defaults.intersection(feeds)):
            known, program = self._overridden
            if known != fed:
                program = Program(Graph(self._model, fed), *self._settings)
                self._overridden = fed, program
        return program.run(names, feeds, run_options)

    def _check_names(self, names: object) -> tuple[str, ...]:
        if names is not None and not isinstance(names, list | tuple):
            raise invalid("output_names", names, "must be a list of names, or None")
        for name in names or ():
            if not isinstance(name, str) or name not in self._outputs:
                raise invalid("an output's name", name, f"must be one of {', '.join(self._outputs)}")
        return tuple(names or self._outputs)

    def _check_feeds(self, feeds: object) -> dict[str, Any]:
        if not isinstance(feeds, Mapping):
            raise invalid("input_feed", feeds, "must map the inputs' names to arrays")
        checked: dict[str, Any] = dict(self._absent)
        for name, feed in feeds.items():
            if name not in self._inputs:
                raise invalid("an input's name", name, f"must be one of {', '.join(self._inputs)}")
            checked[name] = self._inputs[name].check(feed)
        if missing := self._required.difference(checked):
            raise InvalidArgumentError(f"input_feed lacks {', '.join(sorted(missing))}")
        return checked
