"""Tables of what was slow to work out, which stay bounded however long a process runs."""

from collections.abc import Hashable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
MOST_KEYS = 2048


def remember(table: dict[K, V], key: K, value: V, most: int | None = None) -> V:
    """Store `value` and return it. A full table first drops one key.

    That key is arbitrary. Dropping the oldest would miss every time on a cycle that is a little too long.
    """
    if len(table) >= (most or MOST_KEYS) and key not in table:
        keys = list(table)
        table.pop(keys[hash(key) % len(keys)], None)
    table[key] = value
    return value
