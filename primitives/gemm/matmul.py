"""`matmul`: NumPy's batching and broadcasting, on the inner product's planner and executor."""

import math
from dataclasses import replace
from typing import Any, TypedDict, Unpack, overload

import numpy as np

from brgemm import arrays
from brgemm.arrays import AnyTensor, Array, ArrayLike, DTypeLike, Tensor
from brgemm.errors import invalid
from brgemm.isa.elements import element
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm import dispatch, fallback
from brgemm.primitives.gemm.checks import check_call, check_out
from brgemm.primitives.gemm.inner_product import inner_product
from brgemm.primitives.weights.stored import Weights
from brgemm.runtime.operands import MOST_AXES


class Keywords(TypedDict, total=False):
    """The keyword arguments of `matmul`."""

    threads: int | None
    target: str | None
    impl: str | None
    activation: Activation
    out_dtype: DTypeLike | None


@overload
def matmul(  # type: ignore[overload-overlap]
    a: AnyTensor, b: ArrayLike, out: ArrayLike | None = None, **keywords: Unpack[Keywords]
) -> AnyTensor: ...
@overload
def matmul(
    a: ArrayLike, b: ArrayLike, out: ArrayLike | None = None, **keywords: Unpack[Keywords]
) -> Array: ...
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    out: ArrayLike | None = None,
    *,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
    activation: Activation = None,
    out_dtype: DTypeLike | None = None,
) -> Array | Tensor:
    """`activation(a @ b)`, with NumPy's shapes and the types of `inner_product`.

    Args:
        a, b: Matrices, vectors, or stacks of matrices that broadcast. Transposed views are not copied.
        out: Takes the result. It may overlap an input.
        threads, target, impl, activation, out_dtype: As for `inner_product`.

    Returns:
        `out` if it is given, or else a tensor if `a` is one. As in NumPy, two vectors give a scalar.
    """
    keywords = Keywords(threads=threads, target=target, impl=impl, activation=activation, out_dtype=out_dtype)
    if type(a) is np.ndarray and type(b) is np.ndarray and a.ndim > 1 and a.shape[-1:] == b.shape[:-1]:
        return inner_product(a, b.T, out=out, **keywords)  # plain matrices take its shortcuts

    list_type = arrays.float_type(a, b)
    left, right = arrays.read("a", a, list_type), arrays.read("b", b, list_type)
    stack, shape = _shapes(left.shape, right.shape)
    given = None if out is None else check_out(out, shape)
    # As in inner_product, a float32 out asks for the sums of 16-bit operands unrounded.
    same_floats = left.dtype == right.dtype and element(arrays.type_name(left.dtype)).is_float
    if out_dtype is None and same_floats and given is not None and arrays.type_name(given.dtype) == "float32":
        keywords["out_dtype"] = "float32"

    wei = right[None] if right.ndim == 1 else right.swapaxes(-1, -2)
    if wei.ndim == 2:
        result = inner_product(left, wei, **keywords).reshape(shape)
    else:
        src = left[None] if left.ndim == 1 else left
        result = _stacked(src, wei, stack, Options.check(**keywords)).reshape(shape)
    if given is not None:
        if given.dtype.newbyteorder("=") != result.dtype:
            raise invalid(
                "the type of out", arrays.type_name(given.dtype), f"must be {arrays.type_name(result.dtype)}"
            )
        given[...] = result
    returned: Any = arrays.returned(result, like=a, out=out)
    return returned[()] if out is None and not shape else returned  # type: ignore[no-any-return]


def _shapes(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the stack, and of the result."""
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
        raise invalid("the shape of b", b, f"its rows must match the columns of a, which is {a}")
    try:
        stack = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise invalid("the shape of b", b, f"its batch must broadcast with a's, {a}") from None
    columns = b[-1:] if len(b) > 1 else ()
    return stack, (*stack, *a[-2:-1], *columns)


def _stacked(src: Array, wei: Array, stack: tuple[int, ...], options: Options) -> Array:
    by_ic, by_oc = arrays.has_rows(wei), arrays.has_rows(wei.swapaxes(-1, -2))
    if options.impl == "direct" and not by_oc:
        wei = arrays.with_rows(wei.swapaxes(-1, -2)).swapaxes(-1, -2)
    elif not by_ic and (options.impl == "dot" or not by_oc):
        wei = arrays.with_rows(wei)
    src, wei = (np.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (arrays.with_rows(src), wei))
    if src.ndim > MOST_AXES:
        return np.stack([_stacked(*pair, stack[1:], options) for pair in zip(src, wei, strict=True)])

    # Every product has the first one's geometry.
    first_src, first_wei = (
        x[(0,) * len(stack)] if all(stack) else np.zeros(x.shape[-2:], x.dtype) for x in (src, wei)
    )
    call = check_call(first_src, Weights.check(first_wei), options)
    problem = replace(call.problem, products=math.prod(stack), stacked=True)
    result = np.empty((*stack, problem.mb, problem.oc), arrays.dtype_of(problem.out))
    if not dispatch.run_generated(problem, options, call.operands(result)._replace(src=src, wei=wei)):
        for at in np.ndindex(stack):
            result[at] = fallback.compute(
                replace(call, src=src[at], weights=replace(call.weights, data=wei[at]))
            )
    return result
