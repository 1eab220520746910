"""Recognises a module that spells out a norm or an activation in arithmetic, whatever its class is called.

Its `forward` is run once on stand-ins. These allow only smooth arithmetic, so the code cannot branch on its
input or change anything, and if it agrees with a known function on some random values, it is that function.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from brgemm.arrays import Array
from brgemm.frontends.torch import standins
from brgemm.frontends.torch.standins import Opaque, Part, StandIn, Symbol
from brgemm.kernels.drivers.rows import NORMS
from brgemm.kernels.micro import activations

ACTIVATIONS = ("gelu", "gelu_tanh", "silu")
SCALES = (1e-6, 1e-4, 1e-2, 0.3, 1, 3, 30)  # of the rows of input. The small ones tell a norm's epsilon
WIDTH = 11
TOLERANCE = 1e-7  # constants such as sqrt(2 / pi) are often written to eight places
_MISSING = object()


@dataclass(frozen=True)
class Formula:
    kind: str  # "layer_norm", "rms_norm", or an activation's name
    eps: float = 0
    weight: str | None = None  # the parameters' names
    bias: str | None = None
    weight_offset: float = 0  # added to each weight


@dataclass(frozen=True)
class _Trial:
    dtype: torch.dtype  # of the input and the parameters
    constants: set[float] = field(default_factory=set)
    parameters: dict[str, Array] = field(default_factory=dict)


def _arithmetic(function: Callable[..., Any]) -> Callable[..., "_Probe"]:
    def method(self: "_Probe", *others: Any) -> "_Probe":
        dtype, operands = self.dtype, []
        for other in others:
            if type(other) is _Probe:
                dtype = torch.promote_types(dtype, other.dtype)
            elif type(other) in (int, float):
                self._trial.constants.add(other)
            else:
                raise Opaque
            operands.append(other._values if type(other) is _Probe else other)
        return _Probe(function(self._values, *operands), dtype, self._trial)

    return method


class _Probe(Symbol):
    """Stands for a tensor. It computes in float64, whatever type it claims."""

    def __init__(self, values: Array, dtype: torch.dtype, trial: _Trial) -> None:
        self._values, self.dtype, self._trial = values, dtype, trial

    add = __add__ = __radd__ = _arithmetic(operator.add)
    mul = __mul__ = __rmul__ = _arithmetic(operator.mul)
    sub = __sub__ = _arithmetic(operator.sub)
    div = __truediv__ = _arithmetic(operator.truediv)
    pow = __pow__ = _arithmetic(operator.pow)
    __neg__ = _arithmetic(operator.neg)
    __rsub__ = _arithmetic(lambda x, other: other - x)
    __rtruediv__ = _arithmetic(lambda x, other: other / x)
    square = _arithmetic(lambda x: x * x)
    sqrt = _arithmetic(lambda x: x**0.5)
    rsqrt = _arithmetic(lambda x: x**-0.5)
    tanh = _arithmetic(np.tanh)
    erf = _arithmetic(np.vectorize(math.erf))
    sigmoid = _arithmetic(lambda x: 1 / (1 + np.exp(-x)))

    def mean(self, dim: object, keepdim: bool = False) -> "_Probe":
        if dim != -1 or not keepdim:
            raise Opaque
        return _Probe(self._values.mean(-1, keepdims=True), self.dtype, self._trial)

    def to(self, dtype: Any) -> "_Probe":
        dtype = dtype.dtype if type(dtype) is _Probe else dtype
        if dtype not in (self._trial.dtype, torch.float32):
            raise Opaque
        return _Probe(self._values, dtype, self._trial)

    type_as = to

    def float(self) -> "_Probe":
        return self.to(torch.float32)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return getattr(args[0], func.__name__)(*args[1:], **kwargs or {})


def _candidates(trial: _Trial, x: Array) -> Iterator[tuple[Formula, Array]]:
    """Each formula that the trial might have computed, with its values."""
    parameters = trial.parameters
    if not parameters:
        yield from ((Formula(name), activations.FUNCTIONS[name](x)) for name in ACTIVATIONS)
    if len(parameters) > 2:
        return
    for kind, eps, offset in itertools.product(NORMS, trial.constants, (0, 1)):
        centred = x - x.mean(-1, keepdims=True) if kind == "layer_norm" else x
        normal = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps)
        for names in itertools.permutations(parameters):
            weight, bias, *_ = *names, None, None
            values = normal * (parameters[weight] + offset if weight else 1) + (
                parameters[bias] if bias else 0
            )
            yield Formula(kind, eps, weight, bias, offset), values


def recognise(module: nn.Module, parts: list[Part], index: int, dtype: torch.dtype) -> Formula | None:
    """What `module`, which is `parts[index]`, computes if its input and parameters are of this type."""
    stock = standins.stock_class(module)
    if module._modules or stock.__module__.startswith("torch.nn."):
        return None
    trial, random = _Trial(dtype), np.random.default_rng(0)
    x = random.normal(size=(len(SCALES), WIDTH)) * np.array(SCALES)[:, None]

    def parameter(_: int, name: str) -> _Probe:
        return _Probe(trial.parameters.setdefault(name, random.normal(size=WIDTH)), dtype, trial)

    with np.errstate(all="ignore"):
        try:
            stand_in = StandIn(module, parts, index, parameter, standins.refuse)
            result = standins.harmless(stock.forward)(stand_in, _Probe(x, dtype, trial))
        except Exception:  # the code is anyone's, and may meet a stand-in in any way
            return None
        if type(result) is not _Probe or result.dtype is not dtype or result._values.shape != x.shape:
            return None
        for formula, values in _candidates(trial, x):
            if np.allclose(result._values, values, rtol=TOLERANCE, atol=TOLERANCE):
                return formula
    return None
