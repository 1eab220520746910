"""`matmul`: NumPy's batching and broadcasting, on the inner product's planner and executor."""

from dataclasses import replace
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array
from brgemm.errors import invalid
from brgemm.isa.capabilities import FLOATS
from brgemm.primitives.gemm import dispatch, fallback
from brgemm.primitives.gemm.checks import check_call, check_out
from brgemm.primitives.gemm.weights import Options, Weights
from brgemm.primitives.inner_product import inner_product


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
    out_dtype: Any = None,
) -> Any:
    """`a @ b`, with the types and options of `inner_product`. Transposed views are not copied."""
    list_type = arrays.float_type(a, b)
    left, right = arrays.read("a", a, list_type), arrays.read("b", b, list_type)
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-min(2, right.ndim)]:
        raise invalid(
            "the shape of b", right.shape, f"its rows must match the columns of a, which is {left.shape}"
        )
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise invalid(
            "the shape of b", right.shape, f"its batch must broadcast with a's, {left.shape}"
        ) from None
    shape = (*batch, *left.shape[-2:-1], *(right.shape[-1:] if right.ndim > 1 else ()))
    given = None if out is None else check_out(out, shape)
    # As in inner_product, a float32 out asks for the sums of 16-bit operands unrounded.
    widening = given is not None and arrays.type_name(given.dtype) == "float32"
    if (
        out_dtype is None
        and widening
        and left.dtype == right.dtype
        and arrays.type_name(left.dtype) in FLOATS
    ):
        out_dtype = "float32"
    options = Options.check(target, threads, impl, None, out_dtype)

    wei = right[None] if right.ndim == 1 else right.swapaxes(-1, -2)
    if wei.ndim == 2:
        result = inner_product(left, wei, threads=threads, target=target, impl=impl, out_dtype=out_dtype)
    else:
        result = _batched(left[None] if left.ndim == 1 else left, wei, batch, options)
    result = result.reshape(shape)
    if given is None:
        return arrays.like(a, result)
    if given.dtype.newbyteorder("=") != result.dtype:
        raise invalid(
            "the type of out", arrays.type_name(given.dtype), f"must be {arrays.type_name(result.dtype)}"
        )
    given[...] = result
    return out


def _batched(src: Array, wei: Array, batch: tuple[int, ...], options: Options) -> Array:
    by_ic, by_oc = arrays.has_rows(wei), arrays.has_rows(wei.swapaxes(-1, -2))
    if options.impl == "direct" and not by_oc:
        wei = np.ascontiguousarray(wei.swapaxes(-1, -2)).swapaxes(-1, -2)
    elif not by_ic and (options.impl == "dot" or not by_oc):
        wei = np.ascontiguousarray(wei)
    src, wei = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (arrays.with_rows(src), wei))

    # Every product has the first one's geometry, and the driver gets a table of where each starts.
    first_src, first_wei = (
        x[(0,) * len(batch)] if all(batch) else np.zeros(x.shape[-2:], x.dtype) for x in (src, wei)
    )
    call = check_call(
        first_src, Weights.check(first_wei, None, None, None, None, None), options, None, None, None
    )
    offsets = np.zeros((*batch, 2), np.int64)
    for axis, index in enumerate(np.indices(batch, sparse=True)):
        offsets += index[..., None] * (src.strides[axis], wei.strides[axis])
    problem = replace(call.problem, batch=offsets.size // 2)
    result = np.empty((*batch, problem.mb, problem.oc), arrays.dtype_of(problem.out))
    if not dispatch.run_fresh(
        problem, options, [result, src, None, None, None, wei, None, None, None, offsets]
    ):
        for at in np.ndindex(batch):
            result[at] = fallback.compute(
                replace(call, src=src[at], weights=replace(call.weights, data=wei[at]))
            )
    return result
