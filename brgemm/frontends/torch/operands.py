"""Which calls and tensors kernels may stand in for, and ndarrays that view those tensors."""

import ctypes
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
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from brgemm.arrays import BFLOAT16, Array
from brgemm.frontends.torch.sites import Declined

FLOAT_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: BFLOAT16,
}
MASK_TYPES = FLOAT_TYPES | {torch.bool: np.dtype(np.bool_)}
PLAIN = (Tensor, nn.Parameter)
GRADIENTS = "the call needs gradients"
_FIRST_ADDRESS = 4096
_MEMORY = memoryview((ctypes.c_char * 2**57).from_address(_FIRST_ADDRESS))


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
            offset = start + tensor.storage_offset() * size - _FIRST_ADDRESS
            if start and (array := ndarray(tensor.shape, dtype, _MEMORY, offset, strides)).size:
                return array
        except (KeyError, RuntimeError):
            pass
    raise Declined(obstacle(tensor, "an input") or "an input has no memory")


def new(like: Tensor, shape: Any, dtype: np.dtype[Any]) -> tuple[Tensor, Array]:
    """A contiguous result of `like`'s type, which is `dtype`, and a view to write it through."""
    tensor = like.new_empty(shape)
    return tensor, ndarray(shape, dtype, _MEMORY, tensor.data_ptr() - _FIRST_ADDRESS)
