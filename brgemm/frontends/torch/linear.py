"""A linear layer that runs on generated kernels whenever they can stand in for PyTorch."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from brgemm.errors import InvalidArgumentError
from brgemm.frontends.torch.mixin import Mixin, install, qualified, stock_class, stock_forward
from brgemm.frontends.torch.packed import Packed, Settings
from brgemm.kernels.activations import Activation
from brgemm.primitives.layer import InnerProduct

CONV1D = "transformers.pytorch_utils.Conv1D"


class Offloaded(Mixin):
    _settings: Settings | None = None
    _packed: Packed | None = None  # dropped freely: the next call packs again

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Linear and Conv1D name their argument differently.
        given = (*args, *kwargs.values()) if kwargs else args
        result = self._run(given[0]) if len(given) == 1 else None
        return super().forward(*args, **kwargs) if result is None else result

    def _run(
        self, src: Any, activation: Activation = None, mul: Any = None, add: Any = None
    ) -> Tensor | None:
        """`activation(self(src)) * mul + add`, or None if this call is for PyTorch."""
        if (
            # Each of these needs to see the operation, or changes its meaning.
            is_dynamo_compiling()
            or type(src) is not Tensor
            or _is_any_autocast_enabled()
            or _get_tracing_state()
            or _are_functorch_transforms_active()
            or _len_torch_dispatch_stack()
            or forward_ad._current_level >= 0
        ):
            return None
        parameters = self._parameters
        # Pruning and parametrizations take a tensor out of the parameters.
        if "bias" not in parameters or self._settings is None:
            return None
        weight, bias = parameters.get("weight"), parameters["bias"]
        if torch.is_grad_enabled():
            if _wants_gradient(weight) or _wants_gradient(bias):
                self._packed = None  # a step may follow, and fused optimizers do not count their changes
                return None
            if src.requires_grad or _wants_gradient(mul) or _wants_gradient(add):
                return None

        packed = self._packed
        if packed is None or not packed.matches(weight, bias):
            packed = self._packed = Packed(self._settings, weight, bias)
        if src.dtype is not packed.dtype or not src.is_cpu:
            return None
        for side in (mul, add):
            if side is not None and (type(side) is not Tensor or side.dtype is not src.dtype):
                return None
        layer = packed.layers.get(activation) or packed.pack(activation)
        if layer is None:
            return None
        try:
            if src.is_nested:
                return _run_nested(layer, src) if mul is add is None else None
            result: Tensor = layer(src, mul=mul, add=add)
        except InvalidArgumentError:
            return None  # PyTorch takes it, or raises the error that its users expect
        return result

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        if self._packed and not self._packed.matches(*map(self._parameters.get, ("weight", "bias"))):
            self._packed = None  # frees the old weights now
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._packed = None  # tensors made in inference mode do not count their changes
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_packed": None}  # type: ignore[no-untyped-call]


def _wants_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _run_nested(layer: InnerProduct, src: Tensor) -> Tensor:
    """TransformerEncoder turns a padded batch into one of these."""
    parts = src.unbind()
    result: Any = layer(torch.cat(parts))
    return torch.nested.as_nested_tensor(list(result.split([len(part) for part in parts])))


def is_conv1d(module: nn.Module) -> bool:
    return any(qualified(base) == CONV1D for base in type(module).__mro__)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def obstacle(module: nn.Module) -> str:
    """Why a linear layer may compute something other than `src @ weight.T + bias` on its parameters."""
    forward = stock_forward(module)
    if forward is not nn.Linear.forward and qualified(forward) != f"{CONV1D}.forward":
        return f"this {stock_class(module).__name__} has its own forward"
    for name in ("weight", "bias"):
        if name not in module._parameters or getattr(module, name) is not module._parameters[name]:
            return f"its {name} is computed, not a parameter"
    return ""


def take(module: nn.Module, packed: Packed) -> None:
    install(module, Offloaded)
    vars(module).update(_settings=packed.settings, _packed=packed)


def release(module: nn.Module) -> None:
    """Undo `take`, or the fusion of a block."""
    if isinstance(module, Offloaded):
        for name in ("_settings", "_packed"):
            vars(module).pop(name, None)
    install(module, None)
