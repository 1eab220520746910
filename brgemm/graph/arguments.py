"""A call's arguments and results: arrays and caches, in lists, tuples and dicts, among constants."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from brgemm import arrays, tensors
from brgemm.arrays import Array
from brgemm.errors import invalid
from brgemm.graph.checking import literal
from brgemm.graph.tracing import is_array
from brgemm.graph.values import Value
from brgemm.primitives.attention.cache import KVCache

PLAIN_TYPES = frozenset(map(np.dtype, "?bBhHiIlLefd"))  # in this machine's byte order


class Arguments:
    """One call's. `key` is equal for the calls that one trace serves."""

    __slots__ = ("arrays", "caches", "key", "like")

    def __init__(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.arrays: list[Array] = []
        self.caches: list[KVCache] = []
        self.like: object = None  # a tensor, or another kind of array that the results should be
        self.key = *map(self._read, positional), self._read(keywords) if keywords else None

    def _read(self, item: Any) -> Hashable:
        kind: Any = type(item)
        if kind is np.ndarray and item.dtype in PLAIN_TYPES and item.flags.aligned:
            self.arrays.append(item)
            return item.shape, item.dtype
        if isinstance(item, KVCache):
            self.caches.append(item)
            return kind, item.kv_heads, item.depth, item.capacity, item.dtype
        if isinstance(item, list | tuple):
            return kind, *map(self._read, item)
        if kind is dict:
            return kind, tuple(item), *map(self._read, item.values())
        if is_array(item):
            if isinstance(item, Value):
                item.current()  # raises, since no trace is under way
            self.arrays.append(arrays.read("an argument", item))
            if self.like is None or tensors.torch_of(item):
                self.like = item
            return self.arrays[-1].shape, self.arrays[-1].dtype
        if not isinstance(item, Hashable):
            raise invalid("an argument", item, "must be an array, a cache, or a constant that can be hashed")
        return literal(item)  # type: ignore[no-any-return]


def replaced(item: Any, function: Callable[[Any], Any]) -> Any:
    """The same lists, tuples and dicts, with `function` of each other thing in them, in order."""
    if isinstance(item, list | tuple):
        items = [replaced(x, function) for x in item]
        return getattr(type(item), "_make", type(item))(items)
    if type(item) is dict:
        return {name: replaced(x, function) for name, x in item.items()}
    return function(item)
