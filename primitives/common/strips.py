"""What the operations that run strips of tiles share: convolution, attention and public kernels."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from brgemm.integers import ceil_div, round_up
from brgemm.isa.backend import Isa
from brgemm.isa.elements import FLOAT
from brgemm.isa.targets import LINE, MAX_ROWS, MOST_PLANNED_L2, Target
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.nest import TileShape, edge
from brgemm.kernels.micro.product import product_for
from brgemm.kernels.micro.strips import StripTiles, Tiles
from brgemm.kernels.micro.tile import Tile
from brgemm.primitives.common.plan import Loader

SCRATCH_ALIGNMENT = 128
L2_SHARE = 0.6  # for a thread's scratch. The operands pass through the rest
INNER_SLACK = 4 / 3  # an inner block may be this much too large, rather than leave a small one over


def whole_tile(target: Target, operand: str = "float32") -> TileShape:
    """The tallest tile of one panel, as layers use it."""
    tuning = target.tuning
    product = product_for(operand, operand, operand)
    rows = min(tuning.rows, product.most_rows(target.isa, tuning.vectors, tuning.lmul))
    return TileShape(rows, tuning.vectors, tuning.lmul, tuning.vectors, tuning.unroll, product)


def _tail_tile(isa: Isa, whole: TileShape, columns: int) -> TileShape:
    """For the last few columns. Where ragged ends are free, its spare registers hold more rows."""
    tail = edge(whole, isa, columns)
    if not isa.backend.free_tails:
        return tail
    return replace(
        tail, rows=max(tail.rows, min(MAX_ROWS, tail.product.most_rows(isa, tail.vectors, tail.lmul)))
    )


@dataclass(frozen=True)
class TileChoice:
    """The micro-kernels of a job, by height."""

    width: int
    whole: Mapping[int, Routine]
    tail: Mapping[int, Routine]
    fills: bool = False  # see `Groups`

    @classmethod
    def of(
        cls,
        isa: Isa,
        whole: TileShape,
        columns: Collection[int],
        heights: Callable[[int], Iterable[int]],
        *,
        plane: int = 0,
        prefetch: int = 0,
    ) -> "TileChoice":
        """For matrices with these numbers of columns. `heights` lists those in use, given the tallest.

        `plane` and `prefetch` are as for a `Tile`. With planes, a tail must be exactly one wide.
        """

        def by_height(shape: TileShape) -> dict[int, Tile]:
            cut = plane if shape.vectors * shape.lmul * isa.lanes > plane else 0
            return {
                height: Tile(replace(shape, rows=height), prefetch * (shape is whole), cut)
                for height in heights(shape.rows)
            }

        width = whole.vectors * whole.lmul * isa.lanes
        rest = max(count % width for count in columns)
        return cls(
            width=width,
            whole=by_height(whole) if max(columns) >= width else {},
            tail=by_height(_tail_tile(isa, whole, rest)) if rest else {},
        )

    @property
    def routines(self) -> list[Routine]:
        return [*self.whole.values(), *self.tail.values()]

    def pack(self, load: Loader) -> bytes:
        def tiles(kernels: Mapping[int, Routine]) -> bytes:
            by_height = [load(kernels.get(height)) for height in range(MAX_ROWS + 1)]
            return Tiles.pack(by_height=by_height, tallest=max(kernels, default=0), fills=self.fills)

        return StripTiles.pack(width=self.width, whole=tiles(self.whole), tail=tiles(self.tail))

    def __str__(self) -> str:
        kernels = self.whole or self.tail
        tallest = kernels[max(kernels)]
        lmul = f", LMUL {tallest.shape.lmul}" if isinstance(tallest, Tile) else ""
        return f"up to {max(kernels)} x {self.width}{lmul}"


def every_tile(
    isa: Isa, whole: TileShape, columns: Iterable[int] | None = None, **settings: int
) -> set[Routine]:
    """All that a `TileChoice` can hold, for these numbers of columns or else for any."""
    width = whole.vectors * whole.lmul * isa.lanes
    counts = columns or [*range(1, width, isa.lanes), *range(isa.lanes, width + 1, isa.lanes)]
    choices = (
        TileChoice.of(isa, whole, [count], lambda most: range(1, most + 1), **settings) for count in counts
    )
    return {routine for choice in choices for routine in choice.routines}


def l2_room(target: Target, threads: int) -> float:
    """The bytes of scratch that each of so many threads can keep in L2."""
    return min(target.caches.l2_for(threads), MOST_PLANNED_L2) * L2_SHARE


def l1_steps(target: Target) -> int:
    """Of a panel that stays in L1."""
    return max(target.tuning.unroll, target.tuning.inner_bytes // (target.panel * FLOAT))


def lay_out(**sizes: int) -> tuple[dict[str, int], int]:
    """The offset of each part of a thread's scratch, and their size in all."""
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name] = end
        end += round_up(size, SCRATCH_ALIGNMENT)
    return offsets, end


def odd_lines(size: int) -> int:
    """A pitch for rows of `size` bytes that spreads them over all of a cache's sets."""
    return (ceil_div(size, LINE) | 1) * LINE
