"""How a driver runs the micro-kernel down a strip: any number of rows, by one tile's columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from brgemm.integers import ceil_div
from brgemm.isa.ir import Int, Value
from brgemm.isa.records import Struct, Word, Words
from brgemm.isa.targets import MAX_ROWS
from brgemm.kernels.micro.tile import TileArguments


class Tiles(Struct):
    """The micro-kernels of one width."""

    by_height: Annotated[Words, MAX_ROWS + 1]  # their addresses
    tallest: Word
    fills: Word  # see `Groups`


class StripTiles(Struct):
    """The micro-kernels for a matrix: for its whole strips, and for a narrower last one."""

    width: Word  # of a whole strip
    whole: Tiles
    tail: Tiles

    def of(self, columns: Value) -> Tiles:
        return Tiles(columns.f.where(columns < self.width, self.tail.address, self.whole.address))


@dataclass(frozen=True)
class Matrix:
    """Where a matrix is. Strides are in bytes."""

    start: Value
    row: Int
    line: Int = 0  # to the next matrix, if a strip has several
    plane: Int = 0  # from one run of a row's columns to the next

    def unless(self, condition: Value, other: "Matrix") -> "Matrix":
        """This matrix, or `other` where the condition holds."""
        where = condition.f.where
        return Matrix(
            where(condition, other.start, self.start),
            where(condition, other.row, self.row),
            where(condition, other.line, self.line),
            where(condition, other.plane, self.plane),
        )


class Groups:
    """Rows from `first` on, in the fewest groups that a tile can take. The first `tall` are the taller.

    Heights differ by one at most. With `fills`, for tiles that go by blocks of rows, only the last is short.
    """

    def __init__(self, rows: Value, *, tallest: Value, fills: Value, first: Int = 0) -> None:
        self.f = f = rows.f
        self.first = first
        self.count = f.ceil_div(rows, tallest)
        is_even = fills.eq(0)
        self.short_height = f.where(is_even, rows / self.count, rows - (self.count - 1) * tallest)
        self.extra = f.where(is_even, 1, tallest - self.short_height)  # rows, in a tall one
        self.tall = f.where(is_even, rows - self.short_height * self.count, self.count - 1)

    def first_row(self, group: Value) -> Value:
        return self.first + group * self.short_height + self.f.min(group, self.tall) * self.extra

    def height(self, group: Value) -> Value:
        return self.short_height + self.f.where(group < self.tall, self.extra, 0)

    def alike(self, group: Value, stop: Value) -> Value:
        """How many groups from this one up to `stop` have its height."""
        return self.f.where(group < self.tall, self.f.min(self.tall, stop), stop) - group


def heights(rows: Sequence[int], tallest: int, *, fills: bool = False) -> set[int]:
    """Of the `Groups` of any of those numbers of rows."""
    found = set()
    for count in rows:
        groups = ceil_div(count, tallest)
        filled = {min(count, tallest), count - (groups - 1) * tallest}
        found |= filled if fills else {count // groups, ceil_div(count, groups)}
    return found


class Strip:
    """`lines` matrices of sums, each of `rows` by `columns`, which share their a or their b."""

    def __init__(self, tiles: Tiles, *, rows: Value, columns: Int, lines: Int = 1) -> None:
        self.f = rows.f
        self._tiles = tiles
        self._columns = columns
        self._lines = lines
        self._groups = Groups(rows, tallest=tiles.tallest, fills=tiles.fills)

    def multiply(
        self,
        *,
        a: Matrix,
        b: Matrix,
        init: Matrix,
        c: Matrix,
        k: Int,
        hop_count: Int = 0,
        hops: Int = 0,
        ahead: Int = 0,
    ) -> None:
        """Emit c = init + the batch's products. The arguments are as in `TileArguments`.

        `ahead` is the bytes from this b to the next. Tiles that prefetch share the work of fetching it.
        """
        f = self.f
        count = self.f.variable(0)
        groups = self._groups
        fetching = f.variable(b.start + ahead)
        ahead_step = 0 if isinstance(ahead, int) else f.ceil_div(f.value(b.row), groups.count * self._lines)
        with f.loop(groups.count, count) as group:
            height = groups.height(group)
            row = groups.first_row(group)
            count.set(groups.alike(group, groups.count))
            # A call runs along one line, or if lines are short, through the same rows of every line.
            through = (count < self._lines) & (groups.count < 4)

            def move(matrix: Matrix) -> Value:
                return f.where(through, matrix.line, height * matrix.row)

            def start(matrix: Matrix, call: Value) -> Value:
                return (
                    matrix.start
                    + row * matrix.row
                    + call * f.where(through, height * matrix.row, matrix.line)
                )

            tiles = f.where(through, self._lines, count)
            with f.loop(f.where(through, count, self._lines)) as call:
                TileArguments.call(
                    self._tiles.by_height[height],
                    a=start(a, call),
                    b=b.start + call * f.where(through, 0, b.line),
                    init=start(init, call),
                    c=start(c, call),
                    k=k,
                    n=self._columns,
                    tiles=tiles,
                    lda=a.row,
                    ldb=b.row,
                    ld_init=init.row,
                    ldc=c.row,
                    a_run=a.plane,
                    b_panel=0,
                    a_move=move(a),
                    b_move=f.where(through, b.line, 0),
                    init_move=move(init),
                    c_move=move(c),
                    ahead=fetching,
                    ahead_step=ahead_step,
                    hop_count=hop_count,
                    hops=hops,
                    init_plane=init.plane,
                    c_plane=c.plane,
                )
                fetching.set(fetching + tiles * k * ahead_step)
