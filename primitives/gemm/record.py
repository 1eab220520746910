"""A product's plan, with what follows from it: the driver's parameters, and the scratch that it needs."""

from dataclasses import dataclass

from brgemm.integers import ceil_div, round_up
from brgemm.isa.capabilities import Way
from brgemm.isa.elements import ELEMENTS, sums_of
from brgemm.isa.formats import FORMATS, BlockFormat
from brgemm.isa.targets import MAX_ROWS, Target
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.gemm import Driver
from brgemm.kernels.gemm_record import RATE_BITS, Operands, Parameters, Piece, StripKernels
from brgemm.kernels.micro.epilogue import Finish, FinishSettings
from brgemm.kernels.micro.nest import SUM_BYTES
from brgemm.kernels.moves.rounding import ROW_SCALE_BYTES
from brgemm.primitives.common.plan import JobPlan, Loader
from brgemm.primitives.common.strips import lay_out
from brgemm.primitives.gemm.blocks import Blocks, even_blocks
from brgemm.primitives.gemm.partition import Rectangle
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.gemm.tiles import Tiling
from brgemm.primitives.weights.layout import Panels
from brgemm.runtime.job import Work

PREFETCH_BYTES = 8192  # about a busy DRAM's latency times one core's bandwidth
FINISH_ROWS = 24  # few enough that their sums are still in L1
ACROSS_GROUPS = 16
ROUNDED_BY_A_THREAD = 1024  # the fewest elements of src that repay handing them to another


@dataclass(frozen=True)
class ProductPlan(JobPlan):
    """How generated code runs a class of problems, which differ only in their number of rows."""

    problem: Problem  # the largest
    impl: str
    declined: dict[str, str]  # why each other implementation lost
    target: Target
    way: Way
    tiling: Tiling
    blocks: Blocks
    shares: tuple[Rectangle, ...]  # one for each thread
    pieces: tuple[Rectangle, ...]  # the shares cut finer, for threads that finish early to take
    kernels: dict[int, Routine]  # for whole tiles, by height
    tail_kernels: dict[int, Routine]
    finish: Finish | None
    scalable: bool  # there is work for more than one thread

    @property
    def work(self) -> Work:
        problem, tiling = self.problem, self.tiling
        rounded_elements = problem.mb * problem.depth if tiling.round_src else 0
        unit = self.target.confirmed_unit if tiling.suits_unit else None
        speed = unit.slowdown if unit else 1
        _, scratch = self._scratch()
        return Work(
            driver=Driver(self._sum_size),
            operands=len(Operands._fields),
            multiply_adds=ceil_div(problem.multiply_adds, speed),
            between_checkpoints=self._block_rows() * self._strip_columns() * self.blocks.outer_steps // speed,
            threads=len(self.shares),
            pieces=len(self.pieces),
            scratch=scratch,
            scalable=self.scalable,
            prepare=tiling.round_src or tiling.shift_bias,
            prepare_threads=max(1, min(len(self.shares), rounded_elements // ROUNDED_BY_A_THREAD)),
            shared_scratch=problem.oc * SUM_BYTES if tiling.shift_bias else problem.mb * self._rounded_row(),
            matrix_unit=unit,
        )

    def parameters(self, load: Loader) -> bytes:
        problem, tiling, blocks = self.problem, self.tiling, self.blocks
        offsets, _ = self._scratch()
        format = FORMATS[problem.format]
        isa = self.target.isa
        dot = isa.backend.vector.DOT
        tallest = tiling.tile.rows
        rows = self._block_rows()
        strip_columns = self._strip_columns()
        column_bytes = tiling.layout.strides(problem.depth, tiling.width).column
        panel = tiling.layout.width if isinstance(tiling.layout, Panels) else self.target.panel
        # While a strip is computed the next is prefetched. A lone group uses weights as fast as they come, so
        # it only runs a little ahead in its own panel.
        lone_group = isinstance(tiling.layout, Panels) and blocks.rows <= tallest
        operand_size = ELEMENTS[tiling.operand].size
        together = tiling.pack_weights.together if tiling.pack_weights else 1
        pieces = b"".join(Piece.pack(**piece._asdict()) for piece in self.pieces)
        parameters = Parameters.pack(
            stacked=problem.stacked,
            k=problem.ic,
            depth=problem.depth,
            tallest=tallest,
            fills=tiling.suits_unit,
            block_groups=rows // tallest,
            block_columns=blocks.columns,
            outer_steps=blocks.outer_steps,
            inner_steps=blocks.inner_steps,
            tile_columns=tiling.width,
            strip_columns=strip_columns,
            across=blocks.across,
            whole=self._strip_kernels(load, tail=False),
            tail=self._strip_kernels(load, tail=True),
            src_stride=problem.src_stride,
            src_size=ELEMENTS[problem.src].size,
            rounded=bool(tiling.round_src),
            a_stride=self._rounded_row() or problem.src_stride,
            a_bits=int(8 * tiling.a_size(problem.src)),
            centre=dot.centre(format.bits, isa.extensions) if isinstance(format, BlockFormat) else 0,
            scales_rows=bool(tiling.round_src) and "scale" in problem.operands,
            operand_size=operand_size,
            run=tiling.pack_src.run if tiling.pack_src else self.target.tuning.unroll,
            pack_src=load(tiling.pack_src),
            gather_src=load(tiling.gather_src),
            gather_steps=self._gather_steps(),
            column_bytes=column_bytes,
            panel_bytes=panel * column_bytes,
            format_shift=format.steps.bit_length() - 1,
            pack_weights=load(tiling.pack_weights),
            staged_ldb=tiling.width * together * operand_size,
            staged_column_bytes=round_up(problem.depth, together) * operand_size,
            keep_staged=blocks.keep_staged,
            prefetch_distance=PREFETCH_BYTES if lone_group else tiling.width * column_bytes,
            prefetch_rate=int(2**RATE_BITS * tiling.width * format.size / blocks.rows) if tiling.pace else 0,
            block_sums_bytes=rows * self._sum_size if blocks.outer_steps < problem.depth else 0,
            zeros=Parameters.SIZE + len(pieces),
            out_stride=problem.out_stride,
            out_size=ELEMENTS[problem.out].size,
            finish=load(self.finish),
            chunk_groups=1 if blocks.across else ceil_div(FINISH_ROWS, tallest),
            shared_bias=bool(tiling.shift_bias),
            late_bias="scale" in problem.operands and ELEMENTS[problem.src].is_float,
            mul_stride=problem.mul.stride,
            mul_size=problem.mul.itemsize,
            add_stride=problem.add.stride,
            add_size=problem.add.itemsize,
            settings=FinishSettings.of(problem.activation, problem.out_zero_point),
            **offsets,
        )
        return parameters + pieces + bytes(round_up(strip_columns, 2) * self._sum_size)

    @property
    def _sum_size(self) -> int:
        return ELEMENTS[sums_of(self.problem.src)].size

    def _strip_kernels(self, load: Loader, *, tail: bool) -> bytes:
        kernels = self.tail_kernels if tail else self.kernels
        strides = self.tiling.layout.strides(
            self.problem.depth, self.problem.oc if tail else self.tiling.width
        )
        return StripKernels.pack(
            by_height=[load(kernels.get(height)) for height in range(MAX_ROWS + 1)],
            ldb=strides.ldb,
            format_block_bytes=strides.block,
        )

    def _rounded_row(self) -> int:
        """The bytes of a row of src once it is rounded to int8, or 0 if it is not."""
        size = int(self.problem.depth * self.tiling.a_size(self.problem.src)) + ROW_SCALE_BYTES
        return size if self.tiling.round_src else 0

    def _scratch(self) -> tuple[dict[str, int], int]:
        tiling, blocks = self.tiling, self.blocks
        depth = self.problem.depth
        rows = self._block_rows()
        columns = round_up(blocks.columns, tiling.width)
        operand_size = ELEMENTS[tiling.operand].size
        packed_src = gathered = staged = sums = 0
        if tiling.pack_src:
            packed_src = rows * round_up(blocks.outer_steps, tiling.pack_src.run) * operand_size
        if tiling.suits_unit:  # it reads whole registers
            packed_src += self.target.vlen // 8
        if tiling.gather_src:
            gathered = tiling.tile.rows * self._gather_steps() * ELEMENTS[self.problem.src].size
        if tiling.pack_weights:
            kept, steps = (columns, depth) if blocks.keep_staged else (tiling.width, blocks.inner_steps)
            staged = kept * round_up(steps, tiling.pack_weights.together) * operand_size
        if blocks.outer_steps < depth:
            sums = rows * columns * self._sum_size
        elif blocks.inner_steps < depth or self.finish:
            sums = (tiling.tile.rows if blocks.across else rows) * self._strip_columns() * self._sum_size
        return lay_out(packed_src=packed_src, gathered=gathered, staged=staged, sums=sums)

    def _gather_steps(self) -> int:
        """As many as L1 has room for, in whole runs."""
        tiling = self.tiling
        tuning = self.target.tuning
        steps = self.blocks.outer_steps
        room = tuning.inner_bytes // (tiling.tile.rows * ELEMENTS[self.problem.src].size)
        return round_up(
            even_blocks(steps, room, tuning.unroll) if tiling.gather_src else steps, tuning.unroll
        )

    def _block_rows(self) -> int:
        """Running across, each group makes its own pass over the weights, so several can share a block."""
        blocks = self.blocks
        height = self.tiling.tile.rows
        return (
            ACROSS_GROUPS * height
            if blocks.across and not self.tiling.pack_src
            else round_up(blocks.rows, height)
        )

    def _strip_columns(self) -> int:
        width = self.tiling.width
        return round_up(self.blocks.columns, width) if self.blocks.across else width
