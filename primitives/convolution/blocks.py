"""How a convolution's output is cut into pieces, and the part of a plan that follows from that."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from brgemm.integers import ceil_div, round_up
from brgemm.isa.elements import ELEMENTS, FLOAT
from brgemm.isa.targets import LINE, Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers import convolution
from brgemm.kernels.drivers.convolution import BlockParameters, Operands
from brgemm.kernels.moves.stage import BAND_BYTES, Stage
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import JobPlan, Loader, size_class, threads_worth
from brgemm.primitives.common.strips import TileChoice, l2_room, lay_out, odd_lines
from brgemm.primitives.convolution.checks import Axis, Problem, Steps
from brgemm.runtime.job import Work
from brgemm.tables import remember

BLOCK_PIXELS = (768, 384, 256, 192, 128, 96, 48, 24, 6, 1)  # the sizes that are tried
LONG_AXIS = 128  # inputs. Along a shorter one, the best split depends on the exact length
NEAR_STRIDE = 2  # up to this, a vector that copies unused pixels too is faster than picking the others
L1_SHARE = 0.6  # for what a piece writes and reads again


class Split(NamedTuple):
    """The parts that the output is cut into, along each axis."""

    height: int
    width: int
    channels: int


_best_splits: dict[Hashable, Split] = {}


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
    def of(cls, axis: Axis, parts: int, *, may_skip: bool, dense: bool = False) -> "Cut":
        """With `dense`, the positions that a tap reads must be staged side by side, whatever the stride."""
        slide = axis.slide
        block = ceil_div(axis.outputs, parts)
        if dense and slide.stride > 1:
            windows = min(slide.stride, slide.kernel) if slide.dilation == 1 else slide.kernel
            return cls(axis, parts, block, windows, block + (slide.kernel - 1) // windows, slide.stride)
        skip = slide.stride if may_skip else 1
        shared, own = (block - 1) * slide.stride + slide.reach + 1, (block - 1) * slide.stride // skip + 1
        if slide.kernel == 1 or (slide.dilation > 1 and slide.kernel * own < shared):
            return cls(axis, parts, block, slide.kernel, own, skip)
        return cls(axis, parts, block, 1, shared, 1)

    @property
    def positions(self) -> int:
        return self.windows * self.window

    @property
    def tap_offsets(self) -> list[int]:
        """In staged positions. The taps take turns at the windows."""
        places = (divmod(tap, self.windows) for tap in range(self.axis.slide.kernel))
        return [window * self.window + turn * self.axis.slide.dilation for turn, window in places]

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
            reach=(slide.kernel - 1) // self.windows * slide.dilation,
            skip=self.skip,
            step=slide.stride // self.skip,
        )


class Blocks(ABC):
    """One way to cut the output into pieces, with its cost. Channels are cut at multiples of `width`."""

    run: int  # channels in a plane of the staged pixels
    pixel_channels: int  # that lie together there: fewer, if src has fewer
    staged_channels: int
    outer_steps: int  # of a dense convolution's sums, whose pixels are staged at once
    span: int  # output channels that the epilogue takes at once
    sweeps = False  # and that the tiles take at once too
    sums_bytes: int
    done_bytes: int

    def __init__(self, problem: Problem, target: Target, threads: int, split: Split, width: int) -> None:
        self.problem = problem
        self.target = target
        along = problem.width
        may_skip = along.slide.stride > NEAR_STRIDE or along.steps.src != ELEMENTS[problem.src].size
        self.height = Cut.of(problem.height, min(split.height, problem.height.outputs), may_skip=True)
        self.width = Cut.of(
            along, min(split.width, along.outputs), may_skip=may_skip, dense=problem.packing.for_unit
        )
        self.channel_parts = split.channels
        self.all_strips = ceil_div(problem.columns, width)
        self.strips = ceil_div(self.all_strips, split.channels)  # the most in a piece
        self.pieces = problem.repeats * self.height.parts * self.width.parts * split.channels
        self.threads = min(threads, self.pieces)
        self.pixels = self.height.block * self.width.block
        self.staged_pixels = self.height.positions * self.width.positions
        self.room = l2_room(target, threads)

    @property
    def staged_bytes(self) -> int:
        return self.staged_pixels * self.staged_channels * self.problem.operand_size

    @property
    def bytes(self) -> int:
        return self.staged_bytes + self.sums_bytes + self.done_bytes

    @property
    def ld_done(self) -> int:
        return odd_lines(self.span * FLOAT)

    @abstractmethod
    def piece_cycles(self, lines: float, pixels: float, strips: float) -> float: ...

    def cycles(self) -> float:
        """Until the last thread ends. It ranks the ways, and does not predict time."""
        height, width = self.height, self.width
        # With many pieces to each thread, the large and the small ones even out.
        if self.threads == 1 or self.pieces > 4 * self.threads:
            lines, pixels = (cut.axis.outputs / cut.parts for cut in (height, width))
            piece = self.piece_cycles(lines, pixels, self.all_strips / self.channel_parts)
            turns = self.pieces / self.threads
        else:
            piece = self.piece_cycles(height.block, width.block, self.strips)
            turns = ceil_div(self.pieces, self.threads)
        return piece * turns * max(1, self.bytes / self.room)

    def jumps(self, lines: float, pixels: float, channels: float, *, last: bool, whole: bool) -> float:
        """The cycles lost where a piece's part of src or of out breaks off, and a new stream has to start.

        `last` is for an operand with channels last, of whose pixels the piece may take the `whole`.
        """
        costs = self.target.costs
        runs = 1 if self.width.parts == 1 else lines
        if not last:
            return channels * runs * costs.memory.scattered
        return (runs if whole else lines * pixels) * costs.memory.scattered

    def spills(self, reads: float, resident: int) -> float:
        """The cycles of L1's misses on scratch, which has so many bytes of other data to keep there.

        Staged pixels are written in order and read so many times. `done` is written a strip at a time.
        """
        if self.bytes + resident <= self.target.caches.l1 * L1_SHARE:
            return 0
        miss = self.target.costs.l2
        return (self.staged_bytes * (1 + reads) * miss.streamed + self.done_bytes * miss.scattered) / LINE


B = TypeVar("B", bound=Blocks)


def best_blocks(
    problem: Problem, target: Target, threads: int, parts: set[int], make: Callable[[Problem, Split], B]
) -> B:
    """With the channels in one of those numbers of `parts`.

    The search is slow, so long axes of about one length share its result.
    """

    def typical(axis: Axis) -> Axis:
        inputs = size_class(axis.inputs, per_octave=4)[-1] if axis.inputs > LONG_AXIS else axis.inputs
        return Axis(inputs, Steps(), axis.slide)

    sample = replace(
        problem,
        images=typical(problem.images),
        height=typical(problem.height),
        width=replace(typical(problem.width), steps=Steps(src=min(problem.width.steps.src, LINE))),
        channel_steps=Steps(*(min(step, LINE) for step in problem.channel_steps)),
    )
    kind = type(make(sample, Split(1, 1, 1)))
    if not (found := _best_splits.get(key := (kind, sample, target, threads))):
        splits = dict.fromkeys(_splits(sample, threads, sorted(parts)))
        found = min(splits, key=lambda split: make(sample, split).cycles())
    return make(problem, remember(_best_splits, key, found))


def _splits(problem: Problem, threads: int, parts: list[int]) -> Iterator[Split]:
    height = problem.height.outputs
    width = problem.width.outputs
    for pixels, channel_parts in itertools.product(BLOCK_PIXELS, parts):
        # Whole lines are contiguous in memory. Squarer blocks stage fewer pixels twice.
        for most_width in (pixels, pixels // 4, pixels // 8) if height > 1 else (pixels,):
            width_parts = ceil_div(width, max(1, most_width))
            height_parts = ceil_div(height, max(1, pixels // ceil_div(width, width_parts)))
            # More parts may give every thread as many.
            others = problem.repeats * channel_parts * width_parts
            by_height = threads // math.gcd(threads, others)
            by_width = threads // math.gcd(threads, others * height_parts)
            yield Split(min(height, height_parts), width_parts, channel_parts)
            yield Split(min(height, round_up(height_parts, by_height)), width_parts, channel_parts)
            yield Split(height_parts, min(width, round_up(width_parts, by_width)), channel_parts)


class BlockPlan(JobPlan, Generic[B]):
    """What the dense and the depthwise plans share. `cycles` is about what one thread would take."""

    driver: Routine
    tiles: TileChoice

    def __init__(self, problem: Problem, options: Options, cpus: int, cycles: float) -> None:
        self.problem = problem
        self.options = options
        self.target = options.target
        self.cycles = cycles
        self.paid_threads = threads_worth(cycles, self.target)
        self.blocks = blocks = self._blocks(min(cpus, self.paid_threads))
        self.widths = [blocks.width.block, problem.width.outputs // blocks.width.parts]  # of the blocks
        band = round_up(max(1, BAND_BYTES // (blocks.span * FLOAT)), self.target.panel)
        self.band = 0 if problem.channels_last else band
        self.ld_turned = odd_lines(self.band * FLOAT)
        self.pixel_bytes = blocks.pixel_channels * problem.operand_size
        self.line_bytes = blocks.width.positions * self.pixel_bytes
        self.plane_bytes = blocks.staged_pixels * self.pixel_bytes
        self.offsets, self.scratch = lay_out(
            pixels=blocks.staged_bytes,
            sums=blocks.sums_bytes,
            done=blocks.done_bytes,
            turned=blocks.span * self.ld_turned,
        )

    @abstractmethod
    def _blocks(self, threads: int) -> B: ...

    @property
    def _checkpoints(self) -> int:
        """In a piece."""
        return 1

    @property
    def _by_name(self) -> dict[str, Routine]:
        """What the driver calls besides the tiles, by its name in the parameters."""
        return {
            "stage": Stage(self.problem.src, self.blocks.run),
            "turn": Stage("float32", self.target.panel),  # it only moves bits, so it serves int32 too
            "finish": self.problem.finish(self.options),
        }

    @property
    def work(self) -> Work:
        blocks, target = self.blocks, self.target
        multiply_adds = math.ceil(self.cycles * target.isa.lanes / target.costs.fma)  # that take as long
        return Work(
            driver=self.driver,
            operands=len(Operands._fields),
            multiply_adds=multiply_adds,
            between_checkpoints=ceil_div(multiply_adds, blocks.pieces * self._checkpoints),
            threads=blocks.threads,
            pieces=blocks.pieces,
            scratch=self.scratch,
            scalable=self.paid_threads > 1,
        )

    @property
    def details(self) -> dict[str, str]:
        blocks = self.blocks
        pixels = f"{blocks.height.block} x {blocks.width.block} pixels"
        order = "last" if self.problem.channels_last else "first"
        return {
            "pieces": f"{blocks.pieces}, of {pixels} and 1/{blocks.channel_parts} of the channels",
            "staged": f"{blocks.staged_pixels} pixels of {blocks.staged_channels} channels",
            "result": f"channels {order}, {blocks.span} at a time",
        }

    def parameters(self, load: Loader) -> bytes:
        """Their first part."""
        problem, blocks = self.problem, self.blocks
        whole_lines = Steps(*(step * problem.width.outputs for step in problem.width.steps))
        lines_follow = problem.height.steps[1:] == whole_lines[1:]
        return BlockParameters.pack(
            height=blocks.height.pack(),
            width=blocks.width.pack(),
            **problem.packed_strides(),
            groups=problem.groups,
            in_channels=problem.in_channels,
            out_channels=problem.out_channels,
            channel_parts=blocks.channel_parts,
            run=blocks.run,
            keeps_zero=problem.packing.for_unit,
            size=problem.operand_size,
            pixel_bytes=self.pixel_bytes,
            line_bytes=self.line_bytes,
            plane_bytes=self.plane_bytes,
            sums=self.offsets["sums"],
            done=self.offsets["done"],
            ld_done=blocks.ld_done,
            turned=self.offsets["turned"],
            ld_turned=self.ld_turned,
            turn_bytes=self.target.panel * FLOAT,
            band=self.band,
            joined=blocks.width.parts == 1 and lines_follow and problem.width.outputs > 1,
            tiles=self.tiles.pack(load),
            add_size=problem.add_size,
            settings=problem.settings(self.options),
            **{name: load(routine) for name, routine in self._by_name.items()},
        )
