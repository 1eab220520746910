"""Tells when a parameter's memory has been written, and gives back what is no longer needed.

Version counters miss writes through `.data`, fused optimisers and inference tensors. But before any operator
writes to a storage, through whichever alias, PyTorch clears that storage's copy-on-write mark. A marked
storage that shares its memory with no other is never copied, so the mark serves as a free "unchanged" flag.
"""

import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor
from torch._C import _data_address  # type: ignore[attr-defined]

MADV_PAGEOUT = 21
_libc = ctypes.CDLL(None)


def mark_unchanged(tensor: Tensor) -> bool:
    """Make `_is_cow_tensor` true until the next write. False if PyTorch did not allocate the memory."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def is_private_file(tensor: Tensor) -> bool:
    """Whether the tensor is mapped from a file that no write reaches, as a checkpoint's tensors often are."""
    address = _data_address(tensor)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False


def move(weight: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copy a weight's storage to memory of PyTorch's own. Those `parameters` that share it move with it."""
    before, old = weight.detach(), weight.untyped_storage()
    new = old.clone()  # type: ignore[no-untyped-call]
    for parameter in parameters:
        if parameter.untyped_storage() is old:
            with torch.inference_mode(parameter.is_inference()):
                place = parameter.storage_offset(), parameter.shape, parameter.stride()
                parameter.data = torch.empty(0, dtype=parameter.dtype, device="cpu").set_(new, *place)
    page_out(before)


def page_out(tensor: Tensor) -> None:
    """A file stays mapped while any of its tensors lives. This drops one's pages, and loses nothing."""
    if is_private_file(tensor):
        start = _data_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize
        head = start % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start - head), ctypes.c_size_t(tensor.nbytes + head), MADV_PAGEOUT)


def trim() -> None:
    """Return freed memory to the system. glibc would keep what lies between blocks that are in use."""
    _libc.malloc_trim(0)
