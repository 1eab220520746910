"""`inner_product` and `explain`: a fully connected layer on weights that are used as they come."""

from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack, overload

from numpy import ndarray

from brgemm import arrays
from brgemm.arrays import AnyTensor, Array, ArrayLike, DTypeLike
from brgemm.errors import InvalidArgumentError
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.gemm.checks import ProductCall, check_call, readable
from brgemm.primitives.gemm.operation import Product, check_options
from brgemm.primitives.gemm.plan import Plan
from brgemm.primitives.weights.stored import Weights
from brgemm.primitives.weights.sums import never_overflows
from brgemm.runtime.shortcuts import ShortcutsBySettings

_shortcuts = ShortcutsBySettings()
_shortcuts_with_small_bias = ShortcutsBySettings()  # apart, so that float calls do not pay for its check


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
) -> Any:
    """`activation(src @ wei.T + bias) * mul + add`. To use weights again, `InnerProduct` is faster.

    Args:
        src: (..., IC). An array of any layout, a CPU tensor or a list, as every operand may be.
        wei: (OC, IC). With 3 to 5 dimensions, both it and src are flattened after axis 0.
        bias: (OC,).
        out: Takes the result. It may overlap an input.
        threads: The most to use. By default BRGEMM_NUM_THREADS, or else every CPU that is allowed.
        target: A name from `targets()`. By default BRGEMM_TARGET, or else this machine.
        impl: Forces "direct", "packed", "dot" or "numpy". "jit" is any but NumPy, or else UnsupportedError.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardsigmoid", "hardswish", a
            `Clamp`, a `LeakyRelu` or a `HardSigmoid`.
        mul, add: Broadcast to the result.
        out_dtype: The result's type, where the capability table gives a choice.
        scale: For integer operands: turns their sums into floats. One value, or one for each OC.
        src_zero_point: Subtracted from 8-bit src.
        wei_zero_point: Subtracted from 8-bit weights. One value, or one for each OC.
        out_zero_point: Added to an 8-bit result.

    Returns:
        `out` if it is given, a tensor if `src` is one, and otherwise an ndarray.
    """
    given = out, src, mul, add, None, wei, bias  # the driver's Operands, as far as the bias
    settings = getattr(wei, "shape", None), threads, type(threads), target, impl, activation, out_dtype
    plain = scale is src_zero_point is wei_zero_point is out_zero_point is None
    if plain and (result := _shortcuts.run(settings, given)) is not None:
        return result
    known = _shortcuts
    if plain and bias is not None and (getattr(wei, "itemsize", 1) == 1 or getattr(bias, "itemsize", 0) == 8):
        known = _shortcuts_with_small_bias
        plain = _is_small_bias(wei, bias)
        if plain and (result := known.run(settings, given)) is not None:
            return result

    options = check_options(
        target=target,
        threads=threads,
        impl=impl,
        activation=activation,
        out_dtype=out_dtype,
        out_zero_point=out_zero_point,
    )
    operation = RawProduct(options, scale, src_zero_point, wei_zero_point)
    return operation.run(given, known.of(settings) if plain else None)


def _is_small_bias(wei: object, bias: object) -> bool:
    """A shortcut reads no values, so it may not take a bias that could make integer sums overflow."""
    if type(wei) is not ndarray or type(bias) is not ndarray:
        return False
    return wei.shape[:1] == (bias.size,) and never_overflows(wei[:1].size, bias)


def explain(
    src: ArrayLike, wei: ArrayLike, bias: ArrayLike | None = None, **options: Unpack[Keywords]
) -> Plan:
    """The plan that `inner_product` would follow with the same `src`, `wei`, `bias` and `options`.

    Nothing is compiled or run.
    """
    if unknown := [name for name in options if name not in Keywords.__annotations__]:
        raise InvalidArgumentError(f"{', '.join(unknown)}: inner_product has no such option")
    rest: dict[str, Any] = dict(options)
    out, mul, add = (rest.pop(name, None) for name in ("out", "mul", "add"))
    integers = [rest.pop(name, None) for name in ("scale", "src_zero_point", "wei_zero_point")]
    return RawProduct(check_options(**rest), *integers).describe(out, src, mul, add, None, wei, bias)


@dataclass(frozen=True)
class RawProduct(Product):
    """By weights that come with each call. Its operands are out, src, mul, add, None, wei and bias."""

    scale: object = None
    src_zero_point: object = None
    wei_zero_point: object = None

    def check(self, *given: Any) -> ProductCall:
        out, src, mul, add, _, wei, bias = given
        listed = any(isinstance(x, list | tuple) for x in (src, wei, bias))
        weights = Weights.check(
            wei,
            bias,
            scale=self.scale,
            zero_point=self.wei_zero_point,
            src_zero_point=self.src_zero_point,
            list_type=arrays.float_type(src, wei, bias) if listed else None,
        )
        call = check_call(src, readable(weights, self.options.impl), self.options, out=out, mul=mul, add=add)
        might_wrap = weights.bias is not None and weights.bias.dtype.kind == "i"
        return replace(call, from_values=True) if might_wrap else call
