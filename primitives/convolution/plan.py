"""The plan of a dense convolution: how the sums are ordered, and what each way of cutting it costs."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from brgemm.integers import ceil_div, round_up
from brgemm.isa.elements import FLOAT
from brgemm.isa.targets import LINE, Target
from brgemm.kernels.drivers.convolution import ConvolutionDriver, Parameters
from brgemm.kernels.micro.integer_products import WordDots
from brgemm.kernels.micro.nest import TileShape
from brgemm.kernels.micro.strips import heights
from brgemm.kernels.micro.tile import Hop
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import Loader
from brgemm.primitives.common.strips import INNER_SLACK, TileChoice, l1_steps, whole_tile
from brgemm.primitives.convolution.blocks import BlockPlan, Blocks, Split, best_blocks
from brgemm.primitives.convolution.checks import Problem

SHORTEST_PRODUCT = 32  # steps that repay starting the tile's loop
COLD_SHARE = 0.25  # of scratch, that other layers' data has pushed out of L2
PACE = 4  # steps between prefetches of the next weights
WIDEST_SPAN = 256  # output channels, which repay starting a stream in out


def dense_tile(target: Target, operand: str) -> TileShape:
    tile = whole_tile(target, operand)
    if operand != "int16" or not target.isa.backend.dots_pairs:
        return tile
    pairs = WordDots(operand, "int16x2", operand)
    return replace(
        tile, rows=min(tile.rows, pairs.most_rows(target.isa, tile.vectors, tile.lmul)), product=pairs
    )


@dataclass(frozen=True)
class Order:
    """The order of each sum's terms. It follows from the weights and the target alone."""

    taps: int
    depth: int
    inner_steps: int
    inner_taps: int
    pixel_channels: int  # that lie together in a staged pixel
    by_lines: bool  # each product is a whole line of the kernel, whose staged pixels follow each other

    @classmethod
    def of(cls, problem: Problem, target: Target) -> "Order":
        packing = problem.packing
        slide = problem.width.slide
        run = packing.together if packing.for_unit else target.tuning.unroll
        channels = round_up(problem.in_channels, packing.together)
        by_lines = channels <= run and slide.dilation == 1 and (slide.stride == 1 or not packing.for_unit)
        line = slide.kernel if by_lines else 1
        taps, depth = problem.taps // line, channels * line
        steps = l1_steps(target) * target.panel * FLOAT // (packing.strip * problem.operand_size)
        # Taps along a line read nearly the same pixels, so an inner block prefers more taps to more channels.
        wanted = max(steps // (slide.kernel // line), SHORTEST_PRODUCT)
        inner_steps = min(depth, round_up(ceil_div(depth, ceil_div(depth, wanted)), run))
        inner_taps = ceil_div(taps, ceil_div(taps, max(1, int(steps * INNER_SLACK) // inner_steps)))
        return cls(taps, depth, inner_steps, inner_taps, min(channels, run), by_lines)

    @property
    def passes(self) -> int:
        return ceil_div(self.depth, self.inner_steps) * ceil_div(self.taps, self.inner_taps)


class DenseBlocks(Blocks):
    def __init__(self, problem: Problem, target: Target, threads: int, split: Split, order: Order) -> None:
        super().__init__(problem, target, threads, split, target.panel)
        self.order = order
        self.run = target.tuning.unroll
        self.pixel_channels = order.pixel_channels
        self.columns = min(problem.out_channels, target.panel)
        # A strip alone would write a line or two of each pixel, and wait for memory each time.
        gathers = problem.out_last and self.strips > 1
        spans = ceil_div(self.strips * target.panel, WIDEST_SPAN) if gathers else self.strips
        self.span = ceil_div(self.strips, spans) * target.panel if self.strips > 1 else self.columns
        self.done_bytes = self.pixels * self.ld_done if self.span > target.panel else 0
        self.sums_bytes = 0 if self.done_bytes and order.passes == 1 else self.pixels * self.columns * FLOAT

        self.outer_steps = order.depth
        self.staged_channels = (
            order.pixel_channels if order.by_lines else round_up(order.depth, self.pixel_channels)
        )
        if not order.by_lines and order.inner_steps < order.depth and self.bytes > self.room:
            self.sums_bytes *= self.strips
            inner_bytes = self.staged_pixels * order.inner_steps * problem.operand_size
            left = int(self.room - self.sums_bytes - self.done_bytes)
            most = max(1, left // inner_bytes) * order.inner_steps
            self.outer_steps = round_up(ceil_div(order.depth, ceil_div(order.depth, most)), order.inner_steps)
            self.staged_channels = self.outer_steps

    def piece_cycles(self, lines: float, pixels: float, strips: float) -> float:
        problem = self.problem
        costs = self.target.costs
        order = self.order
        lanes = self.target.isa.lanes
        groups = math.ceil(pixels / self.target.tuning.rows)
        registers = ceil_div(self.columns, lanes)
        steps = order.taps * order.depth
        group_step = max(pixels / groups * registers * costs.fma, registers * costs.load, costs.latency)
        tile = steps * group_step + order.passes * (costs.tile + 2 * pixels / groups * registers * costs.load)
        strip_bytes = steps * self.columns * problem.operand_size
        weights = strip_bytes / LINE * max(costs.memory.streamed, costs.bus * self.threads)
        spills = 0.0
        if problem.out_last:  # small blocks may keep everything in L1
            spills = self.spills(strips, resident=self.strips * strip_bytes)
            weights = weights if spills or self.channel_parts > 1 else costs.strip
        strip = lines * groups * tile + weights + order.passes * costs.strip

        copy = 4 * costs.load + (0 if problem.src_last else costs.transpose)
        staging = self.staged_pixels * problem.in_channels * copy / lanes
        outer_blocks = ceil_div(order.depth, self.outer_steps)
        spans = math.ceil(strips * self.columns / self.span)
        whole_inputs = outer_blocks == problem.groups == 1
        whole_outputs = spans == self.channel_parts == problem.groups == 1
        src = self.jumps(lines, pixels, problem.in_channels, last=problem.src_last, whole=whole_inputs)
        out = self.jumps(lines, pixels, strips * self.columns, last=problem.out_last, whole=whole_outputs)
        jumps = src * (outer_blocks if problem.src_last else 1) + out * (spans if problem.out_last else 1)
        return strips * strip + staging + jumps + spills

    def cycles(self) -> float:
        """With the first piece's scattered misses on `done`."""
        return super().cycles() + self.done_bytes / LINE * self.target.costs.memory.scattered * COLD_SHARE


class ConvolutionPlan(BlockPlan[Blocks]):
    driver = ConvolutionDriver()

    def __init__(self, problem: Problem, options: Options, cpus: int) -> None:
        target = options.target
        self.order = Order.of(problem, target)
        useful_lanes = min(problem.out_channels, target.isa.lanes)
        super().__init__(
            problem, options, cpus, cycles=problem.multiply_adds * target.costs.fma / useful_lanes
        )
        whole = dense_tile(target, problem.packing.type)
        pace = PACE if target.tuning.prefetch and problem.operand_size == FLOAT else 0
        self.tiles = TileChoice.of(
            target.isa, whole, [problem.out_channels], partial(heights, self.widths), prefetch=pace
        )
        # Each row of a tile is then a stream of its own, which the prefetcher must be able to follow.
        # Staging writes a stream for each plane, so with many planes it would be worse.
        streams = max(target.costs.sure_streams, problem.in_channels // target.tuning.unroll // 2 + 1)
        self.in_place = problem.is_matrix and problem.src == "float32" and whole.rows < streams

    def _blocks(self, threads: int) -> Blocks:
        problem, target = self.problem, self.target
        strips = ceil_div(problem.out_channels, problem.packing.strip)
        parts = {min(strips, x) for x in (1, 2, 4, 8, threads, strips) if x <= max(4, 2 * threads)}
        return best_blocks(problem, target, threads, parts, partial(self._cut, threads))

    def _cut(self, threads: int, problem: Problem, split: Split) -> Blocks:
        return DenseBlocks(problem, self.target, threads, split, self.order)

    @property
    def _checkpoints(self) -> int:
        return self.blocks.strips * ceil_div(self.order.depth, self.blocks.outer_steps)

    @property
    def details(self) -> dict[str, str]:
        order = self.order
        batch = f"{order.taps} taps by {order.inner_taps}, {order.depth} steps by {order.inner_steps}"
        staged = {"staged": "nothing: src is read in place"} if self.in_place else {}
        return {"tile": str(self.tiles), "batch": batch, **super().details, **staged}

    def parameters(self, load: Loader) -> bytes:
        problem, order, blocks = self.problem, self.order, self.blocks
        own = Parameters.pack(
            taps=order.taps,
            depth=order.depth,
            outer_steps=blocks.outer_steps,
            inner_steps=order.inner_steps,
            inner_taps=order.inner_taps,
            together=problem.packing.together,
            stored_columns=problem.packing.stored_columns,
            a_run=blocks.run * problem.operand_size if order.by_lines or self.in_place else self.plane_bytes,
            in_place=self.in_place,
            sums_bytes=blocks.pixels * FLOAT if blocks.outer_steps < order.depth else 0,
            sweeps=blocks.sweeps,
            span=max(blocks.span, self.tiles.width),
        )
        return super().parameters(load) + own + self._tables()

    def _tables(self) -> bytes:
        """Those that follow the parameters."""
        problem = self.problem
        order = self.order
        panel = self.tiles.width
        lines = self.blocks.height.tap_offsets
        pixels = [0] if order.by_lines else self.blocks.width.tap_offsets
        offsets = [i * self.line_bytes + j * self.pixel_bytes for i in lines for j in pixels]
        hops = (
            Hop.pack(a=following - offset, b=order.depth * width * problem.operand_size)
            for width in (panel, round_up(problem.out_channels % panel, problem.packing.stored_columns))
            for offset, following in itertools.pairwise([*offsets, 0])
        )
        return np.array(offsets, np.int64).tobytes() + b"".join(hops)
