"""Tells when a weight has been written, or that this cannot be told.

Version counters miss writes through `.data`, fused optimisers and inference tensors. But before any operator
writes to a storage, through whichever alias, PyTorch clears that storage's copy-on-write mark. A marked
storage that shares its memory with no other is never copied, so the mark serves as a free "unchanged" flag.
Handing the memory to NumPy or DLPack clears it too, and it is not set again while they have it.
"""

import ctypes
import gc
import mmap
import weakref
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from brgemm.frontends.torch import internals
from brgemm.frontends.torch.internals import base_of, storage_address, storage_holders, tensor_holders
from brgemm.frontends.torch.operands import PLAIN
from brgemm.frontends.torch.records import running

MADV_PAGEOUT = 21
_libc = ctypes.CDLL(None)


def watch(parameter: Tensor, view: Tensor) -> bool:
    """Make `internals.is_marked` true until the next write. False if a write could go unseen.

    `view` is the parameter, or the view of it that the caller holds.
    """
    aliases = None if parameter.is_shared() else _aliases(parameter, view)  # type: ignore[no-untyped-call]
    if aliases is None:
        return False
    try:
        internals.mark(parameter.detach())
    except RuntimeError:  # PyTorch did not allocate the memory
        if not _is_checkpoint(parameter):
            return False
        _move(aliases)
        internals.mark(parameter.detach())
    storage = parameter.untyped_storage()
    vars(storage)["resize_"] = partial(_resize, weakref.ref(storage))
    return True


def unwatch(storage: Any) -> None:
    if vars(storage).pop("resize_", None):
        with suppress(RuntimeError):  # it has been resized as a tensor
            storage.data_ptr()  # counts as a write


def _resize(reference: Any, size: int) -> Any:
    """Resizing a marked storage makes every later write fail, in PyTorch 2.13."""
    unwatch(reference())
    return reference().resize_(size)


def holders(parameter: Tensor) -> int:
    """A number that falls when something lets go of the parameter's memory."""
    return int(storage_holders(parameter) + tensor_holders(parameter))


def _aliases(parameter: Tensor, view: Tensor) -> list[Tensor] | None:
    """The tensors in the parameter's storage, or None if another library may hold its memory."""
    own = [parameter] if view is parameter else [parameter, view]
    references = sum(map(tensor_holders, own)) - (base_of(view) is parameter)
    if storage_holders(parameter) == references == len(own):
        return own
    if running.census is None:  # it is slow, so it serves a whole `offload`, or a whole call of the model
        running.census = _census()
    found = running.census.get(storage_address(parameter))
    return found and [*found, *own]


def _census() -> dict[int, list[Tensor] | None]:
    """Every tensor that Python knows, by its storage's address. None stands for memory that may be lent."""
    objects = gc.get_objects()
    contained = {id(x) for x in gc.get_referents(*objects) if type(x) is Tensor}
    groups: dict[int, list[Tensor]] = defaultdict(list)
    with internals.without_modes():
        tensors = {id(x): x for x in objects if type(x) in PLAIN and internals.has_storage(x) and x.is_cpu}
        bases = [base for base in map(base_of, tensors.values()) if base is not None]
        views = Counter(map(id, bases))
        for tensor in (tensors | {id(base): base for base in bases}).values():
            with suppress(RuntimeError):  # it only stands for memory
                groups[storage_address(tensor)].append(tensor)

        def is_lent(x: Tensor) -> bool:
            # DLPack holds a tensor from C++. NumPy holds a detached one, and fixes the storage's size.
            is_loose = (
                type(x) is Tensor and base_of(x) is None and not views[id(x)] and id(x) not in contained
            )
            by_dlpack = tensor_holders(x) > 1 + views[id(x)]
            by_numpy = is_loose and not x.untyped_storage().resizable()
            return not x.requires_grad and (by_dlpack or by_numpy)

        return {
            address: None
            if any(map(is_lent, group)) or len({x.untyped_storage() for x in group}) > 1
            else group
            for address, group in groups.items()
        }


def _is_checkpoint(tensor: Tensor) -> bool:
    """Whether PyTorch has mapped the tensor from a file that no write reaches, as `from_pretrained` does."""
    address = storage_address(tensor)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            # PyTorch closes the file. Python's `mmap`, and so NumPy's, keeps it open, and can write.
            return permissions.endswith(b"p") and inode != b"0" and int(inode) not in _open_files()
    return False


def _open_files() -> set[int]:
    inodes = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # it has been closed
            inodes.add(descriptor.stat().st_ino)
    return inodes


def _move(aliases: list[Tensor]) -> None:
    """Copy a storage to memory of PyTorch's own, with all the tensors that lie in it."""
    before = aliases[0].detach()
    storage = before.untyped_storage().clone()  # type: ignore[no-untyped-call]
    for alias in aliases:
        with torch.inference_mode(alias.is_inference()):
            place = alias.storage_offset(), alias.shape, alias.stride()
            alias.data = torch.empty(0, dtype=alias.dtype, device="cpu").set_(storage, *place)
    if running.census is not None:
        running.census[storage_address(aliases[0])] = aliases
    page_out(before)


def page_out(tensor: Tensor) -> None:
    """A file stays mapped while any of its tensors lives. This drops one's pages, and loses nothing."""
    if _is_checkpoint(tensor):
        start = storage_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize
        head = start % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start - head), ctypes.c_size_t(tensor.nbytes + head), MADV_PAGEOUT)


def trim() -> None:
    """Return freed memory to the system. glibc would keep what lies between blocks that are in use."""
    _libc.malloc_trim(0)
