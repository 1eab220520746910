"""From a plan to a job: the driver's parameters, and the scratch that it needs."""

from dataclasses import dataclass
from itertools import accumulate

from brgemm.arrays import Array
from brgemm.integers import ceil_div, round_up
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.formats import FORMATS, BlockFormat
from brgemm.isa.targets import MAX_ROWS
from brgemm.jit.routine import Routine
from brgemm.kernels.drivers.gemm import Driver
from brgemm.kernels.gemm_record import RATE_BITS, Operands, Parameters, Piece, StripKernels
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.epilogue import FinishSettings
from brgemm.kernels.micro.nest import SUM_BYTES
from brgemm.kernels.moves.rounding import ROW_SCALE_BYTES
from brgemm.primitives.common.options import Options
from brgemm.primitives.gemm.blocks import even_blocks
from brgemm.primitives.gemm.plan import Schedule
from brgemm.primitives.gemm.problem import Problem
from brgemm.primitives.weights.layout import Panels
from brgemm.runtime import selection
from brgemm.runtime.job import Job, Work

PREFETCH_BYTES = 8192  # about a busy DRAM's latency times one core's bandwidth
FINISH_ROWS = 24  # few enough that their sums are still in L1
ACROSS_GROUPS = 16
SCRATCH_ALIGNMENT = 128
ROUNDED_BY_A_THREAD = 1024  # the fewest elements of src that repay handing them to another


@dataclass(frozen=True)
class Scratch:
    """The offset of each part of a thread's scratch, and its size. Packed src comes first."""

    gathered: int
    staged: int
    sums: int
    size: int


def scratch_for(problem: Problem, schedule: Schedule) -> Scratch:
    tiling, blocks, depth = schedule.tiling, schedule.blocks, problem.depth
    rows, columns = _block_rows(schedule), round_up(blocks.columns, tiling.width)
    operand_size = ELEMENTS[tiling.operand].size
    packed_src = gathered = staged = sums = 0
    if tiling.pack_src:
        packed_src = rows * round_up(blocks.outer_steps, tiling.pack_src.run) * operand_size
    if tiling.gather_src:
        gathered = tiling.tile.rows * _gather_steps(problem, schedule) * ELEMENTS[problem.src].size
    if tiling.pack_weights:
        kept, steps = (columns, depth) if blocks.keep_staged else (tiling.width, blocks.inner_steps)
        staged = kept * round_up(steps, tiling.pack_weights.together) * operand_size
    if blocks.outer_steps < depth:
        sums = rows * columns * SUM_BYTES
    elif blocks.inner_steps < depth or schedule.finish:
        sums = (tiling.tile.rows if blocks.across else rows) * _strip_columns(schedule) * SUM_BYTES
    return Scratch(
        *accumulate(round_up(size, SCRATCH_ALIGNMENT) for size in (packed_src, gathered, staged, sums))
    )


def _gather_steps(problem: Problem, schedule: Schedule) -> int:
    """As many as L1 has room for, in whole runs."""
    tiling, tuning, steps = schedule.tiling, schedule.target.tuning, schedule.blocks.outer_steps
    room = tuning.inner_bytes // (tiling.tile.rows * ELEMENTS[problem.src].size)
    return round_up(even_blocks(steps, room, tuning.unroll) if tiling.gather_src else steps, tuning.unroll)


def _block_rows(schedule: Schedule) -> int:
    """Running across, each group makes its own pass over the weights, so several can share a block."""
    blocks, height = schedule.blocks, schedule.tiling.tile.rows
    return (
        ACROSS_GROUPS * height
        if blocks.across and not schedule.tiling.pack_src
        else round_up(blocks.rows, height)
    )


def _strip_columns(schedule: Schedule) -> int:
    width = schedule.tiling.width
    return round_up(schedule.blocks.columns, width) if schedule.blocks.across else width


def make_job(problem: Problem, schedule: Schedule, operands: Operands[Array | None], options: Options) -> Job:
    """Loads the schedule's code. The job runs any operands that have these strides."""
    isa, tiling, blocks = schedule.target.isa, schedule.tiling, schedule.blocks
    machine, scratch = selection.machine(schedule.target, schedule.way), scratch_for(problem, schedule)

    def address(routine: Routine | None) -> int:
        return machine.address(routine, isa) if routine else 0

    def strip_kernels(*, tail: bool) -> bytes:
        kernels = schedule.tail_kernels if tail else schedule.kernels
        strides = tiling.layout.strides(problem.depth, problem.oc if tail else tiling.width)
        return StripKernels.pack(
            by_height=[address(kernels.get(height)) for height in range(MAX_ROWS + 1)],
            ldb=strides.ldb,
            format_block_bytes=strides.block,
        )

    def row_stride(array: Array | None) -> int:
        return 0 if array is None else array.strides[-2]

    def element_size(array: Array | None) -> int:
        return 0 if array is None else array.itemsize

    format, tallest = FORMATS[problem.format], tiling.tile.rows
    rows, strip_columns = _block_rows(schedule), _strip_columns(schedule)
    column_bytes = tiling.layout.strides(problem.depth, tiling.width).column
    panel = tiling.layout.width if isinstance(tiling.layout, Panels) else schedule.target.panel
    # While a strip is computed the next is prefetched. A lone group uses weights as fast as they come, so it
    # only runs a little ahead in its own panel.
    lone_group = isinstance(tiling.layout, Panels) and blocks.rows <= tallest
    operand_size = ELEMENTS[tiling.operand].size
    together = tiling.pack_weights.together if tiling.pack_weights else 1
    _, first, second = activations.split(problem.activation)
    pieces = b"".join(Piece.pack(**piece._asdict()) for piece in schedule.pieces)
    rounded_row = int(problem.depth * tiling.a_size(problem.src)) + ROW_SCALE_BYTES if tiling.round_src else 0
    most_rows, threads = problem.row_class(schedule.target)[-1], len(schedule.shares)
    rounded_elements = most_rows * problem.depth if tiling.round_src else 0
    parameters = Parameters.pack(
        stacked=problem.stacked,
        k=problem.ic,
        depth=problem.depth,
        tallest=tallest,
        block_groups=rows // tallest,
        block_columns=blocks.columns,
        outer_steps=blocks.outer_steps,
        inner_steps=blocks.inner_steps,
        tile_columns=tiling.width,
        strip_columns=strip_columns,
        across=blocks.across,
        whole=strip_kernels(tail=False),
        tail=strip_kernels(tail=True),
        src_stride=problem.src_stride,
        src_size=ELEMENTS[problem.src].size,
        rounded=bool(tiling.round_src),
        a_stride=rounded_row or problem.src_stride,
        a_bits=int(8 * tiling.a_size(problem.src)),
        centre=format.centre if isinstance(format, BlockFormat) else 0,
        scales_rows=bool(tiling.round_src) and "scale" in problem.operands,
        operand_size=operand_size,
        run=schedule.target.tuning.unroll,
        pack_src=address(tiling.pack_src),
        packed_src=0,
        gather_src=address(tiling.gather_src),
        gather_steps=_gather_steps(problem, schedule),
        gathered=scratch.gathered,
        column_bytes=column_bytes,
        panel_bytes=panel * column_bytes,
        format_shift=format.steps.bit_length() - 1,
        pack_weights=address(tiling.pack_weights),
        staged=scratch.staged,
        staged_ldb=tiling.width * together * operand_size,
        staged_column_bytes=round_up(problem.depth, together) * operand_size,
        keep_staged=blocks.keep_staged,
        prefetch_distance=PREFETCH_BYTES if lone_group else tiling.width * column_bytes,
        prefetch_rate=int(2**RATE_BITS * tiling.width * format.size / blocks.rows) if tiling.pace else 0,
        sums=scratch.sums,
        block_sums_bytes=rows * SUM_BYTES if blocks.outer_steps < problem.depth else 0,
        zeros=Parameters.SIZE + len(pieces),
        out_stride=row_stride(operands.out),
        out_size=element_size(operands.out),
        finish=address(schedule.finish),
        chunk_groups=1 if blocks.across else ceil_div(FINISH_ROWS, tallest),
        shared_bias=bool(tiling.shift_bias),
        late_bias=operands.scale is not None and ELEMENTS[problem.src].is_float,
        mul_stride=row_stride(operands.mul),
        mul_size=element_size(operands.mul),
        add_stride=row_stride(operands.add),
        add_size=element_size(operands.add),
        settings=FinishSettings.pack(first=first, second=second, zero_point=problem.out_zero_point),
    )
    zeros = bytes(round_up(strip_columns, 2) * SUM_BYTES)
    work = Work(
        driver=Driver(),
        operands=len(operands),
        multiply_adds=problem.multiply_adds,
        between_checkpoints=rows * strip_columns * blocks.outer_steps,
        threads=threads,
        pieces=len(schedule.pieces),
        scratch=scratch.size,
        scalable=schedule.scalable,
        prepare=tiling.round_src or tiling.shift_bias,
        prepare_threads=max(1, min(threads, rounded_elements // ROUNDED_BY_A_THREAD)),
        shared_scratch=problem.oc * SUM_BYTES if tiling.shift_bias else most_rows * rounded_row,
    )
    return Job(machine, isa, work, parameters + pieces + zeros, threads=options.threads)
