"""The plan of a dense convolution on a matrix unit. Its driver is the usual one."""

import math
from dataclasses import replace

from brgemm.integers import ceil_div, round_up
from brgemm.isa.elements import FLOAT
from brgemm.isa.matrix_unit import PANEL_BLOCKS
from brgemm.isa.targets import LINE, MAX_ROWS, Target
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.matrix_product import MatrixProduct, matrix_tile
from brgemm.kernels.micro.strips import heights
from brgemm.kernels.micro.tile import Tile
from brgemm.kernels.moves.stage import StageBytes
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.strips import TileChoice
from brgemm.primitives.convolution.blocks import BlockPlan, Blocks, Split
from brgemm.primitives.convolution.checks import Problem
from brgemm.primitives.convolution.plan import WIDEST_SPAN, ConvolutionPlan, Order
from brgemm.runtime import matrix_unit
from brgemm.runtime.job import Work

# Cycles on the X60 model: between two products, for each row of sums, and in the driver.
HOP, STORE_ROW, FINISH_ROW, STRIP, PIECE = 30, 18, 12, 900, 1200
OUTPUT = 2  # cycles that an output takes besides its products, in the tile and in the epilogue
FIRST_MISSES, ALL_MISSES = 0.5, 1.2  # of L1's size


class UnitBlocks(Blocks):
    """The products are so quick that all else shows, and most of all L1's misses."""

    def __init__(
        self, problem: Problem, target: Target, threads: int, split: Split, order: Order, span: int
    ) -> None:
        width = problem.packing.strip
        super().__init__(problem, target, threads, split, width)
        self.order = order
        self.pace = 1.0  # of the mean thread, over that of one with the unit
        if (unit := target.confirmed_unit) and 0 < unit.threads < self.threads:
            # Each of the others takes a piece, and must not be the last to end.
            spare = min(self.threads - unit.threads, max(0, self.pieces - unit.threads * unit.slowdown))
            self.threads = unit.threads + spare
            self.pace = (unit.threads + spare / unit.slowdown) / self.threads
        self.run = self.pixel_channels = order.pixel_channels
        self.outer_steps = order.depth
        self.staged_channels = self.run if order.by_lines else order.depth
        self.span = ceil_div(self.strips, ceil_div(self.strips * width, span)) * width
        self.sweeps = self.height.block == order.passes == 1 and problem.out_channels % width == 0
        self.done_bytes = self.pixels * self.ld_done if self.span > width else 0
        self.sums_bytes = 0 if self.done_bytes and order.passes == 1 else self.pixels * width * FLOAT

    def piece_cycles(self, lines: float, pixels: float, strips: float) -> float:
        problem = self.problem
        costs = self.target.costs
        order = self.order
        width = problem.packing.strip
        groups, blocks = math.ceil(pixels / MAX_ROWS), math.ceil(pixels * PANEL_BLOCKS / width)
        run = blocks * PANEL_BLOCKS + (blocks + groups * PANEL_BLOCKS) * costs.load
        products = order.taps * (order.depth / self.run * run + groups * HOP)
        sums = order.passes * groups * costs.tile + (2 * order.passes - 1) * pixels * STORE_ROW
        strip_bytes = order.taps * order.depth * width
        spans = math.ceil(strips * width / self.span)
        pipeline = (
            strips * lines * (products + sums) + (spans if self.sweeps else strips * order.passes) * STRIP
        )
        pipeline += spans * lines * pixels * FINISH_ROW + self.staged_bytes / 2 + PIECE

        def missing(size: float) -> float:
            return min(1, max(0, (size / self.target.caches.l1 - FIRST_MISSES) / (ALL_MISSES - FIRST_MISSES)))

        whole = missing(self.bytes + self.strips * strip_bytes)
        weights = strips * strip_bytes * max(costs.memory.streamed, costs.bus * self.threads) * whole
        again = missing(self.staged_bytes + self.pixels * width * FLOAT + strip_bytes)
        staged = self.staged_bytes * (whole + strips * again) * costs.l2.scattered
        done = (
            missing(self.bytes + self.span // width * strip_bytes) * lines * pixels * strips * width * FLOAT
        )
        misses = (weights + staged + done * (costs.l2.scattered + costs.l2.streamed)) / LINE

        alone = problem.groups == 1
        src = self.jumps(lines, pixels, problem.in_channels, last=problem.src_last, whole=alone)
        alone &= spans == self.channel_parts == 1
        out = self.jumps(lines, pixels, strips * width, last=problem.out_last, whole=alone)
        return (pipeline + misses + src + out * (spans if problem.out_last else 1)) / self.pace


class UnitPlan(ConvolutionPlan):
    in_place = False

    def __init__(self, problem: Problem, options: Options, cpus: int) -> None:
        target = matrix_unit.confirmed(options.target)
        unit = target.matrix_unit
        assert unit
        self.order = Order.of(problem, target)
        tile = matrix_tile(unit, target.isa, problem.src, problem.packing.type)
        assert isinstance(tile.product, MatrixProduct)
        step = tile.product.step_cost(target.isa, target.costs, MAX_ROWS) / (MAX_ROWS * unit.panel)
        padding = round_up(problem.out_channels, unit.panel) / problem.out_channels
        products = problem.outputs * padding * self.order.taps * self.order.depth * step
        cycles = products + problem.outputs * OUTPUT
        unit = replace(unit, slowdown=math.ceil(1 + (unit.slowdown - 1) * products / cycles))
        target = replace(target, matrix_unit=unit)
        self.unit = target.confirmed_unit
        BlockPlan.__init__(self, problem, replace(options, target=target), cpus, cycles)
        needed = heights(self.widths, MAX_ROWS, fills=True)
        tiles = {rows: Tile(replace(tile, rows=rows)) for rows in needed}
        self.tiles = TileChoice(unit.panel, tiles, tiles, fills=True)

    def _cut(self, threads: int, problem: Problem, split: Split) -> Blocks:
        least = self.target.panel
        spans = {least, 2 * least, max(least, WIDEST_SPAN)} if problem.out_channels > least else {least}
        ways = (UnitBlocks(problem, self.target, threads, split, self.order, span) for span in sorted(spans))
        return min(ways, key=Blocks.cycles)

    @property
    def _by_name(self) -> dict[str, Routine]:
        return super()._by_name | {"stage": StageBytes(self.blocks.run)}

    @property
    def work(self) -> Work:
        return replace(super().work, matrix_unit=self.unit)

    @property
    def details(self) -> dict[str, str]:
        return super().details | ({"way": "matrix unit"} if self.unit and self.unit.threads else {})
