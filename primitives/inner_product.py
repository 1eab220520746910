"""`inner_product` and `explain`: a fully connected layer on weights that are used as they come."""

from collections.abc import Hashable
from os import environ
from typing import Any

from brgemm import arrays
from brgemm.errors import InvalidArgumentError
from brgemm.kernels.activations import Activation
from brgemm.primitives.gemm import dispatch
from brgemm.primitives.gemm.checks import Call, check_call
from brgemm.primitives.gemm.plan import Plan
from brgemm.primitives.gemm.weights import Options, Weights
from brgemm.runtime.shortcuts import NONE, Shortcuts

# What os.environ keeps its bytes in. Its own `get` takes a tenth of a small call.
_environment: dict[bytes, bytes] = vars(environ)["_data"]
_shortcuts: dict[Hashable, Shortcuts] = {}


def inner_product(
    src: Any,
    wei: Any,
    bias: Any = None,
    *,
    out: Any = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
    activation: Activation = None,
    mul: Any = None,
    add: Any = None,
    out_dtype: Any = None,
    scale: Any = None,
    src_zero_point: Any = None,
    wei_zero_point: Any = None,
    out_zero_point: Any = None,
) -> Any:
    """`activation(src @ wei.T + bias) * mul + add`, with src (..., IC), wei (OC, IC) and bias (OC,).

    The result is `out` if given, a tensor if `src` is one, and otherwise an ndarray. For weights that are
    used more than once, `InnerProduct` is faster.
    """
    operands = out, src, mul, add, None, wei, bias
    key: Any = None
    known = NONE
    if scale is src_zero_point is wei_zero_point is out_zero_point is None:
        key = (
            threads,
            type(threads),
            _environment.get(b"BRGEMM_TARGET") if target is None else target,
            impl,
            activation,
            out_dtype,
        )
        try:
            known = _shortcuts.get(key, known)
        except TypeError:  # an unhashable option, which the checks will name
            key = None
        if (result := known.run(operands)) is not None:
            return result

    options = Options.check(target, threads, impl, activation, out_dtype, out_zero_point)
    call = _check(src, wei, bias, options, out, mul, add, scale, src_zero_point, wei_zero_point)
    if key and (learnt := dispatch.learn(known, operands, call, options)):
        dispatch.remember(_shortcuts, key, learnt)
        if (result := learnt.run(operands)) is not None:
            return result
    result, _ = dispatch.execute(call, options)
    return arrays.like(src, result) if out is None else out


def explain(src: Any, wei: Any, bias: Any = None, **options: Any) -> Plan:
    """The plan that `inner_product` would follow with the same arguments. Nothing is compiled or run."""
    settings = [
        options.pop(name, None)
        for name in ("target", "threads", "impl", "activation", "out_dtype", "out_zero_point")
    ]
    operands = [
        options.pop(name, None) for name in ("out", "mul", "add", "scale", "src_zero_point", "wei_zero_point")
    ]
    if options:
        raise InvalidArgumentError(f"{', '.join(options)}: inner_product has no such option")
    checked = Options.check(*settings)
    return dispatch.plan_for(_check(src, wei, bias, checked, *operands).problem, checked)


def _check(
    src: Any,
    wei: Any,
    bias: Any,
    options: Options,
    out: Any,
    mul: Any,
    add: Any,
    scale: Any,
    src_zero: Any,
    wei_zero: Any,
) -> Call:
    listed = any(isinstance(x, list | tuple) for x in (src, wei, bias))
    list_type = arrays.float_type(src, wei, bias) if listed else None
    weights = Weights.check(wei, bias, scale, wei_zero, src_zero, list_type)
    return dispatch.suit_layout(check_call(src, weights, options, out, mul, add), options.impl)
