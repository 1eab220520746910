"""Finds the steps of a module that only chains linear layers, norms, activations, sums and products.

That may be `nn.Linear` itself or a whole MLP, of any class. What follows a linear layer is fused into it.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from brgemm.frontends.torch import formulas, rowwise, standins
from brgemm.frontends.torch.layers import PRODUCT
from brgemm.frontends.torch.sites import site_of
from brgemm.frontends.torch.standins import Opaque, Part, StandIn, Symbol
from brgemm.kernels.micro.activations import Activation

Place = tuple[int, str]  # of a parameter: a part's index, and its name there
INPUT = "input"


@dataclass(eq=False)
class Step:
    operation: Activation  # INPUT, PRODUCT, or one of the row routines'
    part: int = 0
    src: "Step | None" = None
    other: "Step | None" = None  # the second operand of "add" or "multiply"
    weight: Place | None = None
    bias: Place | None = None
    width: int | None = None  # that a norm's input must have
    eps: float = 0
    weight_offset: float = 0
    # A product is `activation(linear(src)) * mul + add`.
    activation: Activation = None
    mul: "Step | None" = None
    add: "Step | None" = None
    absorbed: list["Step"] = field(default_factory=list)

    @property
    def operands(self) -> "tuple[Step | None, ...]":
        return self.src, self.other, self.mul, self.add


@dataclass(frozen=True)
class Trace:
    """It holds while `standins.locate` finds its parts. With no steps, the module is not such a chain."""

    parts: list[Part]
    steps: list[Step]  # the inputs first, and the result last
    spelt_out: bool = False  # one of the steps is a formula, which PyTorch would run as many operators


class _Parameter(Symbol):
    def __init__(self, part: int, name: str) -> None:
        self._place = part, name

    @classmethod
    def __torch_function__(cls, *_: object) -> None:
        raise Opaque


def _place(parameter: Any) -> Place | None:
    return None if parameter is None else parameter._place


class _Value(Symbol):
    def __init__(self, tracer: "_Tracer", step: Step) -> None:
        self._tracer, self._step = tracer, step

    def _then(self, operation: Activation, *, inplace: bool = False, **fields: Any) -> "_Value":
        step = Step(operation, self._tracer.part, self._step, **fields)
        self._tracer.steps.append(step)
        if not inplace:
            return _Value(self._tracer, step)
        if self._step.operation == INPUT:
            raise Opaque
        self._step = step
        return self

    def __add__(self, other: Any) -> "_Value":
        return self._then("add", other=other._step)

    def __mul__(self, other: Any) -> "_Value":
        return self._then("multiply", other=other._step)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Value":
        kwargs = kwargs or {}
        if func in _FUNCTIONS:
            return _FUNCTIONS[func](*args, **kwargs)  # type: ignore[no-any-return]
        input, activation, inplace = rowwise.ACTIVATIONS[func.__name__](*args, **kwargs)
        return input._then(activation, inplace=inplace)  # type: ignore[no-any-return]


def _linear(input: _Value, weight: Any, bias: Any = None) -> _Value:
    return input._then(PRODUCT, weight=weight._place, bias=_place(bias))


def _norm(kind: str, input: _Value, shape: Any, weight: Any, bias: Any, eps: float) -> _Value:
    (width,) = shape
    return input._then(kind, weight=_place(weight), bias=_place(bias), width=width, eps=float(eps))


def _dropout(input: _Value, p: float, training: bool, inplace: bool) -> _Value:
    return standins.refuse() if training and p else input


_FUNCTIONS: dict[Any, Any] = {
    functional.linear: _linear,
    functional.layer_norm: lambda input, shape, **rest: _norm("layer_norm", input, shape, **rest),
    functional.rms_norm: lambda input, shape, **rest: _norm("rms_norm", input, shape, bias=None, **rest),
    functional.dropout: _dropout,
}


class _Tracer:
    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self.parts = [Part(0, "", type(module), standins.stock_class(module).forward)]
        self.steps: list[Step] = []
        self.dtype, self.part, self.spelt_out = dtype, 0, False

    def call(self, stand_in: StandIn, module: nn.Module, index: int, *inputs: _Value) -> _Value:
        stock, outer = standins.stock_class(module), self.part
        was_offloaded = site_of(module) or stock.__module__.startswith("torch.nn.")
        if not was_offloaded or stock.__call__ is not nn.Module.__call__:
            raise Opaque
        self.part = index
        if len(inputs) == 1 and (formula := formulas.recognise(module, self.parts, index, self.dtype)):
            weight, bias = (name and (index, name) for name in (formula.weight, formula.bias))
            result = inputs[0]._then(
                formula.kind, weight=weight, bias=bias, eps=formula.eps, weight_offset=formula.weight_offset
            )
            self.spelt_out = True
        else:
            result = standins.harmless(stock.forward)(stand_in, *inputs)
        self.part = outer
        return result


def trace(module: nn.Module, dtype: torch.dtype) -> Trace:
    """For a call with each required argument a tensor of this type. The function mode must be off."""
    tracer = _Tracer(module, dtype)
    try:
        forward = standins.harmless(standins.stock_class(module).forward)
        count = forward.__code__.co_argcount - 1 - len(forward.__defaults__ or ())
        tracer.steps += [Step(INPUT) for _ in range(count)]
        stand_in = StandIn(module, tracer.parts, 0, _Parameter, tracer.call)
        result = stand_in(*[_Value(tracer, step) for step in tracer.steps])
        if result._step is not tracer.steps[-1] or result._step.operation == INPUT:
            raise Opaque
    except Exception:  # the code is anyone's, and may meet a stand-in in any way
        return Trace(tracer.parts, [])
    return Trace(tracer.parts, _fuse(tracer.steps), tracer.spelt_out)


def _fuse(steps: list[Step]) -> list[Step]:
    """A step that is the only reader of a product becomes that product, with one more stage."""
    readers = Counter(operand for step in steps for operand in (step.src, step.other))
    kept = list(steps)
    for step in steps:
        for product, other in ((step.src, step.other), (step.other, step.src)):
            alone = product and product.operation == PRODUCT and readers[product] == 1
            if product and alone and (stage := _stage(product, step.operation, other)):
                absorbed = [*product.absorbed, Step(step.operation, step.part)]
                vars(step).update(vars(product), **stage, absorbed=absorbed)
                kept.remove(product)
                break
    return kept


def _stage(product: Step, operation: Activation, other: Step | None) -> dict[str, Any]:
    """The field that would make the product do this next, if its stages are still in their order."""
    if product.add or operation in (PRODUCT, "layer_norm", "rms_norm"):
        return {}
    if operation == "add":
        return {"add": other}
    if product.mul:
        return {}
    if operation == "multiply":
        return {"mul": other}
    return {} if product.activation else {"activation": operation}
