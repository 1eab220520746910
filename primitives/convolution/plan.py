"""From a convolution's problem to its job: how the sums are ordered, and then how the output is cut."""

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from brgemm.integers import ceil_div, round_up
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.targets import LINE, Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers import convolution
from brgemm.kernels.drivers.convolution import ConvolutionDriver, Operands, Parameters
from brgemm.kernels.drivers.pointwise import PointwiseDriver
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import Activation
from brgemm.kernels.micro.epilogue import Finish, FinishSettings
from brgemm.kernels.micro.strips import heights
from brgemm.kernels.micro.tile import Hop
from brgemm.kernels.moves.stage import BAND_BYTES, FLOAT, Stage
from brgemm.primitives.common.checks import float_types
from brgemm.primitives.common.plan import JobPlan, Loader, size_class, threads_worth
from brgemm.primitives.common.strips import (
    INNER_SLACK,
    TileChoice,
    every_tile,
    l1_steps,
    l2_room,
    lay_out,
    odd_lines,
    whole_tile,
)
from brgemm.primitives.convolution.checks import Axis, Problem, Steps
from brgemm.runtime.job import Work
from brgemm.tables import remember

BLOCK_PIXELS = (768, 384, 256, 192, 128, 96, 48, 24, 6, 1)  # the sizes that are tried
SHORTEST_PRODUCT = 32  # steps that repay starting the tile's loop
LONG_AXIS = 128  # inputs. Along a shorter one, the best split depends on the exact length
NEAR_STRIDE = 2  # up to this, a vector that copies unused pixels too is faster than picking the others


class Split(NamedTuple):
    """The parts that the output is cut into, along each axis."""

    height: int
    width: int
    channels: int


_best_splits: dict[Hashable, Split] = {}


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
        run, slide = target.tuning.unroll, problem.width.slide
        by_lines = problem.in_channels <= run and slide.dilation == 1
        line = slide.kernel if by_lines else 1
        taps, depth = problem.taps // line, problem.in_channels * line
        steps = l1_steps(target)
        # Taps along a line read nearly the same pixels, so an inner block prefers more taps to more channels.
        wanted = max(steps // (slide.kernel // line), SHORTEST_PRODUCT)
        inner_steps = min(depth, round_up(ceil_div(depth, ceil_div(depth, wanted)), run))
        inner_taps = ceil_div(taps, ceil_div(taps, max(1, int(steps * INNER_SLACK) // inner_steps)))
        return cls(taps, depth, inner_steps, inner_taps, min(problem.in_channels, run), by_lines)


@dataclass(frozen=True)
class Cut:
    """One spatial axis in `parts` blocks, and how a block is staged. See `convolution.Axis`."""

    axis: Axis
    parts: int
    block: int  # the most outputs in one
    windows: int
    window: int
    skip: int

    @classmethod
    def of(cls, axis: Axis, parts: int, *, may_skip: bool) -> "Cut":
        slide, block = axis.slide, ceil_div(axis.outputs, parts)
        skip = slide.stride if may_skip else 1
        shared, own = (block - 1) * slide.stride + slide.reach + 1, (block - 1) * slide.stride // skip + 1
        if slide.kernel == 1 or (slide.dilation > 1 and slide.kernel * own < shared):
            return cls(axis, parts, block, slide.kernel, own, skip)
        return cls(axis, parts, block, 1, shared, 1)

    @property
    def positions(self) -> int:
        return self.windows * self.window

    @property
    def tap_offsets(self) -> range:
        """In staged positions."""
        step = self.axis.slide.dilation if self.windows == 1 else self.window
        return range(0, self.axis.slide.kernel * step, step)

    def pack(self) -> bytes:
        slide = self.axis.slide
        return convolution.Axis.pack(
            inputs=self.axis.inputs,
            outputs=self.axis.outputs,
            parts=self.parts,
            stride=slide.stride,
            dilation=slide.dilation,
            padding=slide.before,
            windows=self.windows,
            window=self.window,
            reach=slide.reach if self.windows == 1 else 0,
            skip=self.skip,
            step=slide.stride // self.skip,
        )


class Blocks:
    """One way to cut the output into pieces, with its cost."""

    def __init__(
        self,
        problem: Problem,
        target: Target,
        order: Order,
        threads: int,
        cuts: tuple[Cut, Cut],
        channel_parts: int,
    ) -> None:
        self.problem, self.target, self.order, self.channel_parts = problem, target, order, channel_parts
        self.height, self.width = cuts
        places = problem.images.inputs * problem.groups * self.height.parts * self.width.parts
        self.pieces = places * channel_parts
        self.threads = min(threads, self.pieces)
        self.pixels, self.staged_pixels = (
            self.height.block * self.width.block,
            self.height.positions * self.width.positions,
        )
        self.strips = ceil_div(ceil_div(problem.out_channels, target.panel), channel_parts)
        self.columns = min(problem.out_channels, target.panel)

        self.room = l2_room(target, threads)
        self.outer_steps = order.depth
        self.sums_bytes = self.pixels * self.columns * FLOAT
        if not order.by_lines and order.inner_steps < order.depth and self.bytes > self.room:
            self.sums_bytes *= self.strips
            inner_bytes = self.staged_pixels * order.inner_steps * FLOAT
            most = max(1, int(self.room - self.sums_bytes) // inner_bytes) * order.inner_steps
            self.outer_steps = round_up(ceil_div(order.depth, ceil_div(order.depth, most)), order.inner_steps)

    @property
    def staged_channels(self) -> int:
        channels = self.problem.in_channels if self.order.by_lines else self.outer_steps
        return round_up(channels, self.order.pixel_channels)

    @property
    def bytes(self) -> int:
        return self.staged_pixels * self.staged_channels * FLOAT + self.sums_bytes

    def cycles(self) -> float:
        """Until the last thread ends. It ranks the ways, and does not predict time."""
        problem, costs, order, lanes = self.problem, self.target.costs, self.order, self.target.isa.lanes
        # With many pieces to each thread, the large and the small ones even out.
        even = self.threads == 1 or self.pieces > 4 * self.threads
        lines, pixels = (
            cut.axis.outputs / cut.parts if even else cut.block for cut in (self.height, self.width)
        )
        strips = (
            ceil_div(problem.out_channels, self.target.panel) / self.channel_parts if even else self.strips
        )

        groups = math.ceil(pixels / self.target.tuning.rows)
        registers, steps = ceil_div(self.columns, lanes), order.taps * order.depth
        group_step = max(pixels / groups * registers * costs.fma, registers * costs.load, costs.latency)
        passes = ceil_div(order.depth, order.inner_steps) * ceil_div(order.taps, order.inner_taps)
        tile = steps * group_step + passes * (costs.tile + 2 * pixels / groups * registers * costs.load)
        weights = steps * self.columns * FLOAT / LINE * max(costs.memory.streamed, costs.bus * self.threads)
        strip = lines * groups * tile + weights + passes * costs.strip

        staging = self.staged_pixels * problem.in_channels * (costs.transpose + 4 * costs.load) / lanes
        # Channels first, each channel of src and of out is a run of its own, or one for each line.
        runs = 1 if self.width.parts == 1 else lines
        jumps = (problem.in_channels + strips * self.columns) * runs * costs.memory.scattered
        piece = (strips * strip + staging + jumps) * max(1, self.bytes / self.room)
        return piece * (self.pieces / self.threads if even else ceil_div(self.pieces, self.threads))


def _blocks(problem: Problem, target: Target, order: Order, threads: int, split: Split) -> Blocks:
    width = problem.width
    may_skip = width.slide.stride > NEAR_STRIDE or width.steps.src != ELEMENTS[problem.src].size
    cuts = (
        Cut.of(problem.height, min(split.height, problem.height.outputs), may_skip=True),
        Cut.of(width, min(split.width, width.outputs), may_skip=may_skip),
    )
    return Blocks(problem, target, order, threads, cuts, split.channels)


def _splits(problem: Problem, target: Target, threads: int) -> Iterator[Split]:
    height, width = problem.height, problem.width
    strips, planes = ceil_div(problem.out_channels, target.panel), problem.images.inputs * problem.groups
    splits = {
        min(strips, parts) for parts in (1, 2, 4, 8, threads, strips) if parts <= 2 * threads or parts <= 4
    }
    for pixels, channel_parts in itertools.product(BLOCK_PIXELS, sorted(splits)):
        # Whole lines are contiguous in memory. Squarer blocks stage fewer pixels twice.
        for most_width in (pixels, max(1, pixels // 4), max(1, pixels // 8))[
            : 3 if height.outputs > 1 else 1
        ]:
            width_parts = ceil_div(width.outputs, most_width)
            height_parts = ceil_div(height.outputs, max(1, pixels // ceil_div(width.outputs, width_parts)))
            # More parts may give every thread as many.
            multiple = threads // math.gcd(threads, planes * channel_parts * width_parts * height_parts)
            others = threads // math.gcd(threads, planes * channel_parts * width_parts)
            yield Split(height_parts, width_parts, channel_parts)
            yield Split(round_up(height_parts, others), width_parts, channel_parts)
            yield Split(height_parts, round_up(width_parts, multiple), channel_parts)


def _best_split(problem: Problem, target: Target, order: Order, threads: int) -> Split:
    """The search is slow, so long axes of about one length share its result."""

    def typical(axis: Axis) -> Axis:
        inputs = size_class(axis.inputs, per_octave=4)[-1] if axis.inputs > LONG_AXIS else axis.inputs
        return Axis(inputs, Steps(), axis.slide)

    width = replace(typical(problem.width), steps=Steps(src=min(problem.width.steps.src, LINE)))
    sample = replace(
        problem,
        images=typical(problem.images),
        height=typical(problem.height),
        width=width,
        channel_steps=Steps(),
    )
    if not (found := _best_splits.get(key := (sample, target, threads))):
        splits = dict.fromkeys(_splits(sample, target, threads))
        found = min(splits, key=lambda split: _blocks(sample, target, order, threads, split).cycles())
    return remember(_best_splits, key, found)


class ConvolutionPlan(JobPlan):
    def __init__(self, problem: Problem, target: Target, activation: Activation, available: int) -> None:
        self.problem, self.target, self.activation = problem, target, activation
        self.order = order = Order.of(problem, target)
        useful_lanes = min(problem.out_channels, target.isa.lanes)
        self.paid_threads = threads_worth(problem.multiply_adds * target.costs.fma / useful_lanes, target)
        threads = min(available, self.paid_threads)
        self.blocks = blocks = _blocks(
            problem, target, order, threads, _best_split(problem, target, order, threads)
        )

        widths = {blocks.width.block, problem.width.outputs // blocks.width.parts}
        self.tiles = TileChoice.of(
            target.isa,
            whole_tile(target),
            [problem.out_channels],
            lambda most: heights(list(widths), most),
        )
        self.band = (
            0 if problem.channels_last else round_up(BAND_BYTES // (blocks.columns * FLOAT), target.panel)
        )
        self.ld_turned = odd_lines(self.band * FLOAT)
        self.offsets, self.scratch = lay_out(
            pixels=blocks.bytes - blocks.sums_bytes,
            sums=blocks.sums_bytes,
            turned=blocks.columns * self.ld_turned,
        )

    @property
    def _by_name(self) -> dict[str, Routine]:
        """What the driver calls besides the tiles, by its name in the parameters."""
        name, tuning = activations.split(self.activation)[0], self.target.tuning
        return {
            "stage": Stage(self.problem.src, tuning.unroll),
            "turn": Stage("float32", self.target.panel),
            "finish": Finish("float32", self.problem.out, name, tuning.lmul),
        }

    @property
    def work(self) -> Work:
        blocks, target = self.blocks, self.target
        # A narrow strip takes as long as one that fills a register.
        slowdown = ceil_div(target.isa.lanes, blocks.columns)
        return Work(
            driver=ConvolutionDriver(),
            operands=len(Operands._fields),
            multiply_adds=self.problem.multiply_adds * slowdown,
            between_checkpoints=blocks.pixels
            * blocks.columns
            * self.order.taps
            * blocks.outer_steps
            * slowdown,
            threads=blocks.threads,
            pieces=blocks.pieces,
            scratch=self.scratch,
            scalable=self.paid_threads > 1,
        )

    @property
    def called(self) -> list[Routine]:
        return [*self._by_name.values(), *self.tiles.routines]

    @property
    def details(self) -> dict[str, str]:
        blocks, order = self.blocks, self.order
        pixels, channels = (
            f"{blocks.height.block} x {blocks.width.block} pixels",
            blocks.strips * blocks.columns,
        )
        return {
            "tile": str(self.tiles),
            "batch": f"{order.taps} taps by {order.inner_taps}, {order.depth} steps by {order.inner_steps}",
            "pieces": f"{blocks.pieces}, of {pixels} and up to {channels} channels",
            "staged": f"{blocks.staged_pixels} pixels of {blocks.staged_channels} channels",
            "result": "channels last" if self.problem.channels_last else "channels first",
        }

    def parameters(self, load: Loader) -> bytes:
        problem, order, blocks = self.problem, self.order, self.blocks
        run = self.target.tuning.unroll
        pixel_bytes = order.pixel_channels * FLOAT
        line_bytes, plane_bytes = blocks.width.positions * pixel_bytes, blocks.staged_pixels * pixel_bytes
        whole_lines = Steps(*(step * problem.width.outputs for step in problem.width.steps))
        parameters = Parameters.pack(
            height=blocks.height.pack(),
            width=blocks.width.pack(),
            **problem.packed_strides(),
            groups=problem.groups,
            in_channels=problem.in_channels,
            out_channels=problem.out_channels,
            channel_parts=blocks.channel_parts,
            taps=order.taps,
            depth=order.depth,
            outer_steps=blocks.outer_steps,
            inner_steps=order.inner_steps,
            inner_taps=order.inner_taps,
            run=run,
            pixel_bytes=pixel_bytes,
            line_bytes=line_bytes,
            plane_bytes=plane_bytes,
            a_run=run * FLOAT if order.by_lines else plane_bytes,
            sums=self.offsets["sums"],
            sums_bytes=blocks.pixels * FLOAT if blocks.outer_steps < order.depth else 0,
            turned=self.offsets["turned"],
            ld_turned=self.ld_turned,
            band=self.band,
            joined=blocks.width.parts == 1
            and problem.height.steps[1:] == whole_lines[1:]
            and problem.width.outputs > 1,
            tiles=self.tiles.pack(load),
            add_size=problem.add_size,
            settings=FinishSettings.of(self.activation),
            **{name: load(routine) for name, routine in self._by_name.items()},
        )
        return parameters + self._tables(line_bytes, pixel_bytes)

    def _tables(self, line_bytes: int, pixel_bytes: int) -> bytes:
        """Those that follow the parameters."""
        order, panel = self.order, self.target.panel
        columns = [0] if order.by_lines else self.blocks.width.tap_offsets
        offsets = [i * line_bytes + j * pixel_bytes for i in self.blocks.height.tap_offsets for j in columns]
        hops = (
            Hop.pack(a=following - offset, b=order.depth * width * FLOAT)
            for width in (panel, self.problem.out_channels % panel)
            for offset, following in itertools.pairwise([*offsets, 0])
        )
        return np.array(offsets, np.int64).tobytes() + b"".join(hops)


def routines(target: Target) -> set[Routine]:
    """Every routine that a convolution can need."""
    types, tuning = float_types(target), target.tuning
    return {
        ConvolutionDriver(),
        PointwiseDriver(tuning.unroll, target.panel),
        *every_tile(target.isa, whole_tile(target)),
        *(Stage(type, run) for type in types for run in (tuning.unroll, target.panel)),
        *(Finish("float32", type, name, tuning.lmul) for type in types for name in activations.FUNCTIONS),
    }
