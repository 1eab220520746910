"""The cache blocks that are worth pricing for one thread's part of a problem."""

from collections.abc import Iterator
from dataclasses import dataclass

from brgemm.integers import ceil_div, round_up
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.formats import FORMATS
from brgemm.isa.targets import MOST_PLANNED_L2, STREAMS, Target
from brgemm.kernels.micro.dot import Dot
from brgemm.kernels.micro.nest import SUM_BYTES
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.tiles import PACES, Tiling
from brgemm.primitives.weights.layout import Columns, Panels

# Rows in a block. At the first of these, fetching the weights again costs a few percent.
ROW_LIMITS = (256, 128, 64, 32, STREAMS)
STREAMED_STEPS = 8  # few enough rows of OC-contiguous weights to stream them side by side


@dataclass(frozen=True)
class Part:
    """What one thread computes at a time, and whom it shares an L2 with."""

    rows: int
    columns: int
    products: int = 1  # that the thread computes in a call, counting each piece as one
    neighbours: int = 1  # threads that use the L2, this one included
    same_src: int = 1  # of those, how many read the same src at about the same time ...
    same_weights: int = 1  # ... and how many the same weights


@dataclass(frozen=True)
class Blocks:
    rows: int  # that share one pass over the weights
    columns: int  # that share one pass over src
    outer_steps: int  # along IC, for which the rows of src stay in L2
    inner_steps: int  # for which a strip's weights stay in L1
    keep_staged: bool = False  # staged weights serve every block of rows
    across: bool = False  # a kernel call runs along a group of rows, not down a strip


def even_blocks(total: int, most: float, unit: int) -> int:
    """The multiple of `unit`, at most `most`, that cuts `total` into the fewest and most equal blocks."""
    count = ceil_div(total, max(unit, int(most) // unit * unit))
    return min(total, round_up(ceil_div(total, count), unit))


def candidates(problem: Problem, target: Target, tiling: Tiling, part: Part) -> list[Blocks]:
    return list(dict.fromkeys(_Candidates(problem, target, tiling, part).all()))


class _Candidates:
    def __init__(self, problem: Problem, target: Target, tiling: Tiling, part: Part) -> None:
        self.tiling = tiling
        self.part = part
        self.tuning = target.tuning
        self.l1 = target.caches.l1
        self.k = problem.depth
        self.width = tiling.width
        self.stage = tiling.pack_weights
        format = FORMATS[problem.format]
        self.operand_size = ELEMENTS[tiling.operand].size
        self.a_size = tiling.a_size(problem.src) if tiling.round_src else self.operand_size
        self.unit = max(self.tuning.unroll, format.steps, tiling.pack_src.run if tiling.pack_src else 1)
        self.weight_size = self.operand_size if self.stage else format.size
        self.column_bytes = self.k * self.weight_size
        # The tuning is for a thread that has L2 to itself. What neighbours read too takes its room only once.
        self.l2 = min(target.caches.l2_for(part.neighbours), MOST_PLANNED_L2)
        room = self.tuning.outer_bytes * self.l2 / min(target.caches.l2, MOST_PLANNED_L2)
        self.src_room = room if tiling.pack_src else min(room * part.same_src, self.tuning.outer_bytes)
        self.weights_room = room if self.stage else min(room * part.same_weights, self.tuning.outer_bytes)

    def all(self) -> Iterator[Blocks]:
        m, n = self.part.rows, self.part.columns
        k, width = self.k, self.width
        height = self.tiling.tile.rows
        strip_bytes = width * self.column_bytes
        shallow = isinstance(self.tiling.tile, Dot) or strip_bytes <= self.tuning.inner_bytes
        # Block sums are so quick that, for a lone group, the driver's work for each strip would show.
        lone_group = bool(self.tiling.round_src) and m <= height
        if (shallow or lone_group) and n > width and not self.stage:
            for room in (4 * self.l2,) if lone_group else (self.l1 / 4, self.l1 / 2, self.weights_room):
                columns = even_blocks(n, room / max(self.column_bytes, SUM_BYTES * height), width)
                yield Blocks(min(m, height), columns, k, k, across=True)

        # Rounded src is read in place, a stream for each row, which leaves too few for the output.
        limits = [limit for limit in ROW_LIMITS if limit > STREAMS or not self.tiling.round_src]
        for rows in dict.fromkeys(even_blocks(m, limit, height) for limit in limits):
            for outer, inner in self._depths(rows):
                if outer == k:
                    yield Blocks(rows, n, outer, inner)
                else:  # sums wait between outer K blocks: in L2, or in at most two L2 sizes of scratch
                    for room in (self.l2 / 4, 2 * self.l2):
                        yield Blocks(rows, even_blocks(n, room / (SUM_BYTES * rows), width), outer, inner)
                # Or few enough columns that their weights stay in L2 for the next block of rows.
                sums_fit = outer == k or SUM_BYTES * rows <= self.column_bytes
                if rows < m and strip_bytes <= self.weights_room and sums_fit:
                    columns = even_blocks(n, self.weights_room / self.column_bytes, width)
                    yield Blocks(rows, columns, outer, inner, keep_staged=bool(self.stage))

    def _depths(self, rows: int) -> Iterator[tuple[int, int]]:
        """Steps in an outer K block, and in an inner one."""
        k, width = self.k, self.width
        size = self.a_size
        layout = self.tiling.layout
        if isinstance(self.tiling.tile, Dot):
            yield k, k
            return
        # Each strip's weights pass through L2 beside src, and push it out.
        outer = even_blocks(k, self.src_room / ((rows + width // 2) * size), self.unit)
        weights_reused = rows > self.tiling.tile.rows or self.stage
        inner = even_blocks(outer, self.tuning.inner_bytes / (width * self.weight_size), self.unit)
        yield outer, inner if weights_reused else outer
        packed_fits_l1 = self.tiling.pack_src and rows * inner * size <= self.tuning.inner_bytes
        if self.part.neighbours > 1 and weights_reused and packed_fits_l1:
            yield inner, inner  # where L2 is short, src can stay in L1 from strip to strip
        if self.stage and self.stage.transposed:
            # Each block starts every row of weights afresh, so a deeper one can be worth its misses.
            yield outer, even_blocks(outer, self.l1 / 2 / (width * size), self.unit)
        # These two are for a core that streams from L2 at full speed.
        if (isinstance(layout, Panels) or self.stage) and (rows + width) * k * size <= self.l2:
            yield k, k
        if self.stage:
            yield outer, outer
        if isinstance(layout, Columns) and k > STREAMED_STEPS and not self.tiling.pack_src:
            yield STREAMED_STEPS, STREAMED_STEPS


def prefetch_pace(problem: Problem, tiling: Tiling, blocks: Blocks) -> int:
    """Steps between prefetches. The groups of a strip share the work of fetching the next one."""
    many_passes = blocks.across and problem.mb >= PACES[-1] * tiling.tile.rows
    if not tiling.pace or many_passes:  # all but the first pass find the weights in cache
        return 0
    return max(pace for pace in PACES if pace <= ceil_div(blocks.rows, tiling.tile.rows))
