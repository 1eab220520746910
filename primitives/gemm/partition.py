"""Splits an output among threads. These are pure functions. IC is never split, so the bits cannot change."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product, zip_longest
from typing import NamedTuple

from brgemm.integers import ceil_div


class Output(NamedTuple):
    """What there is to split."""

    products: int
    least_rows: int  # that a call may have
    columns: int
    tile_columns: int


class Rectangle(NamedTuple):
    """Part of the output. Its rows are one of `row_parts` nearly equal parts, of however many a call has."""

    product: int
    products: int
    row_part: int
    row_parts: int
    column: int
    columns: int


@dataclass(frozen=True)
class Grid:
    """The number of parts along each axis of the output."""

    products: int = 1
    rows: int = 1
    columns: int = 1
    down_first: bool = False  # neighbouring threads take the same columns, and not the same rows

    @property
    def threads(self) -> int:
        return self.products * self.rows * self.columns

    def sharers(self, cluster: int) -> tuple[int, int]:
        """Of `cluster` neighbouring threads, how many read the same src, and how many the same weights."""
        if self.down_first:
            same_weights = min(self.rows, cluster)
            return min(self.columns, cluster // same_weights), same_weights
        same_src = min(self.columns, cluster)
        return same_src, min(self.rows, cluster // same_src)


def _cut(total: int, unit: int, parts: int) -> list[tuple[int, int]]:
    """Starts and sizes of parts that differ by at most one unit. The short last unit joins a larger part."""
    units = ceil_div(total, unit)
    edges = [min(total, units * i // parts * unit) for i in range(parts + 1)]
    return [(start, stop - start) for start, stop in pairwise(edges)]


def widest(output: Output, grid: Grid) -> int:
    return max(size for _, size in _cut(output.columns, output.tile_columns, grid.columns))


def grids(output: Output, threads: int, cluster: int) -> Iterator[Grid]:
    """The ways to use up to `threads` that no other beats on every axis. `cluster` of them share an L2."""
    strips = ceil_div(output.columns, output.tile_columns)
    found = set()
    for products in {min(output.products, threads // divisor) for divisor in range(1, threads + 1)}:
        for most_columns in range(1, min(strips, threads // products) + 1):
            columns = ceil_div(strips, ceil_div(strips, most_columns))  # the fewest that are as narrow
            found.add((products, min(output.least_rows, threads // (products * columns)), columns))
    for parts in sorted(found):
        if not any(other != parts and all(map(int.__ge__, other, parts)) for other in found):
            grid = Grid(*parts)
            yield grid
            if min(grid.rows, grid.columns, cluster) > 1 and grid.threads > cluster:
                yield replace(grid, down_first=True)


def shares(output: Output, grid: Grid) -> list[Rectangle]:
    """One rectangle of whole tiles for each thread."""
    stacks = _cut(output.products, 1, grid.products)
    rows = [(part, grid.rows) for part in range(grid.rows)]
    columns = _cut(output.columns, output.tile_columns, grid.columns)
    if grid.down_first:
        return [Rectangle(*stack, *row, *column) for stack, column, row in product(stacks, columns, rows)]
    return [Rectangle(*stack, *row, *column) for stack, row, column in product(stacks, rows, columns)]


def slow_shares(output: Output, *, fast: int, slow: int, slowdown: int) -> list[Rectangle]:
    """The last columns, if any, for `slow` threads that are to end no later than the `fast` ones."""
    strips = ceil_div(output.columns, output.tile_columns)
    width = strips // (fast * slowdown + slow) * output.tile_columns
    starts = (strips * output.tile_columns - width * count for count in range(slow, 0, -1))
    return [Rectangle(0, output.products, 0, 1, x, min(width, output.columns - x)) for x in starts if width]


def pieces(output: Output, grid: Grid, finer: Grid) -> list[Rectangle]:
    """Each share cut again, on the grid `finer`, so that a slow core holds up only a piece.

    The first piece of every share comes first, then the second, and so on.
    """

    def cut(share: Rectangle) -> list[Rectangle]:
        strips = ceil_div(share.columns, output.tile_columns)
        fitting = Grid(min(finer.products, share.products), finer.rows, min(finer.columns, strips))
        return [
            piece._replace(
                product=share.product + piece.product,
                row_part=share.row_part * finer.rows + piece.row_part,
                row_parts=share.row_parts * finer.rows,
                column=share.column + piece.column,
            )
            for piece in shares(output._replace(products=share.products, columns=share.columns), fitting)
        ]

    return [piece for turn in zip_longest(*map(cut, shares(output, grid))) for piece in turn if piece]
