"""Splits an output among threads. A pure function: IC is never split, so the bits cannot change."""

from collections.abc import Callable
from itertools import pairwise, product, zip_longest
from typing import NamedTuple

from brgemm.integers import ceil_div

Sizes = tuple[int, int, int]  # products, rows, columns
PIECES_OVERHEAD = 1.02


class Rectangle(NamedTuple):
    product: int
    products: int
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


def subdivide(
    shares: list[Rectangle], tile: tuple[int, int], most: int, cost: Callable[[int, int], float]
) -> list[Rectangle]:
    """Each share in up to `most` pieces, if that is nearly free, so that a slow core holds up only a piece.

    The first piece of every share comes first, then the second, and so on.
    """

    def total(rectangles: list[Rectangle]) -> float:
        return sum(r.products * cost(r.rows, r.columns) for r in rectangles)

    def cut(share: Rectangle, parts: int) -> list[Rectangle]:
        return [
            r._replace(
                product=share.product + r.product, row=share.row + r.row, column=share.column + r.column
            )
            for r in partition((share.products, share.rows, share.columns), tile, parts, cost)
        ]

    for parts in (parts for parts in (4, 2) if parts <= most):
        pieces = [
            piece for turn in zip_longest(*(cut(share, parts) for share in shares)) for piece in turn if piece
        ]
        if total(pieces) <= PIECES_OVERHEAD * total(shares):
            return pieces
    return shares
