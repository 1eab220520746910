"""The plan of a depthwise 3 x 3 convolution that reads src and writes out as they lie."""

import math
from itertools import product

from brgemm.integers import ceil_div
from brgemm.isa.capabilities import BYTES
from brgemm.isa.elements import ELEMENTS, FLOAT
from brgemm.isa.records import WORD
from brgemm.isa.targets import PAGE, Target
from brgemm.kernels.drivers.depthwise import WindowDriver, WindowParameters
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.depthwise import SMALL, WindowTile, columns
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import Loader
from brgemm.primitives.common.strips import TileChoice
from brgemm.primitives.convolution.blocks import BlockPlan, Blocks, Split, best_blocks
from brgemm.primitives.convolution.checks import Problem

# In a tile, by type and stride. More lines of floats would crowd L1's sets.
MOST_LINES = {("float32", 1): 3, ("float32", 2): 2, **dict.fromkeys(product(BYTES, (1, 2)), 4)}
FEW_LINES = 2  # if pixels leave L1 between their uses. Each tap's is then a stream of its own
LOADS = 10  # for each vector of outputs
SHARED = 27  # floats for each channel, in the weights and in the pixels that a tile reads and writes
L1_SHARE = 0.8  # for those


def _limits(options: Options) -> tuple[float, float] | None:
    """Of the activation, if it does nothing but limit its input."""
    name, *bounds = activations.split(options.activation)
    return {"": (-math.inf, math.inf), "relu": (0, math.inf), "clamp": (bounds[0], bounds[1])}.get(name)


def suits(problem: Problem, options: Options) -> bool:
    """Bytes are requantised in the tile, which has no other epilogue."""
    down = problem.height.slide
    across = problem.width.slide
    target = options.target
    requantizes = problem.src in BYTES and _limits(options) is not None and not problem.add_size
    return (
        problem.src == problem.out
        and (requantizes or problem.src == "float32")
        and problem.src_last
        and problem.out_last
        and bool(problem.channels_last)
        and 0 < problem.width.steps.src <= 4 * problem.groups * FLOAT  # which bounds the line of zeros
        and problem.in_channels == problem.out_channels == 1
        and problem.groups % columns(target.isa) == 0
        and down.kernel == across.kernel == SMALL
        and down.dilation == across.dilation == 1
        and down.stride == across.stride <= 2
    )


class WindowBlocks(Blocks):
    """Each is one tile high. In place of staged pixels it has a line of zeros."""

    pixel_channels = staged_channels = done_bytes = 0

    def __init__(self, problem: Problem, target: Target, threads: int, split: Split) -> None:
        down = problem.height
        shared = SHARED * problem.groups * FLOAT
        stay = problem.src in BYTES or (shared <= target.caches.l1 * L1_SHARE and down.steps.src % PAGE)
        lines = MOST_LINES[problem.src, down.slide.stride] if stay or not target.isa.in_order else FEW_LINES
        split = split._replace(height=max(ceil_div(down.outputs, lines), split.height))
        super().__init__(problem, target, threads, split, columns(target.isa))
        self.sums_bytes = self.height.positions * SMALL * WORD  # the tile's sources
        self.run = target.panel
        self.span = self.strips * columns(target.isa)

    @property
    def staged_bytes(self) -> int:
        return (self.width.positions - SMALL) * self.problem.width.steps.src + self.span * FLOAT

    def piece_cycles(self, lines: float, pixels: float, strips: float) -> float:
        costs, isa = self.target.costs, self.target.isa
        loads = (SMALL * self.height.positions + SMALL**2) * pixels * strips * columns(isa) / isa.lanes
        jumps = self.jumps(self.height.positions + lines, pixels, 0, last=True, whole=self.channel_parts == 1)
        rereading = max(1, self.pixels * self.span * FLOAT / self.room)  # by the epilogue
        return loads * costs.load * rereading + jumps + costs.strip


class WindowPlan(BlockPlan[WindowBlocks]):
    driver = WindowDriver()

    def __init__(self, problem: Problem, options: Options, cpus: int) -> None:
        isa = options.target.isa
        stride = problem.height.slide.stride
        cycles = problem.outputs / isa.lanes * LOADS * options.target.costs.load
        super().__init__(problem, options, cpus, cycles)
        height = self.blocks.height
        lines = {height.block, height.axis.outputs // height.parts}
        self.tiles = TileChoice(
            columns(isa), {count: WindowTile(count, stride, problem.src) for count in lines}, {}
        )

    def _blocks(self, threads: int) -> WindowBlocks:
        problem, target = self.problem, self.target
        parts = {min(count, problem.groups // columns(target.isa)) for count in (1, 2, 4, threads)}
        return best_blocks(
            problem, target, threads, parts, lambda x, split: WindowBlocks(x, target, threads, split)
        )

    @property
    def details(self) -> dict[str, str]:
        tile = f"{self.tiles}, with vectors across the groups"
        return {"tile": tile, **super().details, "staged": "nothing: src is read in place"}

    def parameters(self, load: Loader) -> bytes:
        problem = self.problem
        options = self.options
        zero = self.options.out_zero_point
        least, most = ELEMENTS[problem.out].limits or (0, 0)
        low, high = (min(max(x, least - zero), most - zero) for x in _limits(options) or (0, 0))
        rewrites = problem.src not in BYTES and bool(options.activation or problem.add_size)
        own = WindowParameters.pack(rewrites=rewrites, out_zero=zero, low=low, high=high)
        return super().parameters(load) + own
