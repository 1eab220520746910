"""`KVCache`."""

import numpy as np

from brgemm import arrays
from brgemm.arrays import Array, DTypeLike
from brgemm.errors import InvalidArgumentError, choice, integer
from brgemm.integers import round_up
from brgemm.isa.capabilities import FLOATS

PANEL = 32
MOST_SIZE = 2**31


class KVCache:
    """The keys and values that one layer of a decoder has seen, for `attention(cache=)`.

    Args:
        kv_heads: The heads of k and of v.
        depth: The last size of both.
        capacity: The most tokens that it can hold.
        dtype: The type in which they are kept: float16, bfloat16 or float32.
    """

    def __init__(self, kv_heads: int, depth: int, capacity: int, dtype: DTypeLike = "float16") -> None:
        self.kv_heads = integer("kv_heads", kv_heads, 1, MOST_SIZE)
        self.depth = integer("depth", depth, 1, MOST_SIZE)
        self.capacity = integer("capacity", capacity, 1, MOST_SIZE)
        self.dtype = choice("dtype", arrays.parse_type("dtype", dtype), FLOATS)
        shape = self.kv_heads, 2 * round_up(self.capacity, PANEL), round_up(self.depth, PANEL)
        self.storage: Array = np.zeros(shape, arrays.dtype_of(self.dtype))
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        self._length = integer("length", length, 0, self._length)

    def position(self, tokens: int, limit: int, what: str) -> Array:
        """The length as an operand, if so many more `tokens` stay within `limit`, which `what` names."""
        length = self._length
        if length + tokens > limit:
            raise InvalidArgumentError(
                f"{tokens} tokens after the cache's {length} would pass {what}, {limit}"
            )
        return np.array([length], np.int64)

    def advance(self, tokens: int) -> None:
        """Count tokens that have been written after the end."""
        self._length += tokens
