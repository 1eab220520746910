"""The packed copy of one module's weights, and whether it is still good."""

import ctypes
import functools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from brgemm.kernels.activations import Activation
from brgemm.primitives.layer import InnerProduct
from brgemm.runtime import cpus

KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Settings:
    transposed: bool  # the weight is (IC, OC)
    quantize: str | None
    target: str | None


class Packed:
    """Stands for a weight and a bias as they are now. Any change to them calls for a new one."""

    def __init__(self, settings: Settings, weight: Tensor | None, bias: Tensor | None) -> None:
        self.settings, self.weight, self.bias = settings, weight, bias
        self.obstacle = _obstacle(weight, bias)
        self.layers: dict[Activation, InnerProduct | None] = {}
        self._threads = torch.get_num_threads()
        tensors = [] if self.obstacle else [x for x in (weight, bias) if x is not None]
        self.dtype = tensors[0].dtype if tensors else None
        # `.to()` swaps a parameter's memory. Holding the old keeps its address from being used again.
        self._memory = [x.untyped_storage() for x in tensors]
        self._stamps = [(x, x.data_ptr(), _version(x)) for x in tensors]

    @property
    def tracked(self) -> bool:
        """Whether changes in place are seen."""
        return all(version is not None for _, _, version in self._stamps)

    def matches(self, weight: Tensor | None, bias: Tensor | None) -> bool:
        if weight is not self.weight or bias is not self.bias or self._threads != torch.get_num_threads():
            return False
        for tensor, address, version in self._stamps:
            if tensor.data_ptr() != address or (version is not None and tensor._version != version):
                return False
        # Without stamps the tensors had no kernel, which `.to()` may have changed.
        return bool(self._stamps or _obstacle(weight, bias))

    def pack(self, activation: Activation) -> InnerProduct | None:
        """The layer that ends in this activation. None, with `obstacle` set, if no kernel would run it."""
        layer = None
        if self.weight is not None and not self.obstacle:
            settings = self.settings
            weight = self.weight.detach().T if settings.transposed else self.weight.detach()
            layer = InnerProduct(
                weight,
                self.bias,
                threads=min(self._threads, cpus.available()),
                target=settings.target,
                activation=activation,
                quantize=settings.quantize,
            )
            layer.use_team(_openmp())
            plan = layer.explain(weight.new_empty(1, weight.shape[1]))
            if plan.impl == "numpy":
                layer, self.obstacle = None, plan.declined["packed"]
        self.layers[activation] = layer
        return layer


@functools.cache
def _openmp() -> int:
    """PyTorch's way to run on its own threads, or 0. They spin between operators, and would starve ours."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function is None or not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _obstacle(weight: Tensor | None, bias: Tensor | None) -> str:
    if weight is None:
        return "its weight is computed, not a parameter"
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is None:
            continue
        if type(tensor) not in (nn.Parameter, Tensor):
            return f"its {name} is a {type(tensor).__name__}"
        if not tensor.is_cpu:
            return f"its {name} is on {tensor.device}"
        if tensor.layout is not torch.strided:
            return f"its {name} has the layout {tensor.layout}"
        if tensor.dtype not in KERNEL_TYPES:
            return f"there is no kernel for a {tensor.dtype} {name}"
    if weight.ndim != 2:
        return "its weight is not a matrix"
    if bias is not None and (bias.dtype != weight.dtype or bias.ndim != 1):
        return "its bias is not a vector of its weight's type"
    return ""
