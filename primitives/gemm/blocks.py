"""The cache blocks that are worth pricing for one thread's part of a problem."""

from collections.abc import Iterator
from dataclasses import dataclass

from brgemm.integers import ceil_div, round_up
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.formats import FORMATS
from brgemm.isa.targets import Target
from brgemm.kernels.dot import Dot
from brgemm.kernels.nest import SUM_BYTES
from brgemm.primitives.gemm.layout import Columns, Panels
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.tiles import PACES, Tiling

STREAMS = 12  # rows that a hardware prefetcher can follow at once, beside the other operands
# Rows in a block. At the first of these, fetching the weights again costs a few percent.
ROW_LIMITS = (256, 128, 64, 32, STREAMS)
STREAMED_STEPS = 8  # few enough rows of OC-contiguous weights to stream them side by side


@dataclass(frozen=True)
class Blocks:
    rows: int  # that share one pass over the weights
    columns: int  # that share one pass over src
    outer_steps: int  # along IC, for which the rows of src stay in L2
    inner_steps: int  # for which a strip's weights stay in L1
    keep_staged: bool = False  # staged weights serve every block of rows
    across: bool = False  # a kernel call runs along a group of rows, not down a strip


def _even(total: int, most: float, unit: int) -> int:
    """The multiple of `unit`, at most `most`, that cuts `total` into the fewest and most equal blocks."""
    count = ceil_div(total, max(unit, int(most) // unit * unit))
    return min(total, round_up(ceil_div(total, count), unit))


def candidates(problem: Problem, target: Target, tiling: Tiling, m: int, n: int) -> Iterator[Blocks]:
    """For m rows and n columns."""
    tuning, k, width = target.tuning, problem.depth, tiling.width
    weight_bytes = ELEMENTS[tiling.operand].size if tiling.pack_weights else FORMATS[problem.format].size
    column_bytes = k * weight_bytes
    shallow = isinstance(tiling.tile, Dot) or width * column_bytes <= tuning.inner_bytes
    if shallow and n > width and not tiling.pack_weights:
        for room in (target.caches.l1 / 2, tuning.outer_bytes):
            columns = _even(n, room / max(column_bytes, SUM_BYTES * tiling.rows), width)
            yield Blocks(min(m, tiling.rows), columns, k, k, across=True)

    for rows in dict.fromkeys(_even(m, limit, tiling.rows) for limit in ROW_LIMITS):
        for outer, inner in _depths(problem, target, tiling, rows, weight_bytes):
            # Sums that wait between outer K blocks get at most two L2 sizes of scratch.
            columns = _even(n, 2 * target.caches.l2 / (SUM_BYTES * rows), width) if outer < k else n
            yield Blocks(rows, columns, outer, inner)
            # Or few enough columns that their weights stay in L2 for the next block of rows.
            sums_fit = outer == k or SUM_BYTES * rows <= column_bytes
            if rows < m and width * column_bytes <= tuning.outer_bytes and sums_fit:
                columns = _even(n, tuning.outer_bytes / column_bytes, width)
                yield Blocks(rows, columns, outer, inner, keep_staged=bool(tiling.pack_weights))


def _depths(
    problem: Problem, target: Target, tiling: Tiling, rows: int, weight_bytes: float
) -> Iterator[tuple[int, int]]:
    """Steps in an outer K block, and in an inner one."""
    tuning, k, width, stage = target.tuning, problem.depth, tiling.width, tiling.pack_weights
    if isinstance(tiling.tile, Dot):
        yield k, k
        return
    size, unit = ELEMENTS[tiling.operand].size, max(tuning.unroll, FORMATS[problem.format].steps)
    # Each strip's weights pass through L2 beside src, and push it out.
    outer = _even(k, tuning.outer_bytes / ((rows + width // 2) * size), unit)
    weights_reused = rows > tiling.tile.rows or stage
    yield outer, _even(outer, tuning.inner_bytes / (width * weight_bytes), unit) if weights_reused else outer
    if stage and stage.transposed:
        # Each block starts every row of weights afresh, so a deeper one can be worth its misses.
        yield outer, _even(outer, target.caches.l1 / 2 / (width * size), unit)
    if isinstance(tiling.layout, Panels) and not stage and (rows + width) * k * size <= target.caches.l2:
        yield k, k  # for a core that streams from L2 at full speed
    if isinstance(tiling.layout, Columns) and k > STREAMED_STEPS and not tiling.pack_src:
        yield STREAMED_STEPS, STREAMED_STEPS


def prefetch_pace(problem: Problem, tiling: Tiling, blocks: Blocks) -> int:
    """Steps between prefetches. The groups of a strip share the work of fetching the next one."""
    many_passes = blocks.across and problem.mb >= PACES[-1] * tiling.tile.rows
    if not tiling.pace or many_passes:  # all but the first pass find the weights in cache
        return 0
    return max(pace for pace in PACES if pace <= max(1, blocks.rows // tiling.tile.rows))
