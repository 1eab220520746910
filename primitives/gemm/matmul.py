"""`matmul`: NumPy's batching and broadcasting, on the inner product's planner and executor."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack, overload

import numpy as np

from brgemm import arrays
from brgemm.arrays import AnyTensor, Array, ArrayLike, DTypeLike
from brgemm.errors import invalid
from brgemm.isa.capabilities import TABLE
from brgemm.isa.elements import element
from brgemm.kernels.gemm_record import Operands
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common.checks import check_out
from brgemm.primitives.common.operation import Variations
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm.checks import ProductCall, check_call, readable
from brgemm.primitives.gemm.operation import AT, Product, check_options
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.weights.stored import Weights
from brgemm.runtime.job import Arrays
from brgemm.runtime.operands import MOST_AXES
from brgemm.runtime.shortcuts import EXACT, ShortcutsBySettings, Variation

_shortcuts = ShortcutsBySettings()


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
) -> Any:
    """`activation(a @ b)`, with NumPy's shapes and the types of `inner_product`.

    Args:
        a, b: Matrices, vectors, or stacks of matrices that broadcast. Transposed views are not copied.
        out: Takes the result. It may overlap an input.
        threads, target, impl, activation, out_dtype: As for `inner_product`.

    Returns:
        `out` if it is given, or else a tensor if `a` is one. As in NumPy, two vectors give a scalar.
    """
    given = out, a, None, None, None, b  # the driver's Operands, as far as the weights
    settings = getattr(b, "shape", None), threads, type(threads), target, impl, activation, out_dtype
    if (result := _shortcuts.run(settings, given)) is not None:
        return result

    options = check_options(
        target=target, threads=threads, impl=impl, activation=activation, out_dtype=out_dtype
    )
    result = Matmul(options).run(given, _shortcuts.of(settings))
    return result[()] if out is None and not result.shape else result


@dataclass(frozen=True)
class Matmul(Product):
    """Its operands are out, a, three of None, and b. A program may add a mul, an add and a bias."""

    name = "matmul"

    def check(self, *given: Any) -> ProductCall:
        out, a, mul, add, _, b, bias, *_ = *given, None
        list_type = arrays.float_type(a, b)
        left, right = arrays.read("a", a, list_type), arrays.read("b", b, list_type)
        stack, shape = _shapes(left.shape, right.shape)
        out = check_out(out, shape)
        options = self.options
        # As in inner_product, a float out chooses among the types that a float result may have.
        offered = "" if out is None else arrays.type_name(out.dtype)
        row = TABLE.get((arrays.type_name(left.dtype), arrays.type_name(right.dtype)))
        if row and element(row.src).is_float and offered in row.outputs and element(offered).is_float:
            options = replace(options, out_dtype=options.out_dtype or offered)

        wei = right[None] if right.ndim == 1 else right.swapaxes(-1, -2)
        if wei.ndim == 2:
            weights = readable(Weights.check(wei, bias), options.impl)
            call = check_call(left, weights, options, mul=mul, add=add)
        else:
            call = _stacked(left[None] if left.ndim == 1 else left, wei, stack, options)
        return replace(call, shape=shape, out=check_out(out, shape, call.dtype))

    def sides(self, given: tuple[Any, ...]) -> dict[str, int]:
        """A stack of products has only an activation."""
        return super().sides(given) if len(getattr(given[AT.wei], "shape", ())) == 2 else {}

    def variations(self, call: ProductCall, problem: Problem, given: Arrays) -> Variations[Problem]:
        """None where a vector has cost the result an axis that the driver counts on."""
        a, b = given[AT.src], given[AT.wei]
        assert a is not None
        assert b is not None
        if b.ndim == 2:
            return super().variations(call, problem, given)
        if min(a.ndim, b.ndim) == 1:
            return []
        rows = problem.row_class(self.options.target)
        labels = {(AT.out, -2): 0, (AT.src, -2): 0}
        stack = {(position, axis) for position in (AT.out, AT.src) for axis in range(-len(call.shape), -2)}
        return [(problem, Variation(labels, rows, stack) if len(rows) > 1 else EXACT)]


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


def _stacked(src: Array, wei: Array, stack: tuple[int, ...], options: Options) -> ProductCall:
    by_ic, by_oc = arrays.has_rows(wei), arrays.has_rows(wei.swapaxes(-1, -2))
    if options.impl == "direct" and not by_oc:
        wei = arrays.with_rows(wei.swapaxes(-1, -2)).swapaxes(-1, -2)
    elif not by_ic and (options.impl == "dot" or not by_oc):
        wei = arrays.with_rows(wei)
    src, wei = (np.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (arrays.with_rows(src), wei))
    if src.ndim > MOST_AXES:
        stack = (math.prod(stack),)
        src, wei = arrays.copyable("a", src), arrays.copyable("b", wei)
        return _stacked(
            src.reshape(*stack, *src.shape[-2:]), wei.reshape(*stack, *wei.shape[-2:]), stack, options
        )

    # Every product has the first one's geometry.
    first_src, first_wei = (
        x[(0,) * len(stack)] if all(stack) else np.zeros(x.shape[-2:], x.dtype) for x in (src, wei)
    )
    first = check_call(first_src, Weights.check(first_wei), options)
    problem = replace(first.problem, products=math.prod(stack), stacked=True)
    return replace(
        first,
        inputs=Operands(None, *first.inputs)._replace(src=src, wei=wei)[1:],
        multiply_adds=problem.multiply_adds,
        driver_shape=(*stack, problem.mb, problem.oc),
        problem=problem,
    )
