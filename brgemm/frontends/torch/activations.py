"""Which of our activations a PyTorch module or function computes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from brgemm.frontends.torch.mixin import qualified
from brgemm.kernels.activations import Activation, Clamp, LeakyRelu

# Their checks cost too much for every call.
_leaky_relu, _clamp = functools.lru_cache(LeakyRelu), functools.lru_cache(Clamp)

_FUNCTIONS: dict[Any, str] = {
    functional.relu: "relu",
    functional.gelu: "gelu",
    functional.silu: "silu",
    torch.relu: "relu",
    torch.sigmoid: "sigmoid",
    torch.tanh: "tanh",
}
# By exact class, since a subclass may compute anything.
_MODULES: dict[type, str | Callable[[Any], Activation]] = {
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
    nn.GELU: lambda act: {"none": "gelu", "tanh": "gelu_tanh"}.get(act.approximate),
    nn.LeakyReLU: lambda act: _leaky_relu(act.negative_slope),
    nn.Hardtanh: lambda act: _clamp(act.min_val, act.max_val),
    nn.ReLU6: lambda act: _clamp(act.min_val, act.max_val),
}
_TRANSFORMERS = {
    f"transformers.activations.{name}": activation
    for name, activation in {
        "GELUActivation": "gelu",
        "AccurateGELUActivation": "gelu_tanh",
        "FastGELUActivation": "gelu_tanh",
        "GELUTanh": "gelu_tanh",
        "NewGELUActivation": "gelu_tanh",
        "PytorchGELUTanh": "gelu_tanh",
        "SiLUActivation": "silu",
    }.items()
}


@functools.cache
def _rule(kind: type) -> str | Callable[[Any], Activation] | None:
    return _MODULES.get(kind) or _TRANSFORMERS.get(qualified(kind))


def recognise(act: Any) -> Activation:
    """None for anything that the kernels cannot apply."""
    if not isinstance(act, nn.Module):
        return next((name for function, name in _FUNCTIONS.items() if function is act), None)
    kind: type = type(act)
    rule = _rule(kind)
    return rule(act) if callable(rule) else rule
