"""The cost model, and the choice of cache blocks by it. It ranks candidates; it does not predict time."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, inf

from brgemm.isa.elements import ELEMENTS
from brgemm.isa.formats import FORMATS
from brgemm.isa.targets import LINE, PAGE, Target
from brgemm.kernels.dot import Dot
from brgemm.kernels.nest import Tile
from brgemm.primitives.gemm.problem import Problem, ceil_div, round_up
from brgemm.primitives.gemm.tiles import PACES, Tiling

STREAMS = 12  # rows that a hardware prefetcher can follow at once, beside the other operands
MOST_ROWS = 256  # in a block: by then, fetching the weights again costs a few percent


@dataclass(frozen=True)
class Blocks:
    mc: int  # rows that share one pass over the weights
    nc: int  # columns that share one pass over src
    ko: int  # outer K block: mc x ko of src stays in L2
    kc: int  # inner K block: kc x NR of weights stays in L1
    keep: bool = False  # staged weights serve every block of rows
    across: bool = False  # a kernel call runs along a row group, not down a strip


def _even(total: int, most: float, unit: int) -> int:
    """The multiple of `unit`, at most `most`, that cuts `total` into the fewest and most equal blocks."""
    count = ceil_div(total, max(unit, int(most) // unit * unit))
    return min(total, round_up(ceil_div(total, count), unit))


def best_blocks(problem: Problem, target: Target, tiling: Tiling, m: int, n: int) -> tuple[float, Blocks]:
    """The cheapest blocks for an m x n share, and their cost."""
    costs = (
        (cycles(problem, target, tiling, blocks, m, n), blocks)
        for blocks in _candidates(problem, target, tiling, m, n)
    )
    return min(costs, key=lambda pair: pair[0])


def prefetch_pace(problem: Problem, tiling: Tiling, blocks: Blocks) -> int:
    """Steps between prefetches. The row groups of a strip share the work of fetching the next one."""
    if blocks.across and problem.mb >= PACES[-1] * tiling.tile.rows:
        return 0  # all but the first of many passes find the weights in cache
    return max(pace for pace in PACES if pace <= max(1, blocks.mc // tiling.tile.rows))


def _candidates(problem: Problem, target: Target, tiling: Tiling, m: int, n: int) -> Iterator[Blocks]:
    tuning, k, width = target.tuning, problem.depth, tiling.width
    size = ELEMENTS[tiling.tile.operand].size
    column = k * (size if tiling.pack_wei else FORMATS[problem.format].size)
    quantum = max(tuning.unroll, FORMATS[problem.format].steps)
    shallow = isinstance(tiling.tile, Dot) or width * column <= tuning.inner_bytes
    if shallow and n > width and not tiling.pack_wei:
        for most in (target.caches.l1 / 2, tuning.outer_bytes):
            nc = _even(n, most / max(column, 4 * tiling.rows), width)
            yield Blocks(min(m, tiling.rows), nc, k, k, across=True)
    for mc in dict.fromkeys(_even(m, most, tiling.rows) for most in (MOST_ROWS, 128, 64, 32, STREAMS)):
        if isinstance(tiling.tile, Dot):
            depths = [(k, k)]
        else:
            reused = mc > tiling.tile.rows or tiling.pack_wei
            # Each strip's weights pass through L2 beside src, and push it out.
            ko = _even(k, tuning.outer_bytes / ((mc + width // 2) * size), quantum)
            depths = [(ko, _even(ko, tuning.inner_bytes / (width * column / k), quantum) if reused else ko)]
            if tiling.pack_wei and tiling.pack_wei.transposed:
                # Each block starts every row of weights afresh, so a deeper one can be worth its misses.
                depths.append((ko, _even(ko, target.caches.l1 / 2 / (width * size), quantum)))
            if problem.panel and not tiling.pack_wei and (mc + width) * k * size <= target.caches.l2:
                depths.append((k, k))  # for a core that streams from L2 at full speed
            if problem.oc_contiguous and k > 8 and not tiling.pack_src:
                depths.append((8, 8))  # few enough rows of weights to stream them side by side
        for ko, kc in depths:
            yield Blocks(mc, _even(n, 2 * target.caches.l2 / (4 * mc), width) if ko < k else n, ko, kc)
            if mc < m and width * column <= tuning.outer_bytes and (ko == k or 4 * mc <= column):
                yield Blocks(mc, _even(n, tuning.outer_bytes / column, width), ko, kc, bool(tiling.pack_wei))


def cycles(problem: Problem, target: Target, tiling: Tiling, blocks: Blocks, m: int, n: int) -> float:
    return _pipeline(problem, target, tiling, blocks, m, n) + _memory(problem, target, tiling, blocks, m, n)


def _pipeline(problem: Problem, target: Target, tiling: Tiling, blocks: Blocks, m: int, n: int) -> float:
    costs, lanes, k = target.costs, target.isa.lanes, problem.depth
    calls = ceil_div(k, blocks.ko) * ceil_div(blocks.ko, blocks.kc)
    decode = FORMATS[problem.format].operations * costs.fma * (problem.format != tiling.tile.operand)

    def group(tile: Tile | Dot, rows: int) -> float:
        if isinstance(tile, Dot):
            exposed = 0.6 if target.isa.in_order else 0.4  # this loop is not pipelined, nor its loads aligned
            sums, loads = rows * tile.columns, rows + tile.columns
            step = tile.lmul * (max(sums * costs.fma, loads * costs.load) + sums * costs.fma * exposed)
            return (
                ceil_div(k, tile.lmul * lanes) * max(step, costs.latency) + sums * costs.reduce + costs.tile
            )
        registers = tile.vectors * tile.lmul
        arithmetic = registers * (rows * costs.fma + (0 if tiling.pack_wei else decode))
        step = max(arithmetic, registers * costs.load, costs.latency, rows * costs.fma * 1.7)
        return k * step + calls * (2 * rows * registers * costs.load + costs.tile)

    total = (
        ceil_div(m, blocks.mc)
        * (ceil_div(n, blocks.nc) + bool(tiling.tail) if blocks.across else ceil_div(n, tiling.width))
        * calls
        * costs.strip
    )
    for tile, strips in ((tiling.tile, n // tiling.width), (tiling.tail, int(n % tiling.width > 0))):
        if tile and strips:
            full, rest = divmod(m, tile.rows)
            total += strips * (full * group(tile, tile.rows) + (group(tile, rest) if rest else 0))
    if tiling.pack_src:
        total += ceil_div(n, blocks.nc) * m * k / lanes * 3 * costs.load
    if tiling.pack_wei:
        each = (costs.transpose if tiling.pack_wei.transposed else 2 * costs.load) + decode
        total += (1 if blocks.keep else ceil_div(m, blocks.mc)) * n * k / lanes * each
    return total


def _memory(problem: Problem, target: Target, tiling: Tiling, blocks: Blocks, m: int, n: int) -> float:
    costs, caches, k, width, mr = target.costs, target.caches, problem.depth, tiling.width, tiling.tile.rows
    mc, nc, ko, kc = min(m, blocks.mc), min(n, blocks.nc), blocks.ko, blocks.kc
    row_blocks, column_blocks, strips = ceil_div(m, mc), ceil_div(n, nc), ceil_div(n, width)
    src, wei, out = ELEMENTS[problem.src].size, FORMATS[problem.format].size, ELEMENTS[problem.out].size
    operand = ELEMENTS[tiling.tile.operand].size
    a, b = operand if tiling.pack_src else src, operand if tiling.pack_wei else wei
    everything = problem.batch * (m * k * src + n * k * wei + m * n * out) + blocks.keep * nc * k * b

    def traffic(size: float, run: float, reach: float) -> float:
        """Fetching `size` bytes in runs of `run`, when `reach` bytes have passed since their last use."""
        # Pages fall unevenly on a cache's sets, so misses begin well before it is full.
        l1, l2 = (min(1, max(0, (reach / cache - 0.6) / 0.7)) for cache in (caches.l1, caches.l2))
        lines, jumps = size / min(run, LINE), size / run
        near, far = (
            (lines - jumps) * line + jumps * (jump + costs.tlb / 2) for line, jump in (costs.l2, costs.memory)
        )
        return (l1 - l2) * near + l2 * far

    if problem.panel:
        wei_run = ko * width * wei
    elif problem.oc_contiguous and not isinstance(tiling.tile, Dot):
        wei_run = (nc if ko <= STREAMS else width) * wei
    else:
        wei_run = kc * wei if kc < k else inf
    block, block_run = kc * width * b, inf
    if not (problem.panel or tiling.pack_wei or isinstance(tiling.tile, Dot)):
        # Read in place, each row of a block takes up whole sets of L1, and perhaps a TLB entry.
        stride = abs(problem.wei_strides[1])
        footprint = max(width * b, gcd(stride, PAGE), min(stride, PAGE) * caches.l1 / (caches.tlb * PAGE))
        block, block_run = kc * footprint, width * b

    total = traffic(n * k * wei, wei_run, everything)
    total += blocks.keep * traffic(n * k * b, 4 * LINE, everything)
    between_rows = nc * k * b + mc * (k * src + nc * out)
    total += (row_blocks - 1) * (
        traffic(n * k * b, inf, between_rows) if blocks.keep else traffic(n * k * wei, wei_run, between_rows)
    )
    total += (ceil_div(m, mr) - row_blocks) * traffic(n * k * b, block_run, block + mr * kc * a)

    between_strips = mc * ko * a + ko * width * wei + mc * width * 4
    total += column_blocks * traffic(m * k * src, (ko if tiling.pack_src else kc) * src, everything)
    if tiling.pack_src:
        total += (strips + column_blocks) * traffic(m * k * a, mr * kc * a, between_strips)
    else:
        total += (strips - column_blocks) * traffic(m * k * a, kc * a, between_strips)
        for tile, count in ((tiling.tile, n // width), (tiling.tail, 1)):
            if (
                isinstance(tile, Tile)
                and (tile.rows + 1) * gcd(problem.src_stride, PAGE) >= PAGE * caches.ways
            ):
                # The tile's rows share their sets with each other and the weights, and are evicted mid-line.
                total += count * m * k * 0.02 * tile.rows * costs.l2[1]

    outer = ceil_div(k, ko)
    total += traffic(m * n * out, (nc if mc <= STREAMS or n <= 2 * width else width) * out, everything)
    total += outer * (ceil_div(ko, kc) - 1) * traffic(m * n * 4, inf, mc * (width * 4 + kc * a) + block)
    return total + min(outer, 2 * outer - 2) * traffic(m * n * 4, inf, nc * (mc * 4 + ko * wei))
