"""The plan of a depthwise convolution, or of any whose lanes run across groups."""

import math

from brgemm.integers import ceil_div, round_up
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.targets import LINE, Target
from brgemm.kernels.drivers.depthwise import DepthwiseDriver, Parameters
from brgemm.kernels.micro.depthwise import MOST_ROWS, SLIDE_TAPS, DepthwiseTile, columns, slide_table
from brgemm.kernels.micro.strips import heights
from brgemm.kernels.moves.stage import FLOAT
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import Loader
from brgemm.primitives.common.strips import TileChoice, odd_lines
from brgemm.primitives.convolution.blocks import BlockPlan, Blocks, Split, best_blocks
from brgemm.primitives.convolution.checks import Problem

MOVES = 8  # loads and stores of a vector, on its way into the tile and out of it


def plane_channels(target: Target, operand: str) -> int:
    """A staged pixel is a cache line, so that a tile reads one line after another."""
    return max(LINE // ELEMENTS[operand].size, columns(target.isa))


class DepthwiseBlocks(Blocks):
    """A strip is the groups of one plane."""

    def __init__(self, problem: Problem, target: Target, threads: int, split: Split) -> None:
        self.run = self.pixel_channels = plane_channels(target, problem.packing.type)
        super().__init__(problem, target, threads, split, self.run)
        groups = self.strips * self.run
        self.staged_channels = groups * problem.in_channels
        self.span = groups * problem.out_channels
        self.ld_sums = odd_lines(groups * FLOAT)
        self.sums_bytes = self.pixels * self.ld_sums if problem.out_channels > 1 else 0
        self.done_bytes = self.pixels * self.ld_done

    def piece_cycles(self, lines: float, pixels: float, strips: float) -> float:
        problem, costs, lanes = self.problem, self.target.costs, self.target.isa.lanes
        inputs, outputs = (strips * self.run * count for count in (problem.in_channels, problem.out_channels))
        tiles, longest = math.ceil(pixels / MOST_ROWS), SLIDE_TAPS[0]
        slides = problem.in_channels * problem.taps / longest
        # A slide loads its weights, and as many pixels besides those of its outputs.
        line = (slides * (pixels + tiles * 2 * longest) + MOVES * pixels) * costs.load
        calls = min(lines * 2, tiles if tiles < 4 else lines * 2) / 3  # each is a part of `costs.strip`
        overhead = (lines * tiles * costs.tile + calls * costs.strip) / columns(self.target.isa)
        multiplying = outputs * (lines * line / lanes + overhead)

        copy = 2 * costs.load + (0 if problem.src_last and problem.in_channels == 1 else costs.transpose)
        staging = self.staged_pixels * inputs * copy / lanes
        whole = self.channel_parts == 1
        jumps = self.jumps(
            self.height.positions, self.width.positions, inputs, last=problem.src_last, whole=whole
        ) + self.jumps(lines, pixels, outputs, last=problem.out_last, whole=whole)
        spills = self.spills(problem.out_channels, resident=0)
        return multiplying + staging + jumps + spills + 3 * costs.strip


class DepthwisePlan(BlockPlan[DepthwiseBlocks]):
    driver = DepthwiseDriver()

    def __init__(self, problem: Problem, options: Options, cpus: int) -> None:
        isa, costs, terms = options.target.isa, options.target.costs, problem.taps * problem.in_channels
        self.padded_groups = round_up(problem.groups, columns(isa))
        vectors = problem.outputs // problem.groups * self.padded_groups / isa.lanes
        super().__init__(problem, options, cpus, cycles=vectors * (terms * costs.fma + MOVES * costs.load))
        tiles = {rows: DepthwiseTile(rows, problem.packing.type) for rows in heights(self.widths, MOST_ROWS)}
        self.tiles = TileChoice(columns(isa), tiles, {})

    def _blocks(self, threads: int) -> DepthwiseBlocks:
        problem, target = self.problem, self.target
        strips = ceil_div(problem.groups, plane_channels(target, problem.packing.type))
        parts = {1, min(strips, threads), *(ceil_div(strips, count) for count in (1, 2, 4, 8, 16, 32))}
        return best_blocks(
            problem, target, threads, parts, lambda x, split: DepthwiseBlocks(x, target, threads, split)
        )

    @property
    def details(self) -> dict[str, str]:
        return {"tile": f"{self.tiles}, with vectors across the groups", **super().details}

    def parameters(self, load: Loader) -> bytes:
        problem, blocks = self.problem, self.blocks
        kernel, stride = problem.width.slide.kernel, problem.width.slide.stride
        weight_bytes = self.tiles.width * problem.operand_size
        channel_bytes = blocks.strips * self.plane_bytes
        slides = [
            (
                taps,
                channel * channel_bytes + line * self.line_bytes + pixel * self.pixel_bytes,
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
            channel_bytes=channel_bytes,
        )
        return super().parameters(load) + own + slide_table(slides)

    def _taps_from(self, tap: int) -> int:
        """Of the slide that starts at this tap of the kernel's line, or 0 if none does.

        That follows from the kernel alone, and so does the order of each sum's terms.
        """
        slide, longest = self.problem.width.slide, SLIDE_TAPS[0]
        if slide.dilation > 1:
            return 1
        return (
            0 if tap // slide.stride % longest else min(longest, ceil_div(slide.kernel - tap, slide.stride))
        )
