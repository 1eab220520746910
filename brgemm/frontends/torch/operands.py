"""Which calls and tensors kernels may stand in for, and ndarrays that view those tensors."""

import functools
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, is_grad_enabled, nn
from torch._C import (  # type: ignore[attr-defined]
    _are_functorch_transforms_active,
    _data_address,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from brgemm.arrays import BFLOAT16, Array
from brgemm.frontends.torch.sites import Declined
from brgemm.tensors import FIRST_ADDRESS, MEMORY

FLOAT_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: BFLOAT16,
}
MASK_TYPES = FLOAT_TYPES | {torch.bool: np.dtype(np.bool_)}
Sizes = tuple[int, ...]
PLAIN = (Tensor, nn.Parameter)
GRADIENTS = "the call needs gradients"


def is_transformed() -> bool:
    """Whether something needs to see PyTorch's own operators, or changes their meaning."""
    return bool(
        is_dynamo_compiling()
        or _is_any_autocast_enabled()
        or _get_tracing_state()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    )


def obstacle(tensor: Any, name: str) -> str:
    """Why no kernel can read this tensor, if none can."""
    if type(tensor) not in PLAIN:
        return f"{name} is a {type(tensor).__name__}"
    if not tensor.is_cpu:
        return f"{name} is on {tensor.device}"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        return f"{name} is not a plain strided tensor"
    if tensor.dtype not in FLOAT_TYPES:
        return f"{name} is {tensor.dtype}, which has no kernel"
    return "" if tensor.numel() else f"{name} is empty"


def read(tensor: Any, types: dict[torch.dtype, np.dtype[Any]] = FLOAT_TYPES) -> Array:
    """An input of a call, as a view that is good until the call ends; or raises Declined.

    Unlike `data_ptr`, this does not count as a write to the tensor. See memory.py.
    """
    if type(tensor) in PLAIN and tensor.is_cpu and not tensor.is_neg():
        if tensor.requires_grad and is_grad_enabled():
            raise Declined(GRADIENTS)
        try:
            dtype, start = types[tensor.dtype], _data_address(tensor)
            size = dtype.itemsize
            strides = None if tensor.is_contiguous() else [step * size for step in tensor.stride()]
            offset = start + tensor.storage_offset() * size - FIRST_ADDRESS
            if start and (array := ndarray(tensor.shape, dtype, MEMORY, offset, strides)).size:
                return array
        except (KeyError, RuntimeError):
            pass
    raise Declined(obstacle(tensor, "an input") or "an input has no memory")


def read_contiguous(tensor: Tensor, dtype: np.dtype[Any]) -> Array | None:
    """A quicker `read`, of a tensor like one that it has passed. None if this one is strided or empty."""
    address = tensor.data_ptr()
    if not address or not tensor.is_contiguous():
        return None
    return ndarray(tensor.shape, dtype, MEMORY, address - FIRST_ADDRESS)


def read_bias(bias: Tensor | None, input: Tensor) -> Array | None:
    if bias is None:
        return None
    if bias.dtype is not input.dtype or bias.ndim != 1:
        raise Declined("its bias is not a vector of its input's type")
    return read(bias)


@functools.lru_cache(1024)
def _layout(shape: Sizes, dtype: torch.dtype, order: Sizes | None) -> tuple[Sizes, np.dtype[Any], Sizes]:
    """Strides in elements, NumPy's type, and strides in bytes."""
    if min(shape, default=1) < 1:
        raise Declined("its result is empty")
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides), FLOAT_TYPES[dtype], tuple(stride * dtype.itemsize for stride in strides)


def new(shape: Sizes, dtype: torch.dtype, order: Sizes | None = None) -> tuple[Tensor, Array]:
    """A result, and a view to write it through. `order` lists its axes as they lie, the outermost first."""
    strides, numpy_type, byte_strides = _layout(shape, dtype, order)
    tensor = _empty_strided_cpu(shape, strides, dtype)  # `torch.empty` takes several times as long
    return tensor, ndarray(shape, numpy_type, MEMORY, tensor.data_ptr() - FIRST_ADDRESS, byte_strides)
