"""The function that a rewritten module calls.

Each call carries a recipe, as JSON, and its weights. So a compiled module runs in any process that has
imported this package, and packs its weights there on first use.
"""

import ctypes
import json
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import tvm

from brgemm.arrays import Array
from brgemm.frontends.attention import are_finite, is_ordinary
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
    return Kernel(lambda out, src, *_: _as_in_tvm(layer(src, out), *activation), layer.nbytes)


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

    def run(out: Array, src: Array, *_: Array) -> None:
        conv(src.transpose(src_axes), out.transpose(out_axes))
        _as_in_tvm(out, *activation)

    return Kernel(run, conv.nbytes)


def _as_in_tvm(out: Array, activation: str, _: float, upper_bound: float) -> None:
    """Its `clip` gives the upper bound for NaN, and its `relu` gives 0. The kernels keep NaN."""
    if activation in ("relu", "clamp") and np.isnan(out.max(initial=0)):
        out[np.isnan(out)] = upper_bound if activation == "clamp" else 0


def _attention(
    _: Sequence[Array],
    dtype: str,
    spelt_out: bool,
    causal: str | None,
    zero_rows: bool = True,
    **options: Any,
) -> Kernel:
    """`zero_rows` says that a fully masked row gives zeros, not NaN. The first recipes lack it."""

    def run(out: Array, q: Array, k: Array, v: Array, bias: Array | None = None) -> None:
        if spelt_out:
            k = k.swapaxes(-1, -2)
        else:  # Relax's operator has the heads after the tokens
            out, q, k, v = (x.swapaxes(1, 2) for x in (out, q, k, v))
        queries, keys = q.shape[-2], k.shape[-2]
        shift = abs(keys - queries) if causal == "BottomRight" else 0
        mask = bias
        if shift:
            seen = np.tri(queries, keys, shift, bool)
            mask = seen if bias is None else np.where(seen, bias, np.array(-np.inf, dtype))
        attention(q, k, v, mask, causal=bool(causal) and not shift, out=out, impl="jit", **options)
        if keys and not (is_ordinary(out) and (not causal or are_finite(v))):
            seen = np.tri(queries, keys, shift if causal else keys, bool)
            out[...] = _in_numpy(q, k, v, bias, seen, options["scale"], zero_rows)

    run(*np.ones((4, 1, 1, 1, 1), dtype))
    return Kernel(run)


def _in_numpy(
    q: Array, k: Array, v: Array, bias: Array | None, seen: Array, scale: float | None, zero_rows: bool
) -> Any:
    """Attention one operator at a time, so that NaN and infinity go where TVM takes them."""
    with np.errstate(all="ignore"):
        scores = np.matmul(q, k.swapaxes(-1, -2), dtype=np.float32)
        scores *= q.shape[-1] ** -0.5 if scale is None else scale
        scores = np.where(seen, scores if bias is None else scores + bias, -np.inf)
        peaks = scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores - peaks)
        weights /= weights.sum(axis=-1, keepdims=True)
        return np.where(zero_rows & (peaks == -np.inf), 0, weights) @ v


OPERATIONS: dict[str, Callable[..., Kernel]] = {
    "product": _product,
    "convolution": _convolution,
    "attention": _attention,
}


def make_kernel(recipe: str, constants: Sequence[Array]) -> Kernel:
    """`constants` are the weights and any bias. Raises UnsupportedError if NumPy would do the work."""
    operation, options, _ = json.loads(recipe)
    return OPERATIONS[operation](constants, **options)


class _Kept(NamedTuple):
    kernel: Kernel
    weights: Any  # the module's own tensor, whose other owners tell whether the module lives; or None


_kept: dict[str, _Kept] = {}  # by recipe, which has a digest of the weights


def _call(recipe: str, *tensors: Any) -> None:
    *operands, out = map(_as_array, tensors)
    if not (kept := _kept.get(recipe)):
        _forget_dropped_modules()
        kernel = make_kernel(recipe, operands[1:])
        kept = _kept[recipe] = _Kept(kernel, tensors[1] if kernel.nbytes else None)
    kept.kernel.run(out, *operands)


def _forget_dropped_modules() -> None:
    """TVM has no weak references, but each of its objects starts with a 32-bit count of its owners."""
    for recipe, (_, weights) in list(_kept.items()):
        if weights is not None and ctypes.c_uint32.from_address(weights.__chandle__()).value == 1:
            _kept.pop(recipe, None)


def _as_array(tensor: Any) -> Array:
    """Before version 2, NumPy makes what it gets through DLPack read-only."""
    view = np.from_dlpack(tensor)
    interface = {**view.__array_interface__, "data": (view.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=view))


tvm.register_global_func(FUNCTION, _call, override=True)
