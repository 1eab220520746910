"""Activations. Each is one function, which both emits vector code and computes on NumPy arrays.

They select with comparisons, since min and max would lose a NaN. The smooth ones are written round a term
that vanishes for large |x| and is cut off there, which gives exact limits at infinity.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any, TypeAlias

import numpy as np

from brgemm.errors import choice, invalid, real
from brgemm.isa.ir import Value

X: TypeAlias = Any  # a NumPy array or an IR vector

# Minimax fits, lowest order first: 2**r on [-1/2, 1/2], and the 16th root of the normal tail on [0, 5.75].
EXP2 = (1.0, 0.69314694, 0.2402212, 0.055507135, 0.009675547, 0.0013276488)
TAIL_ROOT = (
    0.9576034,
    -0.047758855,
    -0.017828332,
    -0.0013178033,
    0.00064342126,
    -3.114409e-05,
    -1.5956074e-06,
)
ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer, which is left in the low bits as an exponent
FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Clamp:
    """Limits the result to [lo, hi]. Either bound may be infinite."""

    lo: float
    hi: float

    def __post_init__(self) -> None:
        for name in ("lo", "hi"):
            object.__setattr__(self, name, real(name, getattr(self, name)))
        if self.lo > self.hi:
            raise invalid("lo", self.lo, f"must not be above hi, which is {self.hi}")


@dataclass(frozen=True)
class LeakyRelu:
    """Multiplies negative results by `slope`."""

    slope: float

    def __post_init__(self) -> None:
        _make_finite(self, "slope")


@dataclass(frozen=True)
class HardSigmoid:
    """`alpha * x + beta`, limited to [0, 1]. The defaults are ONNX's; "hardsigmoid" has PyTorch's 1/6."""

    alpha: float = 0.2
    beta: float = 0.5

    def __post_init__(self) -> None:
        _make_finite(self, "alpha", "beta")


def _make_finite(activation: object, *names: str) -> None:
    for name in names:
        value = real(name, getattr(activation, name))
        if abs(value) > FLOAT32_MAX:
            raise invalid(name, value, "must be finite in float32")
        object.__setattr__(activation, name, value)


Activation: TypeAlias = str | Clamp | LeakyRelu | HardSigmoid | None


def _where(condition: X, yes: X, no: X) -> X:
    return (condition.f if isinstance(condition, Value) else np).where(condition, yes, no)


def _polynomial(x: X, coefficients: Sequence[float]) -> X:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def power_of_two(whole: Value) -> Value:
    """2**n, from n + ROUNDER. It is 0 for an n of -127."""
    return (whole.cast("bitcast", "i32") << 23).cast("bitcast", "float")


def decay(a: X) -> X:
    """exp(-a), for 0 <= a < 87."""
    if not isinstance(a, Value):
        return np.exp(-a)
    power = a * -math.log2(math.e)
    whole = power + ROUNDER
    return _polynomial(power - (whole - ROUNDER), EXP2) * power_of_two(whole)


def _logistic_tail(a: X) -> X:
    """e / (1 + e), with no division, which on RVV cores takes as long as 40 multiplications.

    That is y / (1 - t), for a t within 1/3 of 0. And 1 / (1 - t) is (1 + t)(1 + t**2)(1 + t**4) and so on.
    """
    e = decay(a)
    if not isinstance(e, Value):
        return e / (e + 1.0)
    y = e * (2 / 3)
    t = 1 / 3 - y
    for _ in range(4):
        y = y.f.call(y.type, "@llvm.fma", y, t, y)
        t = t * t
    return y


def _normal_tail(a: X) -> X:
    if isinstance(a, np.ndarray) and a.itemsize > 4:
        return np.vectorize(math.erfc, [float])(a / math.sqrt(2)) / 2
    tail = _polynomial(a, TAIL_ROOT)
    for _ in range(4):
        tail = tail * tail
    return tail


def _relu(x: X, *_: X) -> X:
    return _where(x < 0.0, 0.0, x)


def _clamp(x: X, lo: X, hi: X) -> X:
    if not isinstance(x, Value):
        return _where(x < lo, lo, _where(x > hi, hi, x))
    # On RVV cores a comparison and a selection take as long as four maxima.
    y = x
    for name, bound in (("maxnum", lo), ("minnum", hi)):
        y = x.f.emit(x.type, f"call nnan {x.type} @llvm.{name}({y}, {x.like(bound)})")
    return x.f.where(x.eq(x), y, x)


def _leaky_relu(x: X, slope: X, _: X) -> X:
    return _where(x < 0.0, x * slope, x)


def _hardsigmoid(x: X, alpha: X, beta: X) -> X:
    return _clamp(x * alpha + beta, 0.0, 1.0)


def _hardswish(x: X, *_: X) -> X:
    x = _where(x < -3.0, -3.0, x)
    return _where(x > 3.0, x, (x + 3.0) * (1 / 6) * x)


def _gated(tail: Callable[[X], X], cutoff: float, wide_cutoff: float) -> Callable[..., X]:
    """x * cdf(x), for the symmetric distribution with this tail."""

    def gated(x: X, *_: X) -> X:
        a = abs(x)
        wide = isinstance(x, np.ndarray) and x.itemsize > 4
        a = _where(a >= (wide_cutoff if wide else cutoff), 0.0, a)  # a NaN stays in this
        above = x.f.call(x.type, "@llvm.maxnum", x, x.like(0.0)) if isinstance(x, Value) else _relu(x)
        return above - a * tail(a)

    return gated


def _tanh_tail(a: X) -> X:
    return _logistic_tail((a * a * 0.044715 + 1.0) * a * math.sqrt(8 / math.pi))


def _sigmoid(x: X, *_: X) -> X:
    a = abs(x)
    e = decay(a)
    tail = _where(a > 86.0, 0.0, e / (e + 1.0))  # a division gives exactly 1/2 at 0
    return _where(x > 0.0, 1.0 - tail, tail)


def _tanh(x: X, *_: X) -> X:
    if not isinstance(x, Value):
        return np.tanh(x)
    return _where(abs(x) < 2.0**-7, x, _sigmoid(x * 2.0) * 2.0 - 1.0)


FUNCTIONS: dict[str, Callable[..., X]] = {
    "": lambda x, *_: x,
    "relu": _relu,
    "gelu": _gated(_normal_tail, 5.75, 40),
    "gelu_tanh": _gated(_tanh_tail, 6, 40),
    "silu": _gated(_logistic_tail, 40, 750),
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "clamp": _clamp,
    "leaky_relu": _leaky_relu,
    "hardsigmoid": _hardsigmoid,
    "hardswish": _hardswish,
}
_CLASSES = {Clamp: "clamp", LeakyRelu: "leaky_relu", HardSigmoid: "hardsigmoid"}
NAMES = [name for name in FUNCTIONS if name not in ("", "clamp", "leaky_relu")]


def check(activation: object) -> Activation:
    if activation is None or isinstance(activation, Clamp | LeakyRelu | HardSigmoid):
        return activation
    if not isinstance(activation, str):
        raise invalid("activation", activation, "must be a name, a brgemm.Clamp, LeakyRelu or HardSigmoid")
    return choice("activation", activation, NAMES)


def split(activation: Activation) -> tuple[str, float, float]:
    """The key in FUNCTIONS, and two parameters."""
    # A slope that is 0 in float32 would turn -inf into NaN.
    if isinstance(activation, LeakyRelu) and abs(activation.slope) <= 2.0**-150:
        return "relu", 0, 0
    if activation == "hardsigmoid":
        return "hardsigmoid", 1 / 6, 0.5
    if activation is None or isinstance(activation, str):
        return activation or "", 0, 0
    first, second, *_ = *astuple(activation), 0
    return _CLASSES[type(activation)], first, second


def join(name: str, first: float, second: float) -> Activation:
    """The inverse of `split`."""
    if name == "clamp":
        return Clamp(first, second)
    if name == "hardsigmoid":
        return name if (name, first, second) == split(name) else HardSigmoid(first, second)
    return LeakyRelu(first) if name == "leaky_relu" else check(name or None)
