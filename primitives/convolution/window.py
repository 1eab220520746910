"""The plan of a depthwise 3 x 3 convolution that reads src and writes out as they lie."""

from brgemm.integers import ceil_div
from brgemm.isa.records import WORD
from brgemm.isa.targets import PAGE, Target
from brgemm.kernels.drivers.depthwise import WindowDriver, WindowParameters
from brgemm.kernels.micro.depthwise import SMALL, WindowTile, columns
from brgemm.kernels.moves.stage import FLOAT
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import Loader
from brgemm.primitives.common.strips import TileChoice
from brgemm.primitives.convolution.blocks import BlockPlan, Blocks, Split, best_blocks
from brgemm.primitives.convolution.checks import Problem

MOST_LINES = {1: 3, 2: 2}  # in a tile, by stride
READ_LINES = 5  # by such a tile. More would crowd L1's sets
FEW_LINES = 2  # if pixels leave L1 between their uses. Each tap's is then a stream of its own
LOADS = 10  # for each vector of outputs
L1_SHARE = 0.75  # for the weights and the pixels that neighbouring outputs share


def suits(problem: Problem, target: Target) -> bool:
    down, across = problem.height.slide, problem.width.slide
    return (
        problem.src == problem.out == "float32"
        and problem.src_last
        and problem.out_last
        and bool(problem.channels_last)
        and 0 < problem.width.steps.src <= 4 * problem.groups * FLOAT  # which bounds the line of zeros
        and problem.in_channels == problem.out_channels == 1
        and problem.groups % columns(target.isa) == 0
        and down.kernel == across.kernel == SMALL
        and down.dilation == across.dilation == 1
        and down.stride == across.stride in MOST_LINES
    )


class WindowBlocks(Blocks):
    """Each is one tile high. In place of staged pixels it has a line of zeros."""

    pixel_channels = staged_channels = done_bytes = 0
    sums_bytes = READ_LINES * SMALL * WORD

    def __init__(self, problem: Problem, target: Target, threads: int, split: Split) -> None:
        down = problem.height
        shared = (READ_LINES + SMALL) * SMALL * problem.groups * FLOAT
        stay = shared <= target.caches.l1 * L1_SHARE and down.steps.src % PAGE
        lines = MOST_LINES[down.slide.stride] if stay or not target.isa.in_order else FEW_LINES
        split = split._replace(height=max(ceil_div(down.outputs, lines), split.height))
        super().__init__(problem, target, threads, split, columns(target.isa))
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
        isa, stride = options.target.isa, problem.height.slide.stride
        cycles = problem.outputs / isa.lanes * LOADS * options.target.costs.load
        super().__init__(problem, options, cpus, cycles)
        height = self.blocks.height
        lines = {height.block, height.axis.outputs // height.parts}
        self.tiles = TileChoice(columns(isa), {count: WindowTile(count, stride) for count in lines}, {})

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
        rewrites = bool(self.options.activation or self.problem.add_size)
        return super().parameters(load) + WindowParameters.pack(rewrites=rewrites)
