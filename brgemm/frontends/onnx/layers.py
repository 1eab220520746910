"""Runs the matched patterns."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.frontends.onnx.graph import Graph
from brgemm.frontends.onnx.patterns import Match, Quantizer
from brgemm.frontends.onnx.quantizer import TensorQuantizer
from brgemm.primitives.layer import InnerProduct


class Packer:
    """Makes the layers. Nodes that do the same with the same weights share one."""

    def __init__(self, graph: Graph, target: str | None, threads: int | None) -> None:
        self._graph, self._target, self._threads = graph, target, threads
        self._layers: dict[Hashable, InnerProduct] = {}

    def pack(self, match: Match) -> InnerProduct:
        """Raises UnsupportedError if no kernel would run it."""
        vectors = (None if x is None else x.tobytes() for x in (match.bias, match.wei_zero_point))
        key = (match.weights, match.transpose_weights, match.gain, match.activation, match.result, *vectors)
        if key not in self._layers:
            self._layers[key] = self._make(match)
        return self._layers[key]

    def _make(self, match: Match) -> InnerProduct:
        weights = self._graph.constant(match.weights)
        assert weights is not None
        weights = weights.T if match.transpose_weights else weights
        layer = InnerProduct(
            weights if match.gain == 1 else weights * match.gain,
            match.bias,
            threads=self._threads,
            target=self._target,
            activation=match.activation,
            scale=1.0 if match.dtype.kind != match.result.kind == "f" else None,
            wei_zero_point=match.wei_zero_point,
        )
        plan = layer.explain(np.empty((1, match.shape[1]), match.dtype))
        if plan.impl == "numpy" and weights.size:
            raise UnsupportedError(plan.declined["packed"])
        return layer


class QuantizerStep:
    def __init__(self, quantizer: Quantizer, kernel: TensorQuantizer) -> None:
        self.reads, self.writes = quantizer.reads, quantizer.writes
        self._kernel, self._factors = kernel, quantizer.factors

    def run(self, values: dict[str, Any], _options: Any) -> None:
        y, scale, zero_point = self._kernel(values[self.reads[0]])
        with np.errstate(all="ignore"):
            scales = [np.asarray(scale * factor) for factor in self._factors]
        values.update(zip(self.writes, (y, scale, zero_point, *scales), strict=True))


class LayerStep:
    def __init__(self, match: Match, layer: InnerProduct) -> None:
        self.reads, self.writes = match.reads, match.writes
        # Gemm's C must fit the product, whereas the operand of a Mul or an Add may be the larger one.
        self._may_widen = not match.add or "add" in match.fusions
        self._name, self._layer = match.name, layer
        self._src, self._mul, self._add = match.src, match.mul, match.add
        self._zero_point = match.src_zero_point
        self._oc, self._rank, self._alpha, self._beta = match.shape[0], match.rank, match.alpha, match.beta
        self._transpose_src, self._transpose_result = match.transpose_src, match.transpose_result

    def run(self, values: dict[str, Any], _options: Any) -> None:
        src, mul, add = values[self._src], values.get(self._mul), values.get(self._add)
        if self._transpose_src and src.ndim > 1:
            src = src.swapaxes(-1, -2)
        if self._alpha != 1:
            mul = np.float32(self._alpha) * (1 if mul is None else mul.astype(np.float32))
        if mul is not None and not mul.ndim and src.ndim and not self._transpose_result:
            mul = np.full(self._oc, mul)  # a layer can read a row in place, and so skip its checks
        if add is not None and self._beta != 1:
            add = add * np.float32(self._beta)
        zero_point = values.get(self._zero_point)
        try:
            if self._transpose_result or src.ndim < self._rank or not self._fit(src, mul, add):
                result = self._reshaping(src, mul, add, zero_point)
            else:
                result = self._layer(src, mul=mul, add=add, src_zero_point=zero_point)
        except ValueError as error:
            raise InvalidArgumentError(f"node {self._name}: {error}") from error
        values[self.writes[0]] = result

    def _fit(self, src: Array, mul: Array | None, add: Array | None) -> bool:
        if mul is add is None:
            return True
        shape = (*src.shape[:-1], self._oc)
        return _within(mul, shape) and _within(add, shape)

    def _reshaping(self, src: Array, mul: Array | None, add: Array | None, zero_point: Any) -> Array:
        """For a result whose shape is not the layer's: transposed, or broadcast by what follows."""
        y: Array = self._layer(src, src_zero_point=zero_point)
        dtype = y.dtype
        if self._transpose_result and y.ndim > 1:
            y = y.swapaxes(-1, -2)
        if add is not None and not (self._may_widen or _within(add, y.shape)):
            raise ValueError(f"the shape of C is {add.shape}: must broadcast to {y.shape}")
        y = y.reshape((1,) * (self._rank - y.ndim) + y.shape)
        with np.errstate(all="ignore"):
            y = y if mul is None else y * mul
            return np.ascontiguousarray(y if add is None else y + add, dtype)


def _within(x: Array | None, shape: tuple[int, ...]) -> bool:
    if x is None or x.shape == shape[-x.ndim :]:
        return True
    return x.ndim <= len(shape) and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False))
