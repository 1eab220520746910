"""PyTorch's views and copies, on arrays and on a program's values. Arguments have PyTorch's names."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Size


def _listed(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """From `f(2, 3)` or `f((2, 3))`."""
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


def _reshape(input: Any, *shape: Any) -> Any:
    return input.reshape(_listed(shape))


def _flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    return input.reshape(*input.shape[:start_dim], -1, *input.shape[end_dim:][1:])


def _unflatten(input: Any, dim: int, sizes: Any) -> Any:
    return input.reshape(*input.shape[:dim], *sizes, *input.shape[dim:][1:])


def _squeeze(input: Any, dim: int | None = None) -> Any:
    return input.squeeze(dim) if dim is None or input.shape[dim] == 1 else input


def _expand(input: Any, *sizes: Any) -> Any:
    wanted = _listed(sizes)
    shape = [input.shape[axis] if size == -1 else size for axis, size in enumerate(wanted, -len(wanted))]
    return np.broadcast_to(input, shape)


def _index(input: Any, index: Any) -> Any:
    """NumPy would give one element as a number."""
    part = input[index]
    return np.asarray(part) if isinstance(part, np.generic) else part


def _narrow(input: Any, dim: int, start: int, length: int) -> Any:
    return _along(input, dim, slice(start, start + length or None))


def _along(input: Any, dim: int, index: int | slice | None) -> Any:
    return input[(*[slice(None)] * (dim + input.ndim if dim < 0 else dim), index, ...)]


def _split(input: Any, split_size: Any, dim: int = 0) -> tuple[Any, ...]:
    if isinstance(split_size, int):
        split_size = [split_size] * -(-input.shape[dim] // split_size)
    bounds = itertools.pairwise([0, *itertools.accumulate(split_size)])
    return tuple(_along(input, dim, slice(start, stop)) for start, stop in bounds)


def _same(input: Any, *, memory_format: Any = None) -> Any:
    """A program chooses its own layouts, and never changes a value."""
    return input


ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "T": lambda input: input.T,
    "mT": lambda input: input.swapaxes(-1, -2),
    "shape": lambda input: Size(input.shape),
    "ndim": lambda input: input.ndim,
}
VIEWS: dict[str, Callable[..., Any]] = {
    "getattr": lambda input, name: ATTRIBUTES[name](input),
    "getitem": _index,
    "size": lambda input, dim=None: Size(input.shape) if dim is None else input.shape[dim],
    "dim": lambda input: input.ndim,
    "numel": lambda input: input.size,
    **dict.fromkeys(["view", "reshape"], _reshape),
    **dict.fromkeys(["view_as", "reshape_as"], lambda input, other: input.reshape(other.shape)),
    **dict.fromkeys(["contiguous", "clone", "detach"], _same),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": lambda input, dim: _along(input, dim % (input.ndim + 1), None),
    "expand": _expand,
    "expand_as": lambda input, other: np.broadcast_to(input, other.shape),
    "t": lambda input: input.T,
    "transpose": lambda input, dim0, dim1: input.swapaxes(dim0, dim1),
    "permute": lambda input, *dims: input.transpose(_listed(dims)),
    "movedim": np.moveaxis,
    "narrow": _narrow,
    "select": _along,
    "split": _split,
    "chunk": lambda input, chunks, dim=0: _split(input, -(-input.shape[dim] // chunks), dim),
    "unbind": lambda input, dim=0: tuple(_along(input, dim, index) for index in range(input.shape[dim])),
}
