"""PyTorch tensors as ndarrays, and back. PyTorch is never imported here.

`tensor.numpy()` and `torch.from_numpy` would leave the tensor's storage unable to be resized, for good.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

# NumPy has no bfloat16 and ml_dtypes is optional, so inside the library it is this record of bits.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)], align=True)
# One buffer that spans all memory after the first page lets a single call of NumPy view any address.
FIRST_ADDRESS = 4096
MEMORY = memoryview((ctypes.c_char * 2**57).from_address(FIRST_ADDRESS))


def torch_of(value: object) -> Any:
    """The torch module if `value` is a tensor, else None."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(value, torch.Tensor) else None


@functools.cache
def _numpy_type(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


@functools.cache
def _torch_type(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], "bfloat16" if dtype.kind == "V" else dtype.name)


def borrow(tensor: Any) -> NDArray[Any]:
    """A view of a plain CPU tensor, which the caller must keep alive for as long as the view.

    Raises TypeError or RuntimeError for any other tensor, and for an empty one that has no memory.
    """
    offset = tensor.data_ptr() - FIRST_ADDRESS
    dtype = _numpy_type(tensor.dtype)
    if offset < 0 or not tensor.is_cpu or tensor.is_neg() or tensor.is_conj():
        raise TypeError("it is not plain memory of this CPU")
    strides = None if tensor.is_contiguous() else [step * dtype.itemsize for step in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, MEMORY, offset, strides)


class _Owner:
    """The base of a view, which keeps the tensor's memory alive."""

    def __init__(self, tensor: Any, array: NDArray[Any]) -> None:
        self.storage = tensor.untyped_storage()
        self.__array_interface__ = array.__array_interface__


def view(tensor: Any) -> NDArray[Any]:
    """In the tensor's own memory, unless it is lazily negated or conjugated."""
    if tensor.is_neg() or tensor.is_conj():
        tensor = tensor.detach().resolve_neg().resolve_conj()
    if tensor.is_cpu and not tensor.numel():
        return np.empty(tensor.shape, _numpy_type(tensor.dtype))
    array = borrow(tensor)
    return np.asarray(_Owner(tensor, array)).view(array.dtype)


def empty_like(tensor: Any, array: NDArray[Any]) -> Any:
    """A new tensor on `tensor`'s device, with the array's shape, strides and type."""
    steps = [stride // array.itemsize for stride in array.strides]
    return tensor.new_empty_strided(array.shape, steps, dtype=_torch_type(array.dtype))


def copy_of(torch: Any, array: NDArray[Any]) -> Any:
    """A tensor with the array's values and layout."""
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()
