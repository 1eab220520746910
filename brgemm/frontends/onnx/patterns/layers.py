"""Makes the layers that products run on, and calls them as ONNX's operators would."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.frontends.onnx.patterns.tasks import Context
from brgemm.frontends.onnx.patterns.weights import Weights
from brgemm.isa.capabilities import TABLE
from brgemm.primitives.gemm.layer import InnerProduct
from brgemm.primitives.gemm.plan import Plan
from brgemm.primitives.weights.quantized_weights import QuantizedWeights
from brgemm.runtime import selection

T = TypeVar("T")


def shared(context: Context, key: Hashable, make: Callable[..., T], trial: Array, **options: Any) -> T:
    """A layer or a convolution, which nodes with the same weights and options share.

    `key` stands for the weights that `make` packs. Raises UnsupportedError if no kernel would run `trial`.
    """
    given = {name: x.tobytes() if isinstance(x, np.ndarray) else x for name, x in options.items()}
    key = (key, trial.dtype, frozenset(item for item in given.items() if item[1] is not None))
    if key not in context.layers:
        try:
            layer: Any = make(threads=context.settings.threads, target=context.settings.target, **options)
            plan = layer.explain(trial)
        except InvalidArgumentError as error:  # ONNX Runtime may still have an answer
            raise UnsupportedError(str(error)) from error
        if plan.impl == "numpy" and trial.size and layer.nbytes:
            raise UnsupportedError(
                next(iter(plan.declined.values())) if isinstance(plan, Plan) else plan.reason
            )
        context.layers[key] = layer
    result: T = context.layers[key]
    return result


def for_floats(context: Context, weights: Weights, src_type: np.dtype[Any], **options: Any) -> InnerProduct:
    """`options` are InnerProduct's. The session's settings add `quantize` and `compute`."""
    settings, trial = context.settings, np.empty((1, weights.ic), src_type)
    if weights.scales is None:
        if settings.quantize:
            options |= {"quantize": settings.quantize, "compute": settings.compute}
        if weights.values.dtype != src_type and not _has_kernel(context, src_type, weights.values.dtype):
            weights = replace(weights, values=weights.values.astype(src_type))  # as the model's Cast would
        return shared(context, weights.key, partial(InnerProduct, weights.values), trial, **options)

    def make(**all_options: Any) -> InnerProduct:
        assert weights.scales is not None
        held = QuantizedWeights(
            weights.values, weights.scales, weights.zero_points, bits=weights.bits, group=weights.group
        )
        return InnerProduct(held, **all_options)

    if settings.compute and weights.values.dtype.kind in "iu":
        options["compute"] = settings.compute
    return shared(context, weights.key, make, trial, **options)


def _has_kernel(context: Context, src_type: np.dtype[Any], weights_type: np.dtype[Any]) -> bool:
    row = TABLE.get((src_type.name, weights_type.name))
    return bool(row and row.on(selection.resolve(context.settings.target)).way)


def for_bytes(context: Context, weights: Weights, src_type: np.dtype[Any], **options: Any) -> InnerProduct:
    """`options` are InnerProduct's. The weights' scales are the caller's to apply."""
    make, trial = partial(InnerProduct, weights.values), np.empty((1, weights.ic), src_type)
    return shared(context, weights.key, make, trial, wei_zero_point=weights.zero_points, **options)


def with_sides(layer: InnerProduct, oc: int) -> Callable[..., Array]:
    """`layer(src) * mul + add`, where those two may be larger than the layer's result."""

    def run(src: Array, mul: Any = None, add: Any = None, zero_point: Any = None) -> Any:
        # A layer that can read its operands in place skips its checks.
        src = np.ascontiguousarray(src)
        if mul is not None and mul.size == 1 and mul.ndim < 2:
            mul = np.full(oc, mul)
        try:
            return layer(src, mul=mul, add=add, src_zero_point=zero_point)
        except InvalidArgumentError:
            y = layer(src, src_zero_point=zero_point)
        y = y if mul is None else y * mul
        return y if add is None else y + add

    return run


def describe(context: Context, weights: Weights, compute: str | None = None) -> str:
    """For the report. `compute` is the node's own."""
    settings, text = context.settings, str(weights)
    if weights.scales is None and settings.quantize:
        text += f" as {settings.quantize}"
    has_levels = weights.values.dtype.kind in "iu" or (weights.scales is None and settings.quantize)
    return f"{text}, src as int8" if has_levels and (compute or settings.compute) else text


def fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Whether an operand of this shape broadcasts to `whole`."""
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, wanted) for size, wanted in pairs)
