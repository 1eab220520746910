"""The function that a rewritten module calls.

Each call carries a recipe, as JSON, and its weights. So a compiled module runs in any process that has
imported this package, and packs its weights there on first use.
"""

import json
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import tvm

from brgemm.arrays import Array
from brgemm.kernels.micro import activations
from brgemm.primitives.attention.function import attention
from brgemm.primitives.convolution.layer import Convolution
from brgemm.primitives.gemm.layer import InnerProduct

FUNCTION = "brgemm.call"


class Kernel(NamedTuple):
    run: Callable[..., Any]  # takes the output, and then the call's operands
    nbytes: int = 0


def _product(constants: Sequence[Array], activation: tuple[str, float, float], target: str | None) -> Kernel:
    layer = InnerProduct(*constants, activation=activations.join(*activation), target=target, impl="jit")
    layer.explain(constants[0][:1])
    return Kernel(lambda out, src, *_: layer(src, out), layer.nbytes)


def _convolution(
    constants: Sequence[Array],
    activation: tuple[str, float, float],
    src_axes: list[int],
    out_axes: list[int],
    **options: Any,
) -> Kernel:
    """The axes turn src and the output to channels first."""
    conv = Convolution(*constants, activation=activations.join(*activation), impl="jit", **options)
    _, group_ic, *window = constants[0].shape
    sizes = [size * step for size, step in zip(window, options["dilation"], strict=True)]
    conv.explain(np.empty((group_ic * options["groups"], *sizes), constants[0].dtype))
    return Kernel(lambda out, src, *_: conv(src.transpose(src_axes), out.transpose(out_axes)), conv.nbytes)


def _attention(_: Sequence[Array], dtype: str, spelt_out: bool, causal: str | None, **options: Any) -> Kernel:
    def run(out: Array, q: Array, k: Array, v: Array, mask: Array | None = None) -> None:
        if spelt_out:
            k = k.swapaxes(-1, -2)
        else:  # Relax's operator has the heads after the tokens
            out, q, k, v = (x.swapaxes(1, 2) for x in (out, q, k, v))
        queries, keys = q.shape[-2], k.shape[-2]
        shifted = causal == "BottomRight" and queries != keys
        if shifted:
            seen = np.tri(queries, keys, abs(keys - queries), bool)
            mask = seen if mask is None else np.where(seen, mask, np.array(-np.inf, dtype))
        attention(q, k, v, mask, causal=bool(causal) and not shifted, out=out, impl="jit", **options)

    run(*np.zeros((4, 1, 1, 1, 1), dtype))
    return Kernel(run)


OPERATIONS: dict[str, Callable[..., Kernel]] = {
    "product": _product,
    "convolution": _convolution,
    "attention": _attention,
}
_kernels: dict[str, Kernel] = {}  # by recipe, which has a digest of the weights


def kernel_for(recipe: str, constants: Sequence[Array]) -> Kernel:
    """`constants` are the weights and any bias. Raises UnsupportedError if NumPy would do the work."""
    if recipe not in _kernels:
        operation, options, _ = json.loads(recipe)
        _kernels[recipe] = OPERATIONS[operation](constants, **options)
    return _kernels[recipe]


def _call(recipe: str, *tensors: Any) -> None:
    *operands, out = map(_as_array, tensors)
    kernel_for(recipe, operands[1:]).run(out, *operands)


def _as_array(tensor: Any) -> Array:
    """Before version 2, NumPy makes what it gets through DLPack read-only."""
    view = np.from_dlpack(tensor)
    interface = {**view.__array_interface__, "data": (view.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=view))


tvm.register_global_func(FUNCTION, _call, override=True)
