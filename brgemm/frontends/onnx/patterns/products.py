"""Products of floats with constant weights, and whatever a layer can do after one.

The pattern is:

    MatMul, Gemm or one of their like   [Add a bias]  [activation]  [Mul]  [Add]
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns import activations, integers, layers, rows, weights
from brgemm.frontends.onnx.patterns.tasks import Chain, Context, Task
from brgemm.frontends.onnx.patterns.weights import Weights
from brgemm.frontends.onnx.reading.graph import Graph
from brgemm.frontends.onnx.reading.node import Node
from brgemm.kernels.micro.activations import Activation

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
    if node.attribute("transBatchA") or node.attribute("transBatchB"):
        raise UnsupportedError("it transposes its batch")
    # With the weights on the left, A @ B is computed as (B.T @ A.T).T.
    left = a in graph.static
    flip_a, flip_b = bool(node.attribute("transA")), not node.attribute("transB")
    beta = node.attribute("beta", 1.0)
    product = Product(
        src=b if left else a,
        weights=weights.read(graph, a if left else b, transposed=flip_a if left else flip_b),
        transpose_src=flip_b if left else flip_a,
        transpose_result=left,
        alpha=node.attribute("alpha", 1.0),
        c=node.input(2) if beta else "",
        beta=beta,
        activation=activations.inside(node),
    )
    chain = Chain(context, node)
    return [_dequantized_task(chain, product) or task(chain, product)]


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
    dtype = rows.float_type(graph, product.src)
    bias = _as_bias(graph, product, product.c)
    # Folded into the weights, alpha could overflow or be rounded to 16 bits.
    if product.alpha != 1 or (product.c and bias is None):
        return _scaled_task(chain, product, dtype)

    rank, activation = 0, product.activation
    if bias is not None:
        bias = bias * np.float32(product.beta)
    elif not activation and (node := chain.next("Add", *activations.WITH_BIAS)) and len(node.inputs) == 2:
        name = node.other_input(chain.result)
        if (bias := _as_bias(graph, product, name)) is not None:
            rank, activation = len(graph.shape(name)), activations.WITH_BIAS.get(node.op)
            chain.absorb(f"bias, {activation}" if activation else "bias", node)
    run = _layer(chain, product, dtype, bias=bias, activation=activation or chain.absorb_activation())
    run = _rearranged(run, product, rank)
    sides = {} if product.transpose_result else {"Mul": 1, "Add": 2}
    return chain.task(
        layers.describe(chain.context, product.weights, product.compute),
        product.weights.ic,
        (product.src, "", ""),
        run,
        **sides,
    )


def _layer(chain: Chain, product: Product, dtype: np.dtype[Any], **options: Any) -> Callable[..., Array]:
    if product.compute:
        options["compute"] = product.compute
    layer = layers.for_floats(chain.context, product.weights, dtype, **options)
    return layers.with_sides(layer, product.weights.oc)


def _scaled_task(chain: Chain, product: Product, dtype: np.dtype[Any]) -> Task:
    """With alpha as the layer's `mul`, and C as its `add`."""
    activate = product.activation and rows.kernel(chain.context, product.activation, dtype)
    multiply, oc = _layer(chain, product, dtype), product.weights.oc
    alpha = None if product.alpha == 1 else np.full(oc, product.alpha, np.float32)
    beta, transposed = np.float32(product.beta), product.transpose_result

    def run(src: Array, c: Any) -> Array:
        add = np.atleast_2d(c).T if transposed and c is not None else c
        if add is not None and not layers.fits(add.shape, (*src.shape[:-1], oc)):
            raise ValueError(f"the shape of C is {c.shape}: must broadcast to the product's")
        y = multiply(
            src, alpha, add if add is None or beta == 1 else np.multiply(add, beta, dtype=np.float32)
        )
        return activate(y) if activate else y

    what = layers.describe(chain.context, product.weights, product.compute)
    return chain.task(what, product.weights.ic, (product.src, product.c), _rearranged(run, product, rank=0))


def _rearranged(run: Callable[..., Array], product: Product, rank: int) -> Callable[..., Array]:
    """With the transposes, and the leading axes that a bias of this rank gives to the result."""
    flip_src, flip_result = product.transpose_src, product.transpose_result
    if not (flip_src or flip_result or rank > 1):
        return run

    def rearranged(src: Array, *sides: Array | None) -> Array:
        y = run(src.swapaxes(-1, -2) if flip_src and src.ndim > 1 else src, *sides)
        y = y.swapaxes(-1, -2) if flip_result and y.ndim > 1 else y
        return y.reshape((1,) * (rank - y.ndim) + y.shape)

    return rearranged


def _as_bias(graph: Graph, product: Product, name: str) -> Array | None:
    """A constant as a row of float32, if it varies only with the output channel."""
    value, oc, axis = graph.constant(name), product.weights.oc, -1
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
