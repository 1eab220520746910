"""A graph as a list of steps."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import helper

from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.frontends.onnx import partition, patterns
from brgemm.frontends.onnx.graph import Graph, Node
from brgemm.frontends.onnx.layers import LayerStep, Packer, QuantizerStep
from brgemm.frontends.onnx.patterns import PRODUCTS, Match, Quantizer
from brgemm.frontends.onnx.quantizer import TensorQuantizer
from brgemm.frontends.onnx.remainder import SessionStep, tensor_type
from brgemm.frontends.onnx.summary import describe
from brgemm.primitives.layer import InnerProduct
from brgemm.runtime import cpus, selection

Step: TypeAlias = LayerStep | QuantizerStep | SessionStep
Route: TypeAlias = list[tuple[Step, list[str]]]  # each step, and the values that are dead after it
REMEMBERED = 64  # routes
BYTES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


class _CannotCut(Exception):
    """A value between two steps has a type that Python cannot carry."""


class Program:
    def __init__(self, graph: Graph, target: str | None, threads: int | None) -> None:
        packer = Packer(graph, target, threads)
        layers: dict[Match, InnerProduct] = {}
        reasons: dict[Node, str] = {}
        for node in graph.nodes:
            if node.op in PRODUCTS:
                try:
                    match = patterns.match_at(graph, node)
                    layers[match] = packer.pack(match)
                except UnsupportedError as error:
                    reasons[node] = str(error)
        quantizers = patterns.quantizers(graph, layers)
        partition.fuse_neighbours(graph, [*layers, *quantizers])
        try:
            self._build(graph, layers, quantizers, target, cpus.available(threads))
        except _CannotCut as error:
            reasons.update((match.nodes[0], str(error)) for match in layers)
            layers, quantizers = {}, []
            self._build(graph, layers, quantizers, target, cpus.available(threads))
        self._routes: dict[tuple[str, ...], Route] = {}
        self.report = describe(graph, layers, quantizers, reasons)

    def _build(
        self,
        graph: Graph,
        layers: Mapping[Match, InnerProduct],
        quantizers: Sequence[Quantizer],
        target: str | None,
        threads: int,
    ) -> None:
        ours: list[partition.Ours] = [*layers, *quantizers]
        direct = [*graph.outputs, *(name for unit in ours for name in unit.reads)]
        self._constants = {name: x for name in direct if (x := graph.constant(name)) is not None}
        self._given = {*self._constants, *graph.inputs}
        self._steps: list[Step] = []
        types = {name: value.type for name, value in graph.inputs.items()}
        for name, x in self._constants.items():
            types[name] = tensor_type(helper.np_dtype_to_tensor_dtype(x.dtype), x.ndim)

        stages = partition.stages(graph, ours, self._constants)
        for index, stage in enumerate(stages):
            for unit in stage.layers:
                if isinstance(unit, Match):
                    types[unit.writes[0]] = _result_type(unit, types)
                    self._steps.append(LayerStep(unit, layers[unit]))
                else:
                    types |= _quantized_types(unit, types)
                    self._steps.append(QuantizerStep(unit, TensorQuantizer(selection.resolve(target))))
            if stage.exports:
                self._steps.append(step := SessionStep(graph, stage, types, threads))
                types |= step.portable_types()
                for name in set(stage.exports).difference(types):
                    if any(later.needs(name) for later in stages[index + 1 :]):
                        raise _CannotCut(f"the type of {name!r} cannot pass between ONNX Runtime sessions")

    def run(self, names: tuple[str, ...], feeds: Mapping[str, Any], options: Any) -> list[Any]:
        values = {**self._constants, **feeds}
        for step, dead in self._routes.get(names) or self._route(names):
            step.run(values, options)
            for name in dead:
                del values[name]
        # The caller owns the results, so none may be a feed or a constant itself.
        return [copy.copy(values[name]) if name in self._given else values[name] for name in names]

    def _route(self, names: tuple[str, ...]) -> Route:
        live, route = set(names), []
        for step in reversed(self._steps):
            if not live.isdisjoint(step.writes):
                route.append((step, list({*step.reads, *step.writes} - live)))
                live.update(step.reads)
        if len(self._routes) >= REMEMBERED:
            self._routes.clear()
        return self._routes.setdefault(names, route[::-1])


def _result_type(match: Match, types: Mapping[str, onnx.TypeProto]) -> onnx.TypeProto:
    """Also checks the operands, as ONNX Runtime would have."""
    element = helper.np_dtype_to_tensor_dtype(match.result)
    for name in match.reads:
        is_byte = match.dtype.kind != "f" and name in (match.src, match.src_zero_point)
        if types[name].tensor_type.elem_type not in (BYTES if is_byte else (element,)):
            raise InvalidArgumentError(f"node {match.name}: {name!r} does not suit {match.dtype} weights")
    ranks = [len(types[name].tensor_type.shape.dim) for name in (match.src, match.mul, match.add) if name]
    return tensor_type(element, max(*ranks, match.rank) if all(ranks) else 0)


def _quantized_types(quantizer: Quantizer, types: Mapping[str, onnx.TypeProto]) -> dict[str, onnx.TypeProto]:
    x, byte, real = types[quantizer.reads[0]].tensor_type, onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT
    if x.elem_type != real:
        raise InvalidArgumentError(f"node {quantizer.nodes[0].name}: {quantizer.reads[0]!r} must be float32")
    results = [(byte, len(x.shape.dim)), (real, 0), (byte, 0), *((real, k.ndim) for k in quantizer.factors)]
    return {name: tensor_type(*result) for name, result in zip(quantizer.writes, results, strict=True)}
