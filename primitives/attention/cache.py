"""`KVCache`."""

import math
from collections import deque
from collections.abc import Iterable
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array, ArrayLike, DTypeLike
from brgemm.errors import InvalidArgumentError, choice, integer
from brgemm.isa.capabilities import FLOATS
from brgemm.kernels.drivers.kv_cache import POSITIONS
from brgemm.primitives.attention.append import Append, storage_shape, store, stored
from brgemm.primitives.common import recording
from brgemm.primitives.common.options import Options
from brgemm.runtime.shortcuts import ShortcutsBySettings

MOST_SIZE = 2**31

_shortcuts = ShortcutsBySettings()


class KVCache:
    """The keys and values that one layer of a decoder has seen, for `attention(cache=)`.

    `len(cache)` is the number of tokens. A copy or a pickle holds its own. One thread may use it at a time.

    Args:
        kv_heads: The heads of k and of v.
        depth: The last size of both.
        capacity: The most tokens that it can hold.
        dtype: The type in which they are kept: float16, bfloat16 or float32.
    """

    def __init__(self, kv_heads: int, depth: int, capacity: int, dtype: DTypeLike = "float16") -> None:
        recording.refuse("a cache would be made only while tracing: give it to the program")
        self.kv_heads = integer("kv_heads", kv_heads, 1, MOST_SIZE)
        self.depth = integer("depth", depth, 1, MOST_SIZE)
        self.capacity = integer("capacity", capacity, 1, MOST_SIZE)
        self.dtype = choice("dtype", arrays.parse_type("dtype", dtype), FLOATS)
        self._length = 0
        shape = storage_shape(self.kv_heads, self.depth, self.capacity)
        element = arrays.dtype_of(self.dtype)
        size = math.prod(shape) * element.itemsize
        try:
            self.storage: Array = arrays.aligned(size).view(element).reshape(shape)
        except (MemoryError, ValueError):
            raise InvalidArgumentError(f"{self!r} needs {size:,} bytes, which cannot be allocated") from None

    def __len__(self) -> int:
        recording.refuse("a cache's length changes from call to call: give the cache itself to rope")
        return self._length

    def append(
        self, k: ArrayLike, v: ArrayLike, *, threads: int | None = None, target: str | None = None
    ) -> None:
        """Add tokens at the end. Past the capacity or the type's range, it raises and adds none.

        Args:
            k, v: (KV heads, tokens, depth), of any float type and layout. Further axes must have size 1.
            threads, target: As for `inner_product`.
        """
        tokens, length = self.place(k)
        self.write(k, v, length, threads=threads, target=target)
        self.advance(tokens)

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        recording.refuse("a cache would be truncated only while tracing: do it outside the program")
        self._length = integer("length", length, 0, self._length)

    # What follows is for operations. A program traces with a copy, whose storage is one of its values.

    def position(self, tokens: int, limit: int, what: str) -> Array:
        """The length as an operand, if so many more `tokens` stay within `limit`, which `what` names."""
        if recorder := recording.thread.recorder:
            return recorder.position(self, tokens, limit, what)  # type: ignore[no-any-return]
        length = self._length
        if length + tokens > limit:
            raise InvalidArgumentError(
                f"{tokens} tokens after the cache's {length} would pass {what}, {limit}"
            )
        return np.array([length], np.int64)

    def place(self, k: Any) -> tuple[int, Array]:
        """The number of tokens in k, and their position."""
        shape = k.shape if hasattr(k, "shape") else arrays.view("k", k).shape
        tokens = shape[POSITIONS] if len(shape) >= -POSITIONS else 0  # the checks refuse such a k
        return tokens, self.position(tokens, self.capacity, "its capacity")

    def write(
        self, k: Any, v: Any, length: Array, *, threads: object, target: object, impl: object = None
    ) -> None:
        """Put keys and values after the end. They do not count until `advance`."""
        given = self.storage, k, v, length
        settings = self.depth, self.capacity, threads, type(threads), target, impl
        if _shortcuts.run(settings, given) is None:
            options = Options.check(target=target, threads=threads, impl=impl)
            Append(options, self.depth, self.capacity).run(given, _shortcuts.of(settings))

    def advance(self, tokens: int) -> None:
        if recorder := recording.thread.recorder:
            recorder.advance(self, tokens)
        else:
            self._length += tokens

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the tokens are kept, in plain arrays, so that the layout is free to change."""
        arguments = self.kv_heads, self.depth, self.capacity, self.dtype
        return KVCache, arguments, stored(self.storage, len(self), self.depth)

    def __setstate__(self, state: tuple[Array, Array]) -> None:
        k, v = state
        store(self.storage, 0, k, v)
        self._length = k.shape[POSITIONS]

    def __repr__(self) -> str:
        return f"KVCache({self.kv_heads}, {self.depth}, {self.capacity}, dtype={self.dtype!r})"


length_of = attrgetter("_length")


def set_lengths(caches: Iterable[KVCache], lengths: Iterable[int]) -> None:
    """All of them or none: no line of Python runs in between, so Ctrl-C cannot come there."""
    deque(map(setattr, caches, repeat("_length"), lengths), maxlen=0)
