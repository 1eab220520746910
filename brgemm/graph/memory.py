"""Plans one arena, from sizes and lifetimes alone."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from brgemm.integers import round_up

LINE = 64  # bytes. No two buffers share a cache line


class Lifetime(NamedTuple):
    size: int
    first: int  # the steps at which it is needed ...
    last: int  # ... both included


def plan_arena(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each buffer's offset, and the arena's size.

    Each takes the lowest gap that holds it at its first step, so a chain of steps stays in the cache.
    """
    offsets = [0] * len(buffers)
    live: list[tuple[int, int, int]] = []  # start, stop and last step, by address
    total = 0
    for index in sorted(range(len(buffers)), key=lambda index: buffers[index].first):
        buffer = buffers[index]
        size = round_up(buffer.size, LINE)
        live = [(start, stop, last) for start, stop, last in live if last >= buffer.first]
        offset = 0
        for start, stop, _ in live:
            if start - offset >= size:
                break
            offset = stop
        bisect.insort(live, (offset, offset + size, buffer.last))
        offsets[index] = offset
        total = max(total, offset + size)
    return offsets, total
