"""`layer_norm`, `rms_norm`, `softmax`, `activate` and `rope`; and the rest of this folder, as functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import ArrayLike, DTypeLike
from brgemm.errors import flag, integer
from brgemm.kernels.micro.activations import Activation
from brgemm.primitives.common.operation import Operation
from brgemm.primitives.common.options import Options
from brgemm.primitives.rows.arithmetic import Activate, Arithmetic
from brgemm.primitives.rows.copy import Copy
from brgemm.primitives.rows.levels import FitRange, Levels, LevelsArithmetic, Scale, Translate
from brgemm.primitives.rows.norms import Norm, Softmax
from brgemm.primitives.rows.rotary import Positioned, Rope, check_start
from brgemm.runtime.shortcuts import ShortcutsBySettings

MOST_POSITIONS = 2**62
ONE, ZERO = np.ones((), np.float32), np.zeros((), np.uint8)
_shortcuts = ShortcutsBySettings()


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    out: ArrayLike | None = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis.

    Args:
        x: A float array of any layout, a CPU tensor or a list. 16-bit types are computed in float32.
        weight, bias: Floats of any type, one for each element of the last axis.
        eps: Not negative.
        out: Takes the result, which has x's shape and type. It may overlap an input.
        threads, target: As for `inner_product`.
        impl: "numpy"; or "jit", for generated code or else UnsupportedError.

    Returns:
        `out` if it is given, a tensor if `x` is one, and otherwise an ndarray.
    """
    given = out, x, weight, bias
    settings = "layer_norm", eps, type(eps), threads, type(threads), target, impl
    if (result := _shortcuts.run(settings, given)) is not None:
        return result
    options = Options.check(target=target, threads=threads, impl=impl)
    return Norm(options, "layer_norm", eps).run(given, _shortcuts.of(settings))


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    eps: float = 1e-6,
    *,
    out: ArrayLike | None = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight`, along the last axis.

    Args:
        x, weight, eps, out, threads, target, impl: As for `layer_norm`, and so is the result.
    """
    given = out, x, weight, None
    settings = "rms_norm", eps, type(eps), threads, type(threads), target, impl
    if (result := _shortcuts.run(settings, given)) is not None:
        return result
    options = Options.check(target=target, threads=threads, impl=impl)
    return Norm(options, "rms_norm", eps).run(given, _shortcuts.of(settings))


def softmax(
    x: ArrayLike,
    *,
    out: ArrayLike | None = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
) -> Any:
    """`exp(x) / sum(exp(x))`, along the last axis. A row with NaN or +inf, or of only -inf, gives NaN.

    Args:
        x, out, threads, target, impl: As for `layer_norm`, and so is the result.
    """
    settings = "softmax", threads, type(threads), target, impl
    if (result := _shortcuts.run(settings, (out, x))) is not None:
        return result
    options = Options.check(target=target, threads=threads, impl=impl)
    return Softmax(options).run((out, x), _shortcuts.of(settings))


def activate(
    x: ArrayLike,
    activation: Activation,
    *,
    out: ArrayLike | None = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
) -> Any:
    """The activation of each element.

    Args:
        activation: As for `inner_product`.
        x, out, threads, target, impl: As for `layer_norm`, and so is the result.
    """
    settings = "activate", activation, threads, type(threads), target, impl
    if (result := _shortcuts.run(settings, (out, x))) is not None:
        return result
    options = Options.check(target=target, threads=threads, impl=impl, activation=activation)
    return Activate(options).run((out, x), _shortcuts.of(settings))


def rope(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    start: int | Positioned = 0,
    *,
    interleaved: bool = False,
    out: ArrayLike | None = None,
    threads: int | None = None,
    target: str | None = None,
    impl: str | None = None,
) -> Any:
    """Rotary embedding: each pair (a, b) of a token becomes `(a * cos - b * sin, b * cos + a * sin)`.

    Args:
        x: (..., tokens, depth). The first `2 * pairs` of the depth are turned, and the rest are copied.
        cos, sin: (positions, pairs), of any float type. float64 ones are converted at every call.
        start: The first token's position; or a `KVCache`, for its length now. Every token's position must be
            in the tables.
        interleaved: Neighbours make a pair, as in GGUF's Llama files. Otherwise i and `i + pairs` do.
        out, threads, target, impl: As for `layer_norm`, and so is the result.
    """
    if type(start) is int and 0 <= start <= MOST_POSITIONS:
        position = np.array((start,), np.int64)
    elif hasattr(start, "position"):
        position = start.position(
            _length(x, -2, 0), _length(cos, 0, MOST_POSITIONS), "the rows of cos and sin"
        )
    else:
        position = np.array((integer("start", start, 0, MOST_POSITIONS),), np.int64)
    given = out, x, cos, sin, position
    settings = "rope", interleaved, threads, type(threads), target, impl
    if (result := _shortcuts.run(settings, given)) is not None:
        return result
    if type(position) is np.ndarray:  # so that a program is refused while it is traced
        check_start(int(position[0]), _length(x, -2, 0), _length(cos, 0, MOST_POSITIONS))
    options = Options.check(target=target, threads=threads, impl=impl)
    return Rope(options, flag("interleaved", interleaved)).run(given, _shortcuts.of(settings))


def _length(array: Any, axis: int, otherwise: int) -> int:
    """Along an axis of a matrix or a stack of them. The checks will refuse anything else."""
    shape = array.shape if hasattr(array, "shape") else arrays.view("an operand", array).shape
    return int(shape[axis]) if len(shape) > 1 else otherwise


# For the front ends. `choices` are threads, target and impl.


def _run(
    kind: Callable[..., Operation[Any, Any]], given: tuple[Any, ...], *fields: Any, **choices: Any
) -> Any:
    settings = kind, fields, *choices.items()
    if (result := _shortcuts.run(settings, given)) is not None:
        return result
    return kind(Options.check(**choices), *fields).run(given, _shortcuts.of(settings))


def combine(name: str, left: Any, right: Any, *, out: Any = None, **choices: Any) -> Any:
    """One of "add", "subtract", "multiply" and "divide"."""
    return _run(Arithmetic, (out, left, right), name, **choices)


def copy(src: Any, dtype: DTypeLike | None = None, *, out: Any = None, **choices: Any) -> Any:
    """A new result is in C order; or if there is a `dtype`, lies as src."""
    return _run(Copy, (out, src), out_dtype=dtype, **choices)


def quantize(x: Any, scale: Any, zero_point: Any, **choices: Any) -> Any:
    """ONNX's QuantizeLinear of float32. The result has the zero point's type."""
    return _run(Scale, (None, x, scale, zero_point), True, **choices)


def dequantize(levels: Any, scale: Any, zero_point: Any, **choices: Any) -> Any:
    """ONNX's DequantizeLinear, to float32."""
    return _run(Scale, (None, levels, scale, zero_point), False, **choices)


def quantize_dynamic(x: Any, **choices: Any) -> tuple[Any, Any, Any]:
    """ONNX's DynamicQuantizeLinear: uint8 levels, their scale and their zero point."""
    fitted = _run(FitRange, (None, x.reshape(-1)), **choices)
    scale = fitted[0, ...]
    zero_point = quantize(fitted[1, ...], ONE, ZERO, **choices)
    return quantize(x, scale, zero_point, **choices), scale, zero_point


def translate(levels: Any, table: bytes, type: str, **choices: Any) -> Any:
    """`table[levels]`, with the levels read as uint8 and the table as `type`."""
    return _run(Translate, (None, levels), table, type, **choices)


def combine_levels(name: str, left: Any, right: Any, levels: tuple[Levels, ...], **choices: Any) -> Any:
    """One of "add", "subtract" and "multiply". `levels` describes left, right and the result."""
    return _run(LevelsArithmetic, (None, left, right), name, *levels, **choices)
