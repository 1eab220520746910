"""Makes the layers that products run on."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from brgemm.arrays import Array
from brgemm.errors import UnsupportedError
from brgemm.frontends.onnx.patterns.tasks import Context
from brgemm.frontends.onnx.patterns.weights import Weights
from brgemm.isa.capabilities import TABLE
from brgemm.primitives.gemm.layer import InnerProduct
from brgemm.primitives.gemm.plan import Plan
from brgemm.primitives.weights.quantized_weights import QuantizedWeights

T = TypeVar("T")


def shared(context: Context, key: Hashable, make: Callable[..., T], trial: Array, **options: Any) -> T:
    """A layer or a convolution, which nodes with the same weights and options share.

    `key` stands for the weights that `make` packs. Raises UnsupportedError if no kernel would run `trial`.
    """
    given = {name: x.tobytes() if isinstance(x, np.ndarray) else x for name, x in options.items()}
    key = (key, trial.dtype, frozenset(item for item in given.items() if item[1] is not None))
    if key not in context.layers:
        layer: Any = make(**context.choices, **options)
        plan = layer.explain(trial)
        if plan.impl == "numpy" and trial.size and layer.nbytes:
            raise UnsupportedError(
                next(iter(plan.declined.values())) if isinstance(plan, Plan) else plan.reason
            )
        context.layers[key] = layer
    result: T = context.layers[key]
    return result


def for_floats(context: Context, weights: Weights, src_type: np.dtype[Any], **options: Any) -> InnerProduct:
    """`options` are InnerProduct's. The session's settings add `quantize` and `compute`."""
    trial = np.empty((1, weights.ic), src_type)
    if weights.scales is None:
        if context.quantize:
            options |= {"quantize": context.quantize, "compute": context.compute}
        if weights.values.dtype != src_type and not _has_kernel(context, src_type, weights.values.dtype):
            weights = replace(weights, values=weights.values.astype(src_type))  # as the model's Cast would
        return shared(context, weights.key, partial(InnerProduct, weights.values), trial, **options)

    def make(**all_options: Any) -> InnerProduct:
        assert weights.scales is not None
        held = QuantizedWeights(
            weights.values, weights.scales, weights.zero_points, bits=weights.bits, group=weights.group
        )
        return InnerProduct(held, **all_options)

    if context.compute and weights.values.dtype.kind in "iu":
        options["compute"] = context.compute
    return shared(context, weights.key, make, trial, **options)


def _has_kernel(context: Context, src_type: np.dtype[Any], weights_type: np.dtype[Any]) -> bool:
    row = TABLE.get((src_type.name, weights_type.name))
    return bool(row and row.on(context.options.target).way)


def for_bytes(context: Context, weights: Weights, src_type: np.dtype[Any], **options: Any) -> InnerProduct:
    """`options` are InnerProduct's. The weights' scales are the caller's to apply."""
    make = partial(InnerProduct, weights.values)
    trial = np.empty((1, weights.ic), src_type)
    return shared(context, weights.key, make, trial, wei_zero_point=weights.zero_points, **options)


def describe(context: Context, weights: Weights, compute: str | None = None) -> str:
    """For the report. `compute` is the node's own."""
    text = str(weights)
    if weights.scales is None and context.quantize:
        text += f" as {context.quantize}"
    has_levels = weights.values.dtype.kind in "iu" or (weights.scales is None and context.quantize)
    return f"{text}, src as int8" if has_levels and (compute or context.compute) else text


def fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Whether an operand of this shape broadcasts to `whole`."""
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, wanted) for size, wanted in pairs)
