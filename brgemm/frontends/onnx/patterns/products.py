"""Products of floats. One with constant weights is a layer, which takes in a bias and an activation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError, invalid
from brgemm.frontends.onnx.patterns import activations, calling, elementwise, integers, layers, weights
from brgemm.frontends.onnx.patterns.tasks import Chain, Context, Task, Tensor
from brgemm.frontends.onnx.patterns.weights import Weights
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.gemm.matmul import Matmul

SMALL = 2**21  # multiply-adds, which take NumPy a fifth of the time that a plan takes
INT8_ACCURACY = 4  # MatMulNBits's accuracy_level that allows src to be rounded to 8 bits


@dataclass(frozen=True)
class Product:
    """`activation(alpha * src @ weights.T + beta * c)`. The strings name values."""

    src: str
    weights: Weights
    transpose_src: bool = False
    transpose_result: bool = False  # the weights are on the left
    alpha: float = 1.0
    c: str = ""
    beta: float = 1.0
    activation: Activation = None
    compute: str | None = None


def matmul(context: Context, node: Node) -> list[Task]:
    """MatMul and Gemm, and ONNX Runtime's fused forms of them, whose attributes have the same names."""
    graph, (a, b) = context.graph, node.inputs[:2]
    # With the weights on the left, A @ B is computed as (B.T @ A.T).T.
    left = a in graph.static
    name = a if left else b
    if name not in graph.static or len(graph.shape(name)) not in (0, 2) or _transposes_batch(node):
        return unpacked(context, node)
    flip_a = bool(node.attribute("transA"))
    flip_b = not node.attribute("transB")
    beta = node.attribute("beta", 1.0)
    product = Product(
        src=b if left else a,
        weights=weights.read(graph, name, transposed=flip_a if left else flip_b),
        transpose_src=flip_b if left else flip_a,
        transpose_result=left,
        alpha=node.attribute("alpha", 1.0),
        c=node.input(2) if beta else "",
        beta=beta,
        activation=activations.inside(node),
    )
    chain = Chain(context, node)
    return [_dequantized_task(chain, product) or task(chain, product)]


def _transposes_batch(node: Node) -> bool:
    return bool(node.attribute("transBatchA") or node.attribute("transBatchB"))


def unpacked(context: Context, node: Node) -> list[Task]:
    """A product with no constant matrix to pack."""
    if _transposes_batch(node):
        raise UnsupportedError("it transposes its batch")
    dtype = context.float_type(*node.inputs)
    product = calling.kernel(
        context, Matmul(context.options), dtype, None, None, None, dtype, if_small=_small
    )
    add, multiply = (elementwise.arithmetic(context, op, dtype) for op in ("Add", "Mul"))
    activate = elementwise.activate(context, activations.inside(node), dtype)
    alpha, beta = (np.array(node.attribute(name, 1.0), dtype) for name in ("alpha", "beta"))
    flip_a, flip_b = node.attribute("transA"), node.attribute("transB")

    def run(a: Tensor, b: Tensor, c: Tensor = None) -> Tensor:
        y = product(_flipped(a, flip_a), None, None, None, _flipped(b, flip_b))
        y = y if alpha == 1 else multiply(y, alpha)
        if c is not None and beta:
            y = add(y, np.broadcast_to(c if beta == 1 else multiply(c, beta), y.shape))
        return activate(y)

    def count(y: Tensor, a: Tensor, *_: Tensor) -> float:
        return float(y.size * _flipped(a, flip_a).shape[-1])

    return [Task([node], node.inputs, node.writes, run, f"{node.proto.op_type}, unpacked, {dtype}", count)]


def _small(a: Array, *others: Any) -> Any:
    """Not `np.matmul`, whose BLAS has threads of its own."""
    b = others[-1]
    if a.dtype != np.float32 or min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        return None
    is_small = max(a.size * b.shape[-1], b.size * a.shape[-2]) < SMALL
    return np.einsum("...ij,...jk->...ik", a, b) if is_small else None


def _flipped(x: Tensor, flip: bool) -> Tensor:
    return x.swapaxes(-1, -2) if flip and x.ndim > 1 else x


def matmul_nbits(context: Context, node: Node) -> list[Task]:
    compute = "int8" if node.attribute("accuracy_level") == INT8_ACCURACY else None
    product = Product(
        node.input(0), weights.of_matmul_nbits(context.graph, node), c=node.input(5), compute=compute
    )
    return [task(Chain(context, node), product)]


def _dequantized_task(chain: Chain, product: Product) -> Task | None:
    """A product of integers, if both operands come from DequantizeLinear, as in a QDQ model."""
    src = integers.dequantized(chain.graph, product.src)
    bias = _as_bias(chain.graph, product, product.c)
    rearranged = product.transpose_src or product.transpose_result or product.activation
    if not src or rearranged or (product.c and bias is None) or not integers.are_bytes(product.weights):
        return None
    scaled_bias = None if bias is None else bias * np.float32(product.beta)
    return integers.static_task(chain, src, product.weights, scaled_bias, product.alpha)


def task(chain: Chain, product: Product) -> Task:
    graph = chain.graph
    dtype = chain.context.float_type(product.src)
    bias = _as_bias(graph, product, product.c)
    # Folded into the weights, alpha could overflow or be rounded to 16 bits.
    if product.alpha != 1 or (product.c and bias is None):
        return _scaled_task(chain, product, dtype)

    rank = 0
    activation = product.activation
    if bias is not None:
        bias = bias * np.float32(product.beta)
    elif not activation and (node := chain.next("Add", *activations.WITH_BIAS)) and len(node.inputs) == 2:
        name = node.other_input(chain.result)
        if (bias := _as_bias(graph, product, name)) is not None:
            rank = len(graph.shape(name))
            activation = activations.WITH_BIAS.get(node.op)
            chain.absorb(f"bias, {activation}" if activation else "bias", node)
    layer = _layer(chain, product, dtype, bias=bias, activation=activation or chain.absorb_activation())
    if (node := chain.next("Mul")) and (factor := graph.scalar(node.other_input(chain.result))) is not None:
        chain.absorb("mul", node)  # as a row, which a program could not make of one number
        layer = partial(layer, mul=np.full(product.weights.oc, factor, np.float32))
    return _finished(chain, product, (product.src,), layer, rank)


def _layer(chain: Chain, product: Product, dtype: np.dtype[Any], **options: Any) -> Callable[..., Tensor]:
    if product.compute:
        options["compute"] = product.compute
    return layers.for_floats(chain.context, product.weights, dtype, **options)


def _scaled_task(chain: Chain, product: Product, dtype: np.dtype[Any]) -> Task:
    """With alpha as the layer's `mul`, and C as its `add`."""
    layer = _layer(chain, product, dtype)
    multiply = elementwise.arithmetic(chain.context, "Mul", dtype)
    activate = elementwise.activate(chain.context, product.activation, dtype)
    alpha = None if product.alpha == 1 else np.full(product.weights.oc, product.alpha, np.float32)
    beta = np.array(product.beta, np.float32)
    oc = product.weights.oc
    transposed = product.transpose_result

    def run(src: Tensor, c: Tensor) -> Tensor:
        if c is not None and not layers.fits(
            c.shape, (oc, len(src)) if transposed else (*src.shape[:-1], oc)
        ):
            raise invalid("the shape of C", c.shape, "must broadcast to the result")
        if c is not None and transposed:
            c = c.reshape(-1, 1) if c.ndim < 2 else c.T
        return activate(layer(src, mul=alpha, add=c if c is None or beta == 1 else multiply(c, beta)))

    return _finished(chain, product, (product.src, product.c), run, rank=0)


def _finished(
    chain: Chain, product: Product, reads: tuple[str, ...], run: Callable[..., Tensor], rank: int
) -> Task:
    """With the transposes, and the leading axes that a bias of this rank gives to the result."""
    flip_src, flip_result = product.transpose_src, product.transpose_result

    def rearranged(src: Tensor, *others: Tensor) -> Tensor:
        y = _flipped(run(_flipped(src, flip_src), *others), flip_result)
        return y.reshape((1,) * (rank - y.ndim) + y.shape)

    what = layers.describe(chain.context, product.weights, product.compute)
    is_plain = not (flip_src or flip_result or rank > 1)
    return chain.task(what, product.weights.ic, reads, run if is_plain else rearranged)


def _as_bias(graph: Graph, product: Product, name: str) -> Array | None:
    """A constant as a row of float32, if it varies only with the output channel."""
    value = graph.constant(name)
    oc = product.weights.oc
    axis = -1
    if value is None:
        return None
    if product.transpose_result:
        # The channels are the rows, unless src is a vector, so its rank must be known.
        if not (rank := 2 if name == product.c else len(graph.shape(product.src))):
            return None
        axis = -1 if rank == 1 else -2
    if value.size != 1 and not (value.ndim >= -axis and value.size == value.shape[axis] == oc):
        return None
    return np.broadcast_to(value.reshape(-1).astype(np.float32), oc)
