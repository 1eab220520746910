"""PyTorch's functions in terms of our operations, which may be running or being traced.

Each takes the graph's site and the call's own arguments, and raises for a form that it does not know. A
tensor among them is a weight, or a view of one. Every other is an array, or a program's value.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brgemm import arrays
from brgemm.frontends.torch import packed
from brgemm.frontends.torch.operands import FLOAT_TYPES, read
from brgemm.frontends.torch.records import Declined, Site, describe
from brgemm.frontends.torch.rowwise import ACTIVATIONS, over_last_axes
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.attention.function import attention
from brgemm.primitives.gemm.inner_product import inner_product
from brgemm.primitives.gemm.matmul import matmul as batched_matmul
from brgemm.primitives.rows import functions

Lowering = Callable[..., Any]


def array(operand: Any) -> Any:
    return read(operand) if isinstance(operand, Tensor) else operand


def type_of(*operands: Any) -> str:
    """The one float type of those that are not None."""
    types = {arrays.type_name(array(x).dtype) for x in operands if x is not None}
    if len(types) > 1 or not types <= set(map(describe, FLOAT_TYPES)):
        raise Declined("its inputs are not of one float type")
    return types.pop()


def linear(site: Site, input: Any, weight: Any, bias: Any = None) -> Any:
    type_of(input, weight, bias)
    if weight.ndim != 2 or (bias is not None and tuple(bias.shape) != weight.shape[:1]):
        raise Declined("it is not a matrix and a row")
    use = packed.find(site, weight, False) if isinstance(weight, Tensor) else None
    if use is None:
        return inner_product(array(input), array(weight), array(bias), **site.options())
    if bias is None or isinstance(bias, Tensor):
        return use.layer(site, array(bias))(array(input))
    return arithmetic("add", site, use.layer(site, None)(array(input)), bias)


def addmm(site: Site, input: Any, mat1: Any, mat2: Any) -> Any:
    return linear(site, mat1, mat2.T, input)


def matmul(site: Site, input: Any, other: Any) -> Any:
    if other.ndim == 2 and not isinstance(input, Tensor):
        return linear(site, input, other.T)
    if isinstance(input, Tensor) and input.ndim == 2 and other.ndim > 1:
        return linear(site, array(other).swapaxes(-1, -2), input).swapaxes(-1, -2)
    type_of(input, other)
    return batched_matmul(array(input), array(other), **site.options())


def attend(
    site: Site,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    type_of(query, key, value)
    if dropout_p or (is_causal and attn_mask is not None) or not query.ndim == key.ndim == value.ndim:
        raise Declined("it has dropout, two masks, or inputs with different numbers of axes")
    return attention(
        *map(array, (query, key, value, attn_mask)), causal=is_causal, scale=scale, **site.options()
    )


def layer_norm(
    site: Site, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    type_of(input, weight, bias)
    rows, gain, shift = over_last_axes(len(normalized_shape), *map(array, (input, weight, bias)))
    return functions.layer_norm(rows, gain, shift, eps, **site.options()).reshape(input.shape)


def rms_norm(site: Site, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if type_of(input, weight) == "float32" and eps is None:  # for 16 bits, versions of PyTorch differ
        eps = torch.finfo(torch.float32).eps
    rows, gain = over_last_axes(len(normalized_shape), array(input), array(weight))
    return functions.rms_norm(rows, gain, float(eps), **site.options()).reshape(input.shape)


def softmax(site: Site, input: Any, dim: int, dtype: Any = None, *, _stacklevel: int = 0) -> Any:
    rows = (array(input) if dtype is None else convert(site, input, dtype)).swapaxes(dim, -1)
    return functions.softmax(rows, **site.options()).swapaxes(dim, -1)


def activate(site: Site, input: Any, activation: Activation) -> Any:
    return functions.activate(array(input), activation, **site.options())


def _activation(name: str, site: Site, input: Any, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
    settings = [x for x in args if type(x) is not bool]  # `inplace` is the plan's business
    return activate(site, input, ACTIVATIONS[name](*settings, **kwargs))


def arithmetic(name: str, site: Site, input: Any, other: Any) -> Any:
    """As in PyTorch, a number is a float32, and has no say in the result's type."""
    own_type = type_of(*[x for x in (input, other) if not isinstance(x, int | float)])
    with np.errstate(over="ignore"):
        operands = [
            np.array(x, np.float32) if isinstance(x, int | float) else array(x) for x in (input, other)
        ]
    return convert(site, functions.combine(name, *operands, **site.options()), getattr(torch, own_type))


def convert(site: Site, input: Any, dtype: torch.dtype) -> Any:
    if dtype not in FLOAT_TYPES:
        raise Declined("it is not a conversion between float types")
    if type_of(input) == describe(dtype):
        return array(input)
    return functions.copy(array(input), describe(dtype), **site.options())


def _join(join: Any, site: Site, tensors: Any, dim: int = 0) -> Any:
    type_of(*tensors)
    parts = list(map(array, tensors))
    if not all(isinstance(x, np.ndarray) for x in parts):
        return join(parts, dim)
    return join([x.view(parts[0].dtype) for x in parts], dim)  # bfloat16 has two spellings


# Those that do so little for an element that they need other work beside them.
SLIGHT: dict[str, Lowering] = {
    **dict.fromkeys(["add", "add_", "iadd"], partial(arithmetic, "add")),
    **dict.fromkeys(["sub", "sub_", "isub"], partial(arithmetic, "subtract")),
    **dict.fromkeys(["mul", "mul_", "imul"], partial(arithmetic, "multiply")),
    **dict.fromkeys(["div", "div_", "truediv", "itruediv"], partial(arithmetic, "divide")),
    "neg": lambda site, input: arithmetic("multiply", site, input, -1),
    **dict.fromkeys(["cat", "concat"], partial(_join, np.concatenate)),
    "stack": partial(_join, np.stack),
    "to": convert,
    "float": lambda site, input: convert(site, input, torch.float32),
    "type_as": lambda site, input, other: convert(site, input, getattr(torch, type_of(other))),
}
LOWERINGS: dict[str, Lowering] = SLIGHT | {
    "linear": linear,
    "addmm": addmm,
    **dict.fromkeys(["matmul", "mm", "bmm"], matmul),
    "scaled_dot_product_attention": attend,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "softmax": softmax,
    **{name + ending: partial(_activation, name) for name in ACTIVATIONS for ending in ("", "_")},
}
