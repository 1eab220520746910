"""The plan of a depthwise convolution, or of any whose lanes run across groups."""

import math

from brgemm.integers import ceil_div, round_up
from brgemm.isa.elements import ELEMENTS, FLOAT
from brgemm.isa.targets import LINE, Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.depthwise import DepthwiseDriver, Parameters
from brgemm.kernels.micro.depthwise import MOST_ROWS, SLIDE_TAPS, DepthwiseTile, columns, slide_table
from brgemm.kernels.micro.strips import heights
from brgemm.kernels.moves.stage import Stage
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import Loader
from brgemm.primitives.common.strips import TileChoice
from brgemm.primitives.convolution.blocks import L1_SHARE, BlockPlan, Blocks, Split, best_blocks
from brgemm.primitives.convolution.checks import Problem

CROWDED = 4  # cache lines. Pixels that are a multiple of this apart fall into few sets
ROOM_SHARE = 2 / 3  # of the usual room for scratch: as many bytes of src and out pass through L2 meanwhile
MOVES = 8  # loads and stores of a vector, on its way into the tile and out of it
PIXEL_LOADS = 6  # that take as long as a copy's start on a new pixel


def _pitch(size: int) -> int:
    """For pixels of `size` bytes. A gap breaks a stream, so only those that crowd a few sets get one."""
    lines = ceil_div(size, LINE)
    return size if lines % CROWDED else (lines + 1) * LINE


class DepthwiseBlocks(Blocks):
    """A strip is one vector of groups. The staged pixels have one plane, with all of a piece's strips."""

    def __init__(self, problem: Problem, target: Target, threads: int, split: Split) -> None:
        super().__init__(problem, target, threads, split, columns(target.isa))
        self.room *= ROOM_SHARE
        self.groups = self.strips * columns(target.isa)
        self.run = self.pixel_channels = _pitch(self.groups * problem.operand_size) // problem.operand_size
        self.staged_channels = self.run * problem.in_channels
        self.span = self.groups * problem.out_channels
        self.ld_sums = _pitch(self.groups * FLOAT)
        self.sums_bytes = self.pixels * self.ld_sums if problem.out_channels > 1 else 0
        self.overwrites = problem.out_channels == 1 and problem.operand_size == FLOAT
        self.done_bytes = 0 if self.overwrites else self.pixels * self.ld_done

    @property
    def ld_done(self) -> int:
        return _pitch(self.span * FLOAT)

    def piece_cycles(self, lines: float, pixels: float, strips: float) -> float:
        problem = self.problem
        costs = self.target.costs
        lanes = self.target.isa.lanes
        groups = strips * columns(self.target.isa)
        inputs, outputs = groups * problem.in_channels, groups * problem.out_channels
        tiles = math.ceil(pixels / MOST_ROWS)
        longest = min(SLIDE_TAPS[0], problem.width.slide.kernel)
        slides = problem.in_channels * problem.taps / longest
        # A slide loads its weights, and as many pixels besides those of its outputs.
        line = (slides * (pixels + tiles * 2 * longest) + MOVES * pixels) * costs.load
        calls = min(lines * 2, tiles if tiles < 4 else lines * 2) / 3  # each is a part of `costs.strip`
        overhead = (lines * tiles * costs.tile + calls * costs.strip) / columns(self.target.isa)
        multiplying = outputs * (lines * line / lanes + overhead)

        copy = 2 * costs.load + (0 if problem.src_last and problem.in_channels == 1 else costs.transpose)
        staging = self.staged_pixels * (inputs * copy / lanes + PIXEL_LOADS * costs.load)
        whole = self.channel_parts == 1
        jumps = self.jumps(
            self.height.positions, self.width.positions, inputs, last=problem.src_last, whole=whole
        ) + self.jumps(lines, pixels, outputs, last=problem.out_last, whole=whole)
        finishing = lines * (costs.tile * 2 + pixels * PIXEL_LOADS * costs.load)
        starts = (1 + problem.in_channels + problem.out_channels) * costs.strip
        misses = self._misses(inputs, sums=lines * pixels * outputs * FLOAT)
        return multiplying + staging + finishing + jumps + misses + starts

    def _misses(self, inputs: float, sums: float) -> float:
        """Their cycles, in L1. Copies go through scratch in order, and tiles take a line of each pixel."""
        problem = self.problem
        miss = self.target.costs.l2
        l1 = self.target.caches.l1
        src = self.staged_pixels * inputs * ELEMENTS[problem.src].size
        missing = min(1, max(0, (self.bytes + src) / l1 - L1_SHARE))
        # Each channel of a group is a pass of its own.
        in_order = self.staged_bytes + src * (problem.in_channels - 1) + sums * problem.out_channels
        scattered = self.staged_bytes * problem.out_channels + (0 if self.overwrites else sums)
        if problem.height.slide.kernel * self.width.positions * LINE > l1 * L1_SHARE / 2:
            # A pitch may use half of the sets, and then one line of outputs evicts the next one's pixels.
            scattered += self.staged_bytes
        return ((src + missing * in_order) * miss.streamed + missing * scattered * miss.scattered) / LINE


class DepthwisePlan(BlockPlan[DepthwiseBlocks]):
    driver = DepthwiseDriver()

    def __init__(self, problem: Problem, options: Options, cpus: int) -> None:
        isa = options.target.isa
        costs = options.target.costs
        terms = problem.taps * problem.in_channels
        self.padded_groups = round_up(problem.groups, columns(isa))
        vectors = problem.outputs // problem.groups * self.padded_groups / isa.lanes
        super().__init__(problem, options, cpus, cycles=vectors * (terms * costs.fma + MOVES * costs.load))
        tiles = {rows: DepthwiseTile(rows, problem.packing.type) for rows in heights(self.widths, MOST_ROWS)}
        self.tiles = TileChoice(columns(isa), tiles, {})
        short = options.target.tuning.unroll
        long = options.target.panel
        self.stage = Stage(problem.src, short if self.blocks.groups < long else long)
        self.channel_bytes = self.plane_bytes
        self.plane_bytes = self.stage.run * problem.operand_size  # so its runs follow each other

    def _blocks(self, threads: int) -> DepthwiseBlocks:
        problem, target = self.problem, self.target
        strips = ceil_div(problem.groups, columns(target.isa))
        parts = {1, min(strips, threads), *(ceil_div(strips, count) for count in (1, 2, 4, 8, 16, 32))}
        return best_blocks(
            problem, target, threads, parts, lambda x, split: DepthwiseBlocks(x, target, threads, split)
        )

    @property
    def _by_name(self) -> dict[str, Routine]:
        return {**super()._by_name, "stage": self.stage}

    @property
    def details(self) -> dict[str, str]:
        return {"tile": f"{self.tiles}, with vectors across the groups", **super().details}

    def parameters(self, load: Loader) -> bytes:
        problem, blocks = self.problem, self.blocks
        kernel, stride = problem.width.slide.kernel, problem.width.slide.stride
        weight_bytes = self.tiles.width * problem.operand_size
        slides = [
            (
                taps,
                channel * self.channel_bytes + line * self.line_bytes + pixel * self.pixel_bytes,
                ((i * kernel + j) * problem.in_channels + channel) * weight_bytes,
            )
            for channel in range(problem.in_channels)
            for i, line in enumerate(blocks.height.tap_offsets)
            for j, pixel in enumerate(blocks.width.tap_offsets)
            if (taps := self._taps_from(j))
        ]
        own = Parameters.pack(
            padded_groups=self.padded_groups,
            filter_bytes=problem.taps * problem.in_channels * problem.operand_size,
            ldb=stride * problem.in_channels * weight_bytes,
            ld_sums=blocks.ld_sums,
            channel_bytes=self.channel_bytes,
            overwrites=blocks.overwrites,
        )
        return super().parameters(load) + own + slide_table(slides)

    def _taps_from(self, tap: int) -> int:
        """Of the slide that starts at this tap of the kernel's line, or 0 if none does.

        That follows from the kernel alone, and so does the order of each sum's terms.
        """
        slide = self.problem.width.slide
        left = range(tap % slide.stride, slide.kernel, slide.stride)
        while tap in left:
            taps = max(x for x in SLIDE_TAPS if x <= (len(left) if slide.dilation == 1 else 1))
            if left[0] == tap:
                return taps
            left = left[taps:]
        return 0
