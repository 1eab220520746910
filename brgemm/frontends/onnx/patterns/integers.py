"""Products of 8-bit src and 8-bit weights, whose sums are exact.

DequantizeLinear of both operands, MatMul or Gemm  [activation]  [QuantizeLinear]
QLinearMatMul or QGemm, which are the same in one node
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns import layers, weights
from brgemm.frontends.onnx.patterns.tasks import Chain, Context, Task
from brgemm.frontends.onnx.patterns.weights import Weights
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import Activation, Clamp
from brgemm.primitives.rows.levels import Levels

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
LONGEST_SUM = 2**31 // 255**2  # whatever zero point a run brings
BIAS_SLACK = 2**-7  # of a level of the result, by which a float bias may be rounded


@dataclass(frozen=True)
class Quantized:
    """The bytes `name`, which stand for `(bytes - zero_point) * scale`."""

    name: str
    dtype: np.dtype[Any]
    scale: np.float32
    zero_point: int

    @property
    def levels(self) -> Levels:
        return Levels(self.dtype.name, float(self.scale), self.zero_point)


def quantized(graph: Graph, name: str, scale: str, zero_point: str) -> Quantized | None:
    """None unless these are bytes, with one constant scale above zero and one zero point."""
    dtype = graph.dtype(name)
    factor = graph.scalar(scale)
    zero = graph.scalar(zero_point) if zero_point else 0
    if dtype is None or dtype not in BYTES or factor is None or zero is None or not factor > 0:
        return None
    return Quantized(name, dtype, np.float32(factor), int(zero))


def dequantized(graph: Graph, name: str) -> Quantized | None:
    """The bytes that a float32 value is made from."""
    node = graph.writer.get(name)
    if not node or node.op != "DequantizeLinear" or graph.dtype(name) != np.float32:
        return None
    return quantized(graph, node.input(0), node.input(1), node.input(2))


def are_bytes(candidate: Weights) -> bool:
    fits = candidate.values.dtype in BYTES and candidate.ic <= LONGEST_SUM
    return fits and candidate.bits == 8 and not candidate.group


def read_bytes(graph: Graph, name: str, scale: str, zero_point: str, *, transposed: bool = True) -> Weights:
    return with_levels(graph, weights.read(graph, name, transposed=transposed), scale, zero_point)


def with_levels(graph: Graph, found: Weights, scale: str, zero_point: str) -> Weights:
    """Bytes, with the scales and the zero points of these names."""
    if found.ic > LONGEST_SUM:
        raise UnsupportedError(f"a sum of more than {LONGEST_SUM} products can overflow int32")
    if not are_bytes(found):
        raise UnsupportedError(f"its weights are {found.values.dtype.name}, not int8 or uint8")
    scales = weights.required(graph, scale, "its weights' scale is") if scale else None
    zero_points = weights.required(graph, zero_point, "its weights' zero point is") if zero_point else None
    return weights.per_channel(found, scales, zero_points)


def qlinear_matmul(context: Context, node: Node) -> list[Task]:
    """QLinearMatMul, and QGemm, which has an int32 bias between the weights and the result's scale."""
    graph = context.graph
    is_gemm = node.op != "QLinearMatMul"
    result_scale, result_zero_point = map(node.input, (7, 8) if is_gemm else (6, 7))
    found = read_bytes(graph, *map(node.input, (3, 4, 5)), transposed=not node.attribute("transB"))
    src = quantized(graph, *map(node.input, (0, 1, 2)))
    result = quantized(graph, node.writes[0], result_scale, result_zero_point)
    if not src or (result_scale and not result):
        raise UnsupportedError("its input or its result lacks one constant scale and zero point")
    bias = weights.required(graph, node.input(6), "its C is") if is_gemm and node.input(6) else None
    if node.attribute("transA") or (bias is not None and bias.shape not in ((found.oc,), (1, found.oc))):
        raise UnsupportedError("its input is transposed, or its C is not a row")
    scales = src.scale * np.float32(node.attribute("alpha", 1.0)) * np.asarray(found.scales, np.float32)
    options = scaling(src, scales, result, None if bias is None else bias.ravel(), found.ic)
    return [_task(Chain(context, node), src, found, **options)]


def static_task(chain: Chain, src: Quantized, found: Weights, bias: Array | None, alpha: float) -> Task:
    """For a float product of dequantised operands. `bias` is float32."""
    scales = src.scale * np.float32(alpha) * np.asarray(found.scales, np.float32)
    return _task(chain, src, found, **epilogue(chain, src, scales, bias, found.ic))


def _task(chain: Chain, src: Quantized, found: Weights, add: Array | None = None, **options: Any) -> Task:
    layer = layers.for_bytes(chain.context, found, src.dtype, **options)
    return chain.task(str(found), found.ic, (src.name,), layer if add is None else partial(layer, add=add))


def scaling(
    src: Quantized, scales: Array, result: Quantized | None, bias: Array | None, depth: int
) -> dict[str, Any]:
    """The options of a layer that gives `(sums + bias) * scales`, quantised as `result` says.

    "add" is for its call. Tools give a dead channel such a small scale that its bias fills int32.
    """
    scales = scales / result.scale if result else scales
    options: dict[str, Any] = {"scale": scales, "src_zero_point": src.zero_point}
    if result:
        options |= {"out_dtype": result.dtype, "out_zero_point": result.zero_point}
    if bias is None or _fits(bias, depth):
        return {**options, "bias": bias, "add": None}
    return {**options, "bias": None, "add": bias.astype(np.float32) * scales}


def _fits(bias: Array, depth: int) -> bool:
    return bool((abs(bias.astype(np.float64)) < 2**31 - depth * 255**2).all())


def epilogue(chain: Chain, src: Quantized, scales: Array, bias: Array | None, depth: int) -> dict[str, Any]:
    """The same for `sums * scales + bias` in floats, and for what the chain can take in."""
    chain.fusions.append("dequantize")
    units = None
    if bias is not None:
        _, foreseen = _absorb(Chain(chain.context, chain.nodes[0]), activates=True)
        units = _in_units(bias, scales, depth, slack=float(foreseen.scale) * BIAS_SLACK if foreseen else 0)
    add = bias if units is None else None  # which would come after an activation
    activation, result = _absorb(chain, activates=add is None)
    if result and add is not None:
        add = add / result.scale
    if result and isinstance(activation, Clamp):
        activation = Clamp(activation.lo / float(result.scale), activation.hi / float(result.scale))
    return {**scaling(src, scales, result, units, depth), "activation": activation, "add": add}


def _absorb(chain: Chain, *, activates: bool) -> tuple[Activation, Quantized | None]:
    activation = chain.absorb_activation() if activates else None
    result = None
    # The result's scale joins the others, ahead of the activation. Only straight pieces allow that.
    is_straight = activations.split(activation)[0] in ("", "relu", "leaky_relu", "clamp")
    if is_straight and (node := chain.next("QuantizeLinear")) and not node.attribute("precision"):
        result = quantized(chain.graph, node.writes[0], node.input(1), node.input(2))
        if result:
            chain.absorb("quantize", node)
    return activation, result


def _in_units(bias: Array, scales: Array, depth: int, slack: float) -> Array | None:
    """The bias as int32 multiples of the sums' scale, which is how most quantising tools make it."""
    units = np.rint(bias.astype(np.float64) / scales)
    is_close = np.allclose(units * scales, bias, rtol=1e-6, atol=slack)
    return units.astype(np.int32) if is_close and _fits(units, depth) else None
