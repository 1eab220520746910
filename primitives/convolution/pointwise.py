"""The plan of a 1 x 1 convolution with channels first, where transposing the weights costs least."""

from functools import partial

from brgemm.integers import ceil_div, round_up
from brgemm.isa.elements import ELEMENTS, FLOAT
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.convolution import Operands
from brgemm.kernels.drivers.pointwise import Parameters, PointwiseDriver
from brgemm.kernels.micro.strips import heights
from brgemm.kernels.moves.stage import Stage
from brgemm.primitives.common import strips
from brgemm.primitives.common.options import Options
from brgemm.primitives.common.plan import JobPlan, Loader, threads_worth, vector_cycles
from brgemm.primitives.common.strips import TileChoice
from brgemm.primitives.convolution.checks import Problem
from brgemm.primitives.convolution.filters import POINTWISE
from brgemm.runtime.job import Work

BLOCK_PIXELS = 256  # a channel's run in src and in out: long enough to repay starting a stream
FEWEST_PANELS = 2  # in a piece
SHALLOW_TILES = 2  # down a chunk, if a block of src stays in L1
DEEP_TILES = 11  # the same, to repay fetching it if it does not


class PointwisePlan(JobPlan):
    """How generated code would run a problem. `suits` says whether it can, and should."""

    def __init__(self, problem: Problem, options: Options, available: int) -> None:
        self.problem = problem
        self.options = options
        self.target = target = options.target
        width = target.panel
        ic = problem.in_channels
        pixels = problem.width.outputs
        self.paid_threads = threads_worth(vector_cycles(problem.multiply_adds, target), target)
        threads = min(available, self.paid_threads)
        lines = problem.images.inputs * problem.groups * problem.height.outputs
        self.piece_pixels = round_up(ceil_div(pixels, ceil_div(threads, lines)), width)
        self.pieces = lines * ceil_div(pixels, self.piece_pixels)
        self.threads = min(threads, self.pieces)

        fitting = int(strips.l2_room(target, self.threads)) // 2 // (ic * FLOAT)
        most = max(min(BLOCK_PIXELS, fitting) // width, 1) * width
        self.block_pixels = round_up(ceil_div(self.piece_pixels, ceil_div(self.piece_pixels, most)), width)
        steps = int(strips.l1_steps(target) * strips.INNER_SLACK)
        self.whole_panel_fits = ic <= steps  # in L1
        shallow = ic * self.block_pixels <= steps * width
        tallest = strips.whole_tile(target).rows
        self.chunk_channels = min(problem.out_channels, (SHALLOW_TILES if shallow else DEEP_TILES) * tallest)
        self.in_place = shallow and problem.out == "float32"  # a prefetcher can follow so few channels

        self.plane_bytes = strips.odd_lines(problem.out_channels * target.tuning.unroll * FLOAT)
        self.ld_sums = strips.odd_lines(self.block_pixels * FLOAT)
        self.offsets, self.scratch = strips.lay_out(
            weights=ceil_div(ic, target.tuning.unroll) * self.plane_bytes,
            bias=problem.out_channels * width * FLOAT,
            panels=ic * self.block_pixels * FLOAT,
            sums=self.chunk_channels * self.ld_sums,
        )

    @property
    def suits(self) -> bool:
        problem = self.problem
        ic = self.problem.in_channels
        oc = self.problem.out_channels
        if (
            not problem.height.slide == problem.width.slide == POINTWISE
            or problem.channels_last
            or not self.whole_panel_fits
        ):
            return False
        pixels = min(self.piece_pixels, problem.width.outputs)
        long_runs = (
            problem.width.steps.src == ELEMENTS[problem.src].size
            and pixels >= FEWEST_PANELS * self.target.panel
        )
        # Each piece transposes all its group's weights, where the other driver would its src and its result.
        return long_runs and 2 * ic * oc <= (ic + oc) * pixels and self.scratch <= 2 * self.target.caches.l2

    @property
    def tiles(self) -> TileChoice:
        chunks = [self.chunk_channels, self.problem.out_channels % self.chunk_channels or self.chunk_channels]
        whole = strips.whole_tile(self.target)
        return TileChoice.of(self.target.isa, whole, [self.problem.width.outputs], partial(heights, chunks))

    @property
    def _by_name(self) -> dict[str, Routine]:
        """What the driver calls besides the tiles, by its name in the parameters."""
        return {
            "stage_weights": Stage("float32", self.target.tuning.unroll),
            "stage_src": Stage(self.problem.src, self.target.panel),
            "finish": self.problem.finish(self.options),
        }

    @property
    def work(self) -> Work:
        return Work(
            driver=PointwiseDriver(self.target.tuning.unroll, self.target.panel),
            operands=len(Operands._fields),
            multiply_adds=self.problem.multiply_adds,
            between_checkpoints=self.chunk_channels * self.block_pixels * self.problem.in_channels,
            threads=self.threads,
            pieces=self.pieces,
            scratch=self.scratch,
            scalable=self.paid_threads > 1,
        )

    @property
    def details(self) -> dict[str, str]:
        return {
            "tile": f"{self.tiles}, with vectors along the pixels",
            "pieces": f"{self.pieces}, of up to {self.piece_pixels} pixels by {self.block_pixels}",
            "result": "channels first",
        }

    def parameters(self, load: Loader) -> bytes:
        problem = self.problem
        addresses = {name: load(routine) for name, routine in self._by_name.items()}
        if self.in_place and not (self.options.activation or problem.add_size):
            addresses["finish"] = 0
        return Parameters.pack(
            **problem.packed_strides(),
            groups=problem.groups,
            in_channels=problem.in_channels,
            out_channels=problem.out_channels,
            lines=problem.height.outputs,
            pixels=problem.width.outputs,
            piece_pixels=self.piece_pixels,
            block_pixels=self.block_pixels,
            chunk_channels=self.chunk_channels,
            in_place=self.in_place,
            **self.offsets,
            plane_bytes=self.plane_bytes,
            ld_sums=self.ld_sums,
            tiles=self.tiles.pack(load),
            add_size=problem.add_size,
            settings=problem.settings(self.options),
            **addresses,
        )
