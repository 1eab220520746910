"""Which calls and tensors kernels may stand in for, and ndarrays that view those tensors."""

import functools
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, is_grad_enabled, nn

from brgemm.arrays import BFLOAT16, Array
from brgemm.frontends.torch.internals import empty_strided, hint, storage_address
from brgemm.frontends.torch.records import Declined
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

    Unlike `data_ptr`, this does not count as a write to the tensor. See writes.py.
    """
    if type(tensor) in PLAIN and tensor.is_cpu and not tensor.is_neg():
        if tensor.requires_grad and is_grad_enabled():
            raise Declined(GRADIENTS)
        try:
            dtype = types[tensor.dtype]
            start = storage_address(tensor)
            size = dtype.itemsize
            strides = None if tensor.is_contiguous() else [step * size for step in tensor.stride()]
            offset = start + tensor.storage_offset() * size - FIRST_ADDRESS
            if start and (array := ndarray(tensor.shape, dtype, MEMORY, offset, strides)).size:
                return array
        except (KeyError, RuntimeError):
            pass
    raise Declined(obstacle(tensor, "an input") or "an input has no memory")


def read_beside(tensor: Tensor | None, input: Tensor, shape: Sizes) -> Array | None:
    """A bias or a gain, if there is one."""
    if tensor is not None and (tensor.dtype is not input.dtype or tensor.shape != shape):
        raise Declined("its bias or gain does not suit its input")
    return None if tensor is None else read(tensor)


@functools.lru_cache(1024)
def _layout(shape: Sizes, dtype: torch.dtype, order: Sizes | None) -> tuple[Sizes, np.dtype[Any], Any]:
    """Strides in elements, NumPy's type, and strides in bytes if there is an `order`."""
    if min(shape, default=1) < 1:
        raise Declined("its result is empty")
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides), FLOAT_TYPES[dtype], order and tuple(stride * dtype.itemsize for stride in strides)


def new(shape: Sizes, dtype: torch.dtype, order: Sizes | None = None) -> tuple[Tensor, Array]:
    """A result, and a view to write it through. `order` lists its axes as they lie, the outermost first."""
    strides, numpy_type, byte_strides = _layout(shape, dtype, order)
    tensor = empty_strided(shape, strides, dtype)
    return tensor, ndarray(shape, numpy_type, MEMORY, tensor.data_ptr() - FIRST_ADDRESS, byte_strides)


def order_of(tensor: Tensor) -> Sizes:
    """For `new`, from a dense tensor, which may be one of Dynamo's. An axis of 1 lies inside its equals."""
    places = [
        (-hint(step), hint(size) == 1) for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    ]
    return tuple(sorted(range(tensor.ndim), key=places.__getitem__))


def new_like(input: Tensor) -> tuple[Tensor, Array]:
    """The same, laid out as the results of PyTorch's element-wise operators are."""
    if input.is_contiguous():
        return new(tuple(input.shape), input.dtype)
    result = torch.empty_like(input)
    return result, read(result)
