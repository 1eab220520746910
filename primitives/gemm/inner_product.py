"""`inner_product` and `explain`: a fully connected layer on weights that are used as they come."""

from collections.abc import Hashable
from typing import Any, TypedDict, Unpack, overload

from numpy import ndarray

from brgemm import arrays
from brgemm.arrays import AnyTensor, Array, ArrayLike, DTypeLike, Tensor
from brgemm.errors import InvalidArgumentError
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm import dispatch
from brgemm.primitives.gemm.checks import Call, check_call, never_overflows
from brgemm.primitives.gemm.plan import Plan
from brgemm.primitives.weights.stored import Weights
from brgemm.runtime.interpreter import ENVIRONMENT
from brgemm.runtime.shortcuts import NONE, Shortcuts
from brgemm.tables import remember

_shortcuts: dict[Hashable, Shortcuts] = {}


class Keywords(TypedDict, total=False):
    """The keyword arguments of `inner_product`."""

    out: ArrayLike | None
    threads: int | None
    target: str | None
    impl: str | None
    activation: Activation
    mul: ArrayLike | None
    add: ArrayLike | None
    out_dtype: DTypeLike | None
    scale: ArrayLike | None
    src_zero_point: ArrayLike | None
    wei_zero_point: ArrayLike | None
    out_zero_point: ArrayLike | None


@overload
def inner_product(  # type: ignore[overload-overlap]
    src: AnyTensor, wei: ArrayLike, bias: ArrayLike | None = None, **keywords: Unpack[Keywords]
) -> AnyTensor: ...
@overload
def inner_product(
    src: ArrayLike, wei: ArrayLike, bias: ArrayLike | None = None, **keywords: Unpack[Keywords]
) -> Array: ...
def inner_product(
    src: ArrayLike,
    wei: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    out: ArrayLike | None = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
    activation: Activation = None,
    mul: ArrayLike | None = None,
    add: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    scale: ArrayLike | None = None,
    src_zero_point: ArrayLike | None = None,
    wei_zero_point: ArrayLike | None = None,
    out_zero_point: ArrayLike | None = None,
) -> Array | Tensor:
    """`activation(src @ wei.T + bias) * mul + add`. To use weights again, `InnerProduct` is faster.

    Args:
        src: (..., IC). An array of any layout, a CPU tensor or a list, as every operand may be.
        wei: (OC, IC). With 3 to 5 dimensions, both it and src are flattened after axis 0.
        bias: (OC,).
        out: Takes the result. It may overlap an input.
        threads: The most to use. By default BRGEMM_NUM_THREADS, or else every CPU that is allowed.
        target: A name from `targets()`. By default BRGEMM_TARGET, or else this machine.
        impl: Forces "direct", "packed", "dot" or "numpy". "jit" is any but NumPy, or else UnsupportedError.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", a `Clamp` or a `LeakyRelu`.
        mul, add: Broadcast to the result.
        out_dtype: The result's type, where the capability table gives a choice.
        scale: For 8-bit operands: turns their int32 sums into floats. One value, or one for each OC.
        src_zero_point: Subtracted from 8-bit src.
        wei_zero_point: Subtracted from 8-bit weights. One value, or one for each OC.
        out_zero_point: Added to an 8-bit result.

    Returns:
        `out` if it is given, a tensor if `src` is one, and otherwise an ndarray.
    """
    operands = out, src, mul, add, None, wei, bias  # the driver's Operands, as far as the bias
    key: Any = None
    known, result = NONE, None
    if (
        scale is src_zero_point is wei_zero_point is out_zero_point is None
        and type(wei) is ndarray
        and (bias is None or wei.itemsize > 1 or _small_bias(wei, bias))
    ):
        where = ENVIRONMENT.get(b"BRGEMM_TARGET") if target is None else target
        key = wei.shape, threads, type(threads), where, impl, activation, out_dtype
        try:
            known = _shortcuts.get(key, known)
        except TypeError:  # an unhashable option, which the checks will name
            key = None
        if (result := known.run(operands)) is not None:
            return result

    call, options = _check(
        src,
        wei,
        bias,
        out=out,
        threads=threads,
        target=target,
        impl=impl,
        activation=activation,
        mul=mul,
        add=add,
        out_dtype=out_dtype,
        scale=scale,
        src_zero_point=src_zero_point,
        wei_zero_point=wei_zero_point,
        out_zero_point=out_zero_point,
    )
    if key and (learnt := dispatch.learn(known, operands, call, options)):
        result = remember(_shortcuts, key, learnt).run(operands)
    return arrays.returned(dispatch.execute(call, options), like=src, out=out) if result is None else result


def _small_bias(wei: Array, bias: object) -> bool:
    """A shortcut reads no values, so it may not take a bias that could carry 8-bit sums past int32."""
    return type(bias) is ndarray and wei.shape[:1] == (bias.size,) and never_overflows(wei[:1].size, bias)


def explain(
    src: ArrayLike, wei: ArrayLike, bias: ArrayLike | None = None, **options: Unpack[Keywords]
) -> Plan:
    """The plan that `inner_product` would follow with the same `src`, `wei`, `bias` and `options`.

    Nothing is compiled or run.
    """
    if unknown := [name for name in options if name not in Keywords.__annotations__]:
        raise InvalidArgumentError(f"{', '.join(unknown)}: inner_product has no such option")
    call, checked = _check(src, wei, bias, **options)
    return dispatch.plan_for(call.problem, checked)


def _check(src: Any, wei: Any, bias: Any, **given: Unpack[Keywords]) -> tuple[Call, Options]:
    options = Options.check(
        target=given.get("target"),
        threads=given.get("threads"),
        impl=given.get("impl"),
        activation=given.get("activation"),
        out_dtype=given.get("out_dtype"),
        out_zero_point=given.get("out_zero_point"),
    )
    listed = any(isinstance(x, list | tuple) for x in (src, wei, bias))
    weights = Weights.check(
        wei,
        bias,
        scale=given.get("scale"),
        zero_point=given.get("wei_zero_point"),
        src_zero_point=given.get("src_zero_point"),
        list_type=arrays.float_type(src, wei, bias) if listed else None,
    )
    call = check_call(src, weights, options, out=given.get("out"), mul=given.get("mul"), add=given.get("add"))
    return dispatch.suit_layout(call, options.impl), options
