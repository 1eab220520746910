"""Makes the layers that products run on, and calls them as ONNX's operators would."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import InvalidArgumentError, UnsupportedError
from brgemm.frontends.onnx.steps import Context
from brgemm.frontends.onnx.weights import Weights
from brgemm.primitives.gemm.plan import Plan
from brgemm.primitives.layer import InnerProduct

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
    """`options` are InnerProduct's."""
    settings, trial = context.settings, np.empty((1, weights.ic), src_type)

    def make(**all_options: Any) -> InnerProduct:
        if weights.scales is None:
            return InnerProduct(weights.values, **all_options)
        raise UnsupportedError("quantised")

    if weights.scales is None and settings.quantize:
        options["quantize"] = settings.quantize
    if settings.compute and (weights.scales is not None or settings.quantize):
        options["compute"] = settings.compute
    return shared(context, weights.key, make, trial, **options)


def for_bytes(context: Context, weights: Weights, src_type: np.dtype[Any], **options: Any) -> InnerProduct:
    """`options` are InnerProduct's. The weights' scales are the caller's to apply."""

    def make(**all_options: Any) -> InnerProduct:
        return InnerProduct(weights.values, **all_options)

    trial = np.empty((1, weights.ic), src_type)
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


def describe(context: Context, weights: Weights) -> str:
    quantize = context.settings.quantize if weights.scales is None else None
    return f"{weights} as {quantize}" if quantize else str(weights)


def fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Whether an operand of this shape broadcasts to `whole`."""
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, wanted) for size, wanted in pairs)
