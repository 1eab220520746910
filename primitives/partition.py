"""Splits an output among threads. A pure function: IC is never split, so the bits cannot change."""

from collections.abc import Callable
from itertools import pairwise, product
from typing import NamedTuple

from brgemm.primitives.problem import ceil_div

Sizes = tuple[int, int, int]  # batch, rows, columns


class Rectangle(NamedTuple):
    batch: int
    batches: int
    row: int
    rows: int
    column: int
    columns: int


def _cut(total: int, unit: int, parts: int) -> list[tuple[int, int]]:
    """Starts and sizes of parts that differ by at most one unit. The short last unit joins a larger part."""
    units = ceil_div(total, unit)
    edges = [min(total, units * i // parts * unit) for i in range(parts + 1)]
    return [(start, stop - start) for start, stop in pairwise(edges)]


def partition(
    sizes: Sizes, tile: tuple[int, int], threads: int, cost: Callable[[int, int], float]
) -> list[Rectangle]:
    """At most `threads` rectangles of whole tiles, on the grid whose largest one has the least `cost`."""
    units = (1, *tile)
    batches, rows, columns = (ceil_div(size, unit) for size, unit in zip(sizes, units, strict=True))
    grids = []
    for across_batch in {min(batches, threads // divisor) for divisor in range(1, threads + 1)}:
        for down in range(1, min(rows, threads // across_batch) + 1):
            most = min(columns, threads // (across_batch * down))
            grids.append((across_batch, down, ceil_div(columns, ceil_div(columns, most))))

    def slowest(grid: Sizes) -> tuple[float, int, int]:
        count, m, n = (max(size for _, size in _cut(*axis)) for axis in zip(sizes, units, grid, strict=True))
        return count * cost(m, n), grid[0] * grid[1] * grid[2], grid[2]

    cuts = (_cut(*axis) for axis in zip(sizes, units, min(grids, key=slowest), strict=True))
    return [Rectangle(*batch, *row, *column) for batch, row, column in product(*cuts)]
