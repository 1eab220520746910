"""Recognises a module that spells out a norm or an activation in arithmetic, whatever its class is called.

Its `forward` is run once on stand-ins. These allow only smooth arithmetic, so the code cannot branch on its
input or change anything, and if it agrees with a known function on some random values, it is that function.
"""

import dis
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from brgemm.arrays import Array
from brgemm.kernels import activations
from brgemm.kernels.rows import NORMS

ACTIVATIONS = ("gelu", "gelu_tanh", "silu")
SCALES = (1e-6, 1e-4, 1e-2, 0.3, 1, 3, 30)  # of the rows of input. The small ones tell a norm's epsilon
WIDTH = 11
TOLERANCE = 1e-7  # constants such as sqrt(2 / pi) are often written to eight places
_MISSING = object()
_SIDE_EFFECTS = ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME", "MAKE_FUNCTION", "PUSH_EXC_INFO")  # bytecodes
_TORCH_STATE = ("is_", "get_", "set_", "rand", "manual_seed")  # how the names of such functions begin


@dataclass(frozen=True)
class Formula:
    kind: str  # "layer_norm", "rms_norm", or an activation's name
    eps: float = 0
    weight: str | None = None  # the parameters' names
    bias: str | None = None
    weight_offset: float = 0  # added to each weight
    relies_on: tuple[tuple[str, object], ...] = ()  # the attributes that the module's code read

    def holds_for(self, module: nn.Module) -> bool:
        own, kind = module.__dict__, type(module)._stock_class  # type: ignore[attr-defined]
        for name, value in self.relies_on:
            if (own[name] if name in own else getattr(kind, name, _MISSING)) is not value:
                return False
        return True


class _Opaque(Exception):
    """The code does something that a formula may not."""


@dataclass(frozen=True)
class _Trial:
    dtype: torch.dtype  # of the input and the parameters
    constants: set[float] = field(default_factory=set)
    attributes: dict[str, object] = field(default_factory=dict)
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
                raise _Opaque
            operands.append(other._values if type(other) is _Probe else other)
        return _Probe(function(self._values, *operands), dtype, self._trial)

    return method


def _refuse(*_: object) -> NoReturn:
    raise _Opaque


class _Probe:  # noqa: PLW1641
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
    # Python would supply each of these, and let the code branch on its input or write to it.
    __bool__ = __eq__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _refuse

    def mean(self, dim: object, keepdim: bool = False) -> "_Probe":
        if dim != -1 or not keepdim:
            raise _Opaque
        return _Probe(self._values.mean(-1, keepdims=True), self.dtype, self._trial)

    def to(self, dtype: Any) -> "_Probe":
        dtype = dtype.dtype if type(dtype) is _Probe else dtype
        if dtype not in (self._trial.dtype, torch.float32):
            raise _Opaque
        return _Probe(self._values, dtype, self._trial)

    type_as = to

    def float(self) -> "_Probe":
        return self.to(torch.float32)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return getattr(args[0], func.__name__)(*args[1:], **kwargs or {})


class _StandIn:
    """Stands for the module. It gives only plain settings, vectors of parameters, and harmless methods."""

    def __init__(self, module: nn.Module, trial: _Trial) -> None:
        vars(self)["_hidden"] = module, trial

    __setattr__ = _refuse

    def __getattr__(self, name: str) -> Any:
        module, trial = self._hidden
        if (parameter := module._parameters.get(name)) is not None and parameter.ndim == 1:
            random = np.random.default_rng(len(trial.parameters) + 1).normal(size=WIDTH)
            return _Probe(trial.parameters.setdefault(name, random), trial.dtype, trial)
        own, stock = name in vars(module), getattr(type(module), "_stock_class", type(module))
        value = trial.attributes[name] = vars(module)[name] if own else getattr(stock, name)
        if isinstance(value, int | float | str | None):
            return value
        if own and isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(_harmless(value.__func__), self)
        return _refuse() if own else MethodType(_harmless(value), self)


def _harmless(function: Any) -> FunctionType:
    """`function`, if it can reach nothing but its arguments and the functions of torch and math."""
    if type(function) is not FunctionType or function.__closure__:
        raise _Opaque
    for step in dis.get_instructions(function):
        if step.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(step.argval)
            if not isinstance(value, ModuleType) or value.__name__.split(".")[0] not in ("torch", "math"):
                raise _Opaque
        elif step.opname in _SIDE_EFFECTS or str(step.argval).startswith(_TORCH_STATE):
            raise _Opaque
    return function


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


def recognise(module: nn.Module, dtype: torch.dtype) -> Formula | None:
    """What the module computes from one input, if that and its parameters are of this type."""
    if module._modules:
        return None
    trial = _Trial(dtype)
    x = np.random.default_rng(0).normal(size=(len(SCALES), WIDTH)) * np.array(SCALES)[:, None]
    with np.errstate(all="ignore"):
        try:
            result = _StandIn(module, trial).forward(_Probe(x, dtype, trial))
        except Exception:  # the code is anyone's, and may meet a stand-in in any way
            return None
        if type(result) is not _Probe or result.dtype is not dtype or result._values.shape != x.shape:
            return None
        for formula, values in _candidates(trial, x):
            if np.allclose(result._values, values, rtol=TOLERANCE, atol=TOLERANCE):
                return replace(formula, relies_on=tuple(trial.attributes.items()))
    return None
