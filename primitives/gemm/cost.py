"""The cost model: pipeline cycles, plus each operand's misses at the distance at which it is reused.

It ranks candidates; it does not predict time. The fitted constants below come from metering on the X60 model.
"""

from math import gcd, inf
from typing import NamedTuple

from brgemm.integers import ceil_div
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.formats import FORMATS
from brgemm.isa.targets import LINE, PAGE, STREAMS, Miss, Target
from brgemm.kernels.micro.block_products import BlockSums
from brgemm.kernels.micro.dot import Dot
from brgemm.kernels.micro.integer_products import WordDots
from brgemm.kernels.micro.matrix_product import MatrixProduct
from brgemm.kernels.micro.nest import SUM_BYTES
from brgemm.primitives.gemm.blocks import Blocks, Part
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.tiles import Shape, Tiling
from brgemm.primitives.weights.layout import Columns, Panels

# Pages fall unevenly on a cache's sets, so misses begin well before it is full, and are not total just after.
FIRST_MISSES, ALL_MISSES = 0.6, 1.3  # bytes since the last use, over the cache's size
# The share of a dot tile's multiply-adds that its loads do not hide. It is not pipelined, nor aligned.
DOT_EXPOSED_IN_ORDER, DOT_EXPOSED_OUT_OF_ORDER = 0.6, 0.4
ROW_ISSUE = 1.7  # multiply-add times for each row and step of a narrow tile: a scalar load goes with each
PACK_SRC_LOADS = 3  # a vector's load, its store and the loop round them, in load times
GATHER_LOADS = 2  # the same for a plain copy
STREAM_DOUBT = 0.3  # the chance that a prefetcher loses more streams than it is known to follow
ACROSS_CALL = 0.5  # of the work for a strip, since several groups share one
CONFLICT_MISSES = 0.02  # for each element of src and row of the tile, when the rows evict each other
SHORT_RUN = 4 * LINE  # of writes to staged weights
# Threads miss in bursts, so a call takes longer than either they or the bus would alone. 1 is their sum.
OVERLAP = 3


class Cost(NamedTuple):
    """Of one part of one product."""

    cycles: float  # of the thread, with the bus to itself
    memory_lines: float  # that it brings over the bus


class _Distance(NamedTuple):
    """The bytes that pass between two uses of a line, by who else reads them."""

    src: float = 0
    weights: float = 0
    own: float = 0


def cost(problem: Problem, target: Target, tiling: Tiling, blocks: Blocks, part: Part) -> Cost:
    return _Model(problem, target, tiling, blocks, part).total()


def call_cycles(target: Target, each: Cost, *, parts: float, threads: int) -> float:
    """Of a call in which each of `threads` computes that many `parts`."""
    busy = parts * each.cycles
    bus = parts * threads * each.memory_lines * target.costs.bus
    return (busy**OVERLAP + bus**OVERLAP) ** (1 / OVERLAP) if threads > 1 else busy


class _Model:
    def __init__(self, problem: Problem, target: Target, tiling: Tiling, blocks: Blocks, part: Part) -> None:
        m, n = part.rows, part.columns
        self.part = part
        self.memory_lines = 0.0
        self.problem = problem
        self.tiling = tiling
        self.blocks = blocks
        self.isa = target.isa
        self.costs = target.costs
        self.caches = target.caches
        self.m, self.n, self.k = m, n, problem.depth
        self.block_rows, self.block_columns = min(m, blocks.rows), min(n, blocks.columns)
        self.row_blocks, self.column_blocks = ceil_div(m, blocks.rows), ceil_div(n, blocks.columns)
        self.outer_blocks = ceil_div(self.k, blocks.outer_steps)
        self.inner_blocks = ceil_div(blocks.outer_steps, blocks.inner_steps)  # in an outer one
        self.strips = ceil_div(n, tiling.width)
        self.stagings = 1 if blocks.keep_staged else self.row_blocks  # of each weight, if they are staged

        # Bytes an element: where the caller keeps them, and then where the kernel reads them.
        format = FORMATS[problem.format]
        operand_size = ELEMENTS[tiling.operand].size
        self.src_size = float(ELEMENTS[problem.src].size)
        self.wei_size = format.size
        self.out_size = ELEMENTS[problem.out].size
        self.a_size = tiling.a_size(problem.src)
        if tiling.round_src:  # that is done before, and once
            self.src_size = self.a_size
        self.b_size = operand_size if tiling.pack_weights else self.wei_size
        self.decode = 0 if problem.format == tiling.operand else format.operations * self.costs.fma

        kept = self.block_columns * self.k * self.b_size if blocks.keep_staged else 0
        self.between_calls = _Distance(
            src=part.products * m * self.k * self.src_size,
            weights=part.products * n * self.k * self.wei_size,
            own=part.products * m * n * self.out_size + kept,
        )

    def total(self) -> Cost:
        pipeline = self._driver() + self._kernels() + self._packing()
        misses = self._weights_misses() + self._src_misses() + self._conflict_misses() + self._output_misses()
        return Cost(pipeline + misses, self.memory_lines)

    def _driver(self) -> float:
        strips = (
            (self.column_blocks + bool(self.tiling.tail)) * ACROSS_CALL if self.blocks.across else self.strips
        )
        return self.row_blocks * strips * self.outer_blocks * self.inner_blocks * self.costs.strip

    def _kernels(self) -> float:
        whole, rest = divmod(self.n, self.tiling.width)
        total = whole * self._strip(self.tiling.tile)
        return total + self._strip(self.tiling.tail) if rest and self.tiling.tail else total

    def _strip(self, shape: Shape) -> float:
        groups = ceil_div(self.m, shape.rows)
        return groups * self._group(shape, self.m / groups)

    def _group(self, shape: Shape, rows: float) -> float:
        """One tile, over all of IC."""
        costs = self.costs
        if isinstance(shape, Dot):
            exposed = DOT_EXPOSED_IN_ORDER if self.isa.in_order else DOT_EXPOSED_OUT_OF_ORDER
            sums = rows * shape.columns
            # Where rows are whole lines apart, the kernel aligns one factor.
            unaligned = rows + shape.columns if self.k * self.wei_size % LINE else rows
            arithmetic = sums * costs.fma
            loads = (rows + shape.columns) * costs.load + unaligned * costs.unaligned
            step = max(shape.lmul * (max(arithmetic, loads) + arithmetic * exposed), costs.latency)
            return ceil_div(self.k, shape.lmul * self.isa.lanes) * step + sums * costs.reduce + costs.tile
        registers = shape.vectors * shape.lmul
        arithmetic = registers * (rows * costs.fma + (0 if self.tiling.pack_weights else self.decode))
        step = max(arithmetic, registers * costs.load, costs.latency, rows * costs.fma * ROW_ISSUE)
        if isinstance(shape.product, WordDots):
            step /= shape.product.depth
        if isinstance(shape.product, BlockSums):
            step = registers * costs.fma * shape.product.step_cost(self.isa, rows)
        if isinstance(shape.product, MatrixProduct):
            step = shape.product.step_cost(self.isa, costs, rows)
        load_and_store_sums = 2 * rows * registers * costs.load + costs.tile
        return self.k * step + self.outer_blocks * self.inner_blocks * load_and_store_sums

    def _packing(self) -> float:
        costs = self.costs
        stage = self.tiling.pack_weights
        total = 0.0
        if self.tiling.pack_src:
            loads = PACK_SRC_LOADS + (GATHER_LOADS if self.tiling.gather_src else 0)
            total += self.column_blocks * self.m * self.k / self.isa.lanes * loads * costs.load
        if stage:
            each = (costs.transpose if stage.transposed else 2 * costs.load) + self.decode
            total += self.stagings * self.n * self.k / self.isa.lanes * each
        return total / SUM_BYTES if self.tiling.suits_unit else total  # each lane moves a word of bytes

    def _fetch(self, size: float, *, run: float, since: _Distance, readers: int = 1) -> float:
        """The cycles to read `size` bytes in contiguous runs of `run`. Also counts the lines from memory.

        Of `readers` neighbours that read the same bytes, only the first goes to memory.
        """
        part = self.part
        lines = size / min(run, LINE)
        jumps = size / run

        def price(miss: Miss) -> float:
            return (lines - jumps) * miss.streamed + jumps * (miss.scattered + self.costs.tlb / 2)

        def missing(distance: float, cache: int) -> float:
            return min(1, max(0, (distance / cache - FIRST_MISSES) / (ALL_MISSES - FIRST_MISSES)))

        in_l2 = part.neighbours * (since.src / part.same_src + since.weights / part.same_weights + since.own)
        from_memory = missing(in_l2, self.caches.l2) / readers
        from_l2 = max(0, missing(sum(since), self.caches.l1) - from_memory)
        self.memory_lines += from_memory * lines
        return from_l2 * price(self.costs.l2) + from_memory * price(self.costs.memory)

    def _distance(self, *, a: float = 0, b: float = 0, own: float = 0) -> _Distance:
        """`a` and `b` are src and weights as the kernel reads them. A packed copy is the thread's own."""
        packed_a = a if self.tiling.pack_src else 0
        staged_b = b if self.tiling.pack_weights else 0
        return _Distance(src=a - packed_a, weights=b - staged_b, own=own + packed_a + staged_b)

    def _weights_run(self) -> float:
        """The contiguous bytes in which weights are first read."""
        blocks = self.blocks
        width = self.tiling.width
        if isinstance(self.tiling.layout, Panels):
            return blocks.outer_steps * width * self.wei_size
        if isinstance(self.tiling.layout, Columns):
            return (self.block_columns if blocks.outer_steps <= STREAMS else width) * self.wei_size
        return blocks.inner_steps * self.wei_size if blocks.inner_steps < self.k else inf

    def _inner_block(self) -> tuple[float, float]:
        """The room that an inner block of weights takes in L1, and its contiguous runs."""
        layout = self.tiling.layout
        row = self.tiling.width * self.b_size
        if not isinstance(layout, Columns) or self.tiling.pack_weights:
            return self.blocks.inner_steps * row, inf
        # Read in place, each row of a block takes up whole sets of L1, and perhaps a TLB entry.
        stride = abs(layout.stride)
        tlb_share = min(stride, PAGE) * self.caches.l1 / (self.caches.tlb * PAGE)
        return self.blocks.inner_steps * max(row, gcd(stride, PAGE), tlb_share), row

    def _weights_misses(self) -> float:
        stored, as_read = self.n * self.k * self.wei_size, self.n * self.k * self.b_size
        run = self._weights_run()
        height = self.tiling.tile.rows
        readers = self.part.same_weights
        first_pass = self._fetch(stored, run=run, since=self.between_calls, readers=readers)

        between_row_blocks = self._distance(
            a=self.block_rows * self.k * self.src_size,
            b=self.block_columns * self.k * self.b_size,
            own=self.block_rows * self.block_columns * self.out_size,
        )
        again = self.row_blocks - 1
        if self.blocks.keep_staged:
            first_pass += self._fetch(as_read, run=SHORT_RUN, since=self.between_calls)
            later_passes = self._fetch(again * as_read, run=inf, since=between_row_blocks)
        else:
            later_passes = self._fetch(again * stored, run=run, since=between_row_blocks, readers=readers)

        room, block_run = self._inner_block()
        if self.tiling.pack_weights:  # a block that is too deep for L1 misses as it is written, too
            first_pass += self._fetch(self.stagings * as_read, run=LINE, since=self._distance(b=room))
        between_groups = self._distance(a=height * self.blocks.inner_steps * self.a_size, b=room)
        later_groups = ceil_div(self.m, height) - self.row_blocks
        return (
            first_pass
            + later_passes
            + self._fetch(later_groups * as_read, run=block_run, since=between_groups)
        )

    def _run_in_place(self) -> float:
        """The mean run of src when a kernel reads its rows side by side, and maybe a stream of weights."""
        run = self.blocks.inner_steps * self.src_size
        weights_stay = self.n * self.k * self.b_size <= self.caches.l1 * FIRST_MISSES
        if self.tiling.tile.rows + (not weights_stay) <= self.costs.sure_streams or run <= LINE:
            return run
        return 1 / (STREAM_DOUBT / LINE + (1 - STREAM_DOUBT) / run)

    def _src_misses(self) -> float:
        outer, inner = self.blocks.outer_steps, self.blocks.inner_steps
        width = self.tiling.width
        elements = self.m * self.k
        packed = self.tiling.pack_src
        first_reads = self._fetch(
            self.column_blocks * elements * self.src_size,
            run=outer * self.src_size if packed else self._run_in_place(),
            since=self.between_calls,
            readers=self.part.same_src,
        )
        between_strips = self._distance(
            a=self.block_rows * outer * self.a_size, own=self.block_rows * width * SUM_BYTES
        )
        between_strips = between_strips._replace(weights=outer * width * self.wei_size)
        run = inner * self.a_size * self.tiling.tile.rows if packed else self._run_in_place()
        # Packed src is also written once for each block of columns. In place, the first read serves a strip.
        passes = self.strips + self.column_blocks if packed else self.strips - self.column_blocks
        readers = 1 if packed else self.part.same_src
        return first_reads + self._fetch(
            passes * elements * self.a_size, run=run, since=between_strips, readers=readers
        )

    def _conflict_misses(self) -> float:
        """Rows of src that share their L1 sets with each other and the weights are evicted in mid-line."""
        if self.tiling.pack_src or self.tiling.round_src:
            return 0
        total = 0.0
        alignment = gcd(self.problem.src_stride, PAGE)
        for shape, strips in ((self.tiling.tile, self.n // self.tiling.width), (self.tiling.tail, 1)):
            if (
                shape
                and not isinstance(shape, Dot)
                and (shape.rows + 1) * alignment >= PAGE * self.caches.ways
            ):
                total += strips * self.m * self.k * CONFLICT_MISSES * shape.rows * self.costs.l2.scattered
        return total

    def _output_misses(self) -> float:
        width = self.tiling.width
        rows = self.block_rows
        blocks = self.blocks
        streamed = rows <= STREAMS or self.n <= 2 * width
        run = (self.block_columns if streamed else width) * self.out_size
        output = self._fetch(self.m * self.n * self.out_size, run=run, since=self.between_calls)

        sums = self.m * self.n * SUM_BYTES
        inner_passes = self.outer_blocks * (self.inner_blocks - 1)
        between_inner = self._distance(
            a=rows * blocks.inner_steps * self.a_size, b=self._inner_block()[0], own=rows * width * SUM_BYTES
        )
        outer_passes = self.outer_blocks if self.outer_blocks > 1 else 0
        between_outer = self._distance(
            a=rows * blocks.outer_steps * self.a_size, own=self.block_columns * rows * SUM_BYTES
        )
        between_outer = between_outer._replace(
            weights=self.block_columns * blocks.outer_steps * self.wei_size
        )
        return (
            output
            + self._fetch(inner_passes * sums, run=inf, since=between_inner)
            + self._fetch(outer_passes * sums, run=inf, since=between_outer)
        )
