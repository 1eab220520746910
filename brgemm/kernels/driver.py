"""The tile driver: the loops round the micro-kernels, for every matrix product, type and target.

    for each piece of the output that this thread takes
      for each product of a stack
        for each block of columns                       sums wait in scratch between K blocks
          for each block of rows
            for each outer K block                      src is packed here, and stays in L2
              for each strip                            a checkpoint
                for each inner K block                  weights are staged here if need be, and stay in L1
                  micro-kernel, and after the last K block the epilogue

A strip is one tile wide, and the kernel runs down it. For a shallow problem it is one group high and many
tiles wide, and the kernel runs across. The number of rows is read from the output, so one job serves many.
"""

from dataclasses import dataclass
from typing import Annotated, Generic, NamedTuple, TypeVar

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.records import Struct, Word, Words
from brgemm.isa.targets import MAX_ROWS
from brgemm.jit.routine import Routine
from brgemm.kernels.copy import CopyRowsArguments
from brgemm.kernels.epilogue import FinishArguments, FinishSettings
from brgemm.kernels.nest import SUM_BYTES
from brgemm.kernels.packing import ZERO_POINT, PackSrcArguments, PackWeightsArguments
from brgemm.kernels.tile import TileArguments
from brgemm.runtime.operands import ArrayHeader
from brgemm.runtime.shares import Share

T = TypeVar("T")
RATE_BITS = 8  # fractional bits in a prefetching rate


class Operands(NamedTuple, Generic[T]):
    """Those that change from call to call come first, since a shortcut is given only those."""

    out: T
    src: T
    mul: T
    add: T
    src_zero: T
    wei: T
    bias: T
    scale: T
    wei_zero: T


class StripKernels(Struct):
    """For one kind of strip: of whole tiles, or the narrower last one."""

    by_height: Annotated[Words, MAX_ROWS + 1]  # each micro-kernel's address
    ldb: Word
    format_block_bytes: Word  # from one block of the weights' format to the next, along IC


class Parameters(Struct):
    """Strides are in bytes, and a routine that is not used has the address 0. The pieces follow."""

    stacked: Word  # the output's axes before its last two are a stack of products, not further rows
    k: Word
    depth: Word  # k, padded to whole blocks of the weights' format
    tallest: Word  # rows in a group
    block_groups: Word  # the most in a block of rows
    block_columns: Word
    outer_steps: Word
    inner_steps: Word
    tile_columns: Word
    strip_columns: Word

    whole: StripKernels
    tail: StripKernels

    src_stride: Word
    src_size: Word  # of an element
    operand_size: Word
    run: Word  # elements of a packed row that lie together: a power of two
    pack_src: Word
    packed_src: Word  # its offset in the thread's scratch
    gather_src: Word
    gather_steps: Word  # packed at a time: whole runs
    gathered: Word  # their offset in the thread's scratch

    column_bytes: Word  # of weights, from one output channel to the next
    panel_bytes: Word
    format_steps: Word  # in a block of the weights' format
    pack_weights: Word
    staged: Word  # their offset in the thread's scratch
    keep_staged: Word  # staged weights serve every block of rows
    prefetch_distance: Word  # from a strip's own weights
    prefetch_rate: Word  # bytes for each row and step, with RATE_BITS fractional bits

    sums: Word  # their offset in the thread's scratch
    block_sums_bytes: Word  # for each column, if sums wait between outer K blocks; else 0
    zeros: Word  # the offset, from this record, of a strip's worth of zeros
    out_stride: Word
    out_size: Word
    finish: Word
    finish_groups: Word  # finished at a time
    late_bias: Word  # the epilogue adds the bias, after the scale
    mul_stride: Word
    mul_size: Word
    add_stride: Word
    add_size: Word
    settings: FinishSettings


class Piece(Struct):
    """Part of the output. Its rows are one of `row_parts` nearly equal parts."""

    product: Word
    products: Word
    row_part: Word
    row_parts: Word
    column: Word
    columns: Word


@dataclass(frozen=True)
class Driver(Routine):
    def emit(self, isa: Isa) -> Function:
        share = Share()
        _Loops(share).emit()
        return share.f


class _Groups:
    """A piece's rows, in the fewest groups that a tile can take. The first `tall` have one row more."""

    def __init__(self, first: Value, rows: Value, tallest: Value) -> None:
        self.f, self.first = rows.f, first
        self.count = self.f.ceil_div(rows, tallest)
        self.short_height = rows / self.count
        self.tall = rows - self.short_height * self.count

    def first_row(self, group: Value) -> Value:
        return self.first + group * self.short_height + self.f.min(group, self.tall)

    def height(self, group: Value) -> Value:
        return self.short_height + (group < self.tall).cast("zext", "i64")

    def alike(self, group: Value, stop: Value) -> Value:
        """How many groups from this one up to `stop` have its height."""
        return self.f.where(group < self.tall, self.f.min(self.tall, stop), stop) - group


@dataclass(frozen=True)
class _Strip:
    first_group: Value
    stop_group: Value
    row: Value
    column: Value
    columns: Value
    block_column: Value  # counted from the start of the block of columns
    step: Value  # where the outer K block starts
    steps: Value
    first_rows: Value  # whether this is the piece's first block of rows


class _Loops:
    def __init__(self, share: Share) -> None:
        self.f, self.share, self.job = share.f, share, Parameters(share.parameters)
        self.headers = Operands(*share.operands(len(Operands._fields)))
        self.data = Operands(*(header.data.get() for header in self.headers))
        out, rows = self.headers.out, self.f.variable(1)
        with self.f.loop(
            self.f.where(self.job.stacked.ne(0), 2, out.ndim), counter=self.f.variable(1)
        ) as axis:
            rows.set(rows * out.sizes[axis])
        self.rows = rows.get()

    def emit(self) -> None:
        share = self.share
        with share.pieces() as index:
            piece = Piece.at(self.job.address + Parameters.SIZE, index)
            first = self.rows * piece.row_part / piece.row_parts
            stop = self.rows * (piece.row_part + 1) / piece.row_parts
            self.groups = _Groups(first, stop - first, self.job.tallest)
            with share.blocks(piece.products, 1) as (product, _):
                self._product(piece, self._operands_of(piece.product + product))

    def _operands_of(self, product: Value) -> Operands[Value]:
        """Where the matrices of one product in a stack start."""
        f, headers, data = self.f, self.headers, self.data
        out, src, wei, rest = (
            f.variable(data.out),
            f.variable(data.src),
            f.variable(data.wei),
            f.variable(product),
        )
        axes = f.where(self.job.stacked.ne(0), headers.out.ndim, 0)
        with f.loop(axes, counter=f.variable(2)) as axis:
            index = rest % headers.out.sizes[axis]
            rest.set(rest / headers.out.sizes[axis])
            for start, header in ((out, headers.out), (src, headers.src), (wei, headers.wei)):
                with f.when(_varies_along(header, axis)):
                    start.set(start + index * header.strides[axis])
        return data._replace(out=out.get(), src=src.get(), wei=wei.get())

    def _product(self, piece: Piece, at: Operands[Value]) -> None:
        f, job, share = self.f, self.job, self.share
        groups = self.groups.count
        row_blocks = f.ceil_div(groups, job.block_groups)
        strip_columns = f.variable(0)
        with (
            share.blocks(piece.columns, job.block_columns) as (first_column, block_columns),
            share.blocks(groups, f.ceil_div(groups, row_blocks)) as (group, block_groups),
            share.blocks(job.depth, job.outer_steps) as (step, steps),
            share.blocks(block_columns, strip_columns) as (block_column, _),
        ):
            share.checkpoint()
            # A strip has whole tiles only, or else is the tail.
            strip_columns.set(f.min(job.strip_columns, block_columns - block_column))
            with f.when(strip_columns > job.tile_columns):
                strip_columns.set(strip_columns / job.tile_columns * job.tile_columns)
            strip = _Strip(
                first_group=group,
                stop_group=group + block_groups,
                row=self.groups.first_row(group),
                column=piece.column + first_column + block_column,
                columns=strip_columns.get(),
                block_column=block_column,
                step=step,
                steps=steps,
                first_rows=group.eq(0),
            )
            with f.when(job.pack_src.ne(0) & block_column.eq(0)):
                self._pack_src(strip, at)
            self._strip(strip, at)

    def _packed_row_bytes(self, strip: _Strip) -> Value:
        return ((strip.steps + self.job.run - 1) & (0 - self.job.run)) * self.job.operand_size

    def _pack_src(self, strip: _Strip, at: Operands[Value]) -> None:
        """Group by group. Packing reads a group's rows side by side, so they may first be brought into L1."""
        f, job, scratch = self.f, self.job, self.share.scratch
        gathering = job.gather_src.ne(0)
        with f.loop(strip.stop_group, counter=f.variable(strip.first_group)) as group:
            height, row = self.groups.height(group), self.groups.first_row(group)
            packed = scratch + job.packed_src + (row - strip.row) * self._packed_row_bytes(strip)
            with f.loop(strip.steps, job.gather_steps) as start:
                step, depth = strip.step + start, f.min(job.gather_steps, strip.steps - start)
                src, k = at.src + row * job.src_stride + step * job.src_size, f.min(depth, job.k - step)
                gathered, pitch = scratch + job.gathered, job.gather_steps * job.src_size
                with f.when(gathering & (k > 0)):
                    CopyRowsArguments.call(
                        job.gather_src,
                        src=src,
                        src_stride=job.src_stride,
                        dst=gathered,
                        dst_stride=pitch,
                        rows=height,
                        count=k,
                    )
                PackSrcArguments.call(
                    job.pack_src,
                    src=f.where(gathering, gathered, src),
                    stride=f.where(gathering, pitch, job.src_stride),
                    dst=packed + start * height * job.operand_size,
                    rows=height,
                    k=k,
                    depth=depth,
                    group=height,
                    zero=at.src_zero,
                )

    def _strip(self, strip: _Strip, at: Operands[Value]) -> None:
        f, job = self.f, self.job
        kernels = StripKernels(
            f.where(strip.columns >= job.tile_columns, job.whole.address, job.tail.address)
        )
        across, packed = strip.columns > job.tile_columns, job.pack_src.ne(0)
        src = at.src + strip.row * job.src_stride + strip.step * job.src_size
        a = f.where(packed, self.share.scratch + job.packed_src, src)
        a_row_bytes, run_bytes = (
            f.where(packed, self._packed_row_bytes(strip), job.src_stride),
            job.run * job.operand_size,
        )
        # Sums wait in scratch between K blocks, so out is written once and never read.
        sums = self.share.scratch + job.sums + strip.block_column * job.block_sums_bytes
        ld_sums = job.strip_columns * SUM_BYTES
        early_bias = at.bias.ne(0) & job.late_bias.eq(0)
        bias = f.where(early_bias, at.bias + strip.column * SUM_BYTES, job.address + job.zeros)
        out = at.out + strip.row * job.out_stride + strip.column * job.out_size

        with f.loop(strip.steps, job.inner_steps) as inner_step:
            step, steps = strip.step + inner_step, f.min(job.inner_steps, strip.steps - inner_step)
            first, last = step.eq(0), (step + steps).eq(job.depth)
            finishing, final = last & job.finish.ne(0), last & job.finish.eq(0)
            init, ld_init = f.where(first, bias, sums), f.where(first, 0, ld_sums)
            c, ldc = f.where(final, out, sums), f.where(final, job.out_stride, ld_sums)
            b, ldb, ahead = self._weights(strip, at, kernels, step, steps)
            row, count = f.variable(0), f.variable(0)
            with f.loop(strip.stop_group, count, f.variable(strip.first_group)) as group:
                height, alike = self.groups.height(group), self.groups.alike(group, strip.stop_group)
                count.set(f.where(across, 1, f.where(finishing, f.min(alike, job.finish_groups), alike)))
                interleaved = f.where(packed, height, 1)  # rows that take turns in a
                tiles = f.variable(count)
                with f.when(across):
                    tiles.set(strip.columns / job.tile_columns)
                TileArguments.call(
                    kernels.by_height[height],
                    a=a + row * a_row_bytes + inner_step * job.operand_size * interleaved,
                    b=b,
                    init=init + row * ld_init,
                    c=c + row * ldc,
                    k=steps,
                    n=strip.columns,
                    tiles=tiles,
                    lda=f.where(packed, run_bytes, job.src_stride),
                    ldb=ldb,
                    ld_init=ld_init,
                    ldc=ldc,
                    a_run=run_bytes * interleaved,
                    b_panel=job.panel_bytes,
                    a_move=f.where(across, 0, a_row_bytes * height),
                    b_move=f.where(across, job.tile_columns * job.column_bytes, 0),
                    init_move=f.where(across, job.tile_columns * SUM_BYTES, ld_init * height),
                    c_move=f.where(across, job.tile_columns * SUM_BYTES, ldc * height),
                    ahead=ahead + (row * steps * job.prefetch_rate >> RATE_BITS),
                    ahead_step=height * job.prefetch_rate + (2**RATE_BITS - 1) >> RATE_BITS,
                )
                with f.when(finishing):
                    self._finish(strip, at, sums + row * ld_sums, strip.row + row, count * height)
                row.set(row + count * height)

    def _weights(
        self, strip: _Strip, at: Operands[Value], kernels: StripKernels, step: Value, steps: Value
    ) -> tuple[Value, Value, Value]:
        """One inner block of weights: its address, its row stride, and what to prefetch meanwhile."""
        f, job = self.f, self.job
        start = at.wei + strip.column * job.column_bytes
        b, ldb = f.variable(start), f.variable(kernels.ldb)
        with f.when(step > 0):
            b.set(start + step / job.format_steps * kernels.format_block_bytes)
        with f.when(job.pack_weights.ne(0)):
            pitch = job.tile_columns * job.operand_size
            kept_at = strip.block_column * job.depth * job.operand_size + step * pitch
            staged = self.share.scratch + job.staged + job.keep_staged * kept_at
            with f.when(strip.first_rows | job.keep_staged.eq(0)):
                zero = _moved(at.wei_zero, strip.column * ELEMENTS[ZERO_POINT].size)
                PackWeightsArguments.call(
                    job.pack_weights, src=b, stride=ldb, dst=staged, k=steps, n=strip.columns, zero=zero
                )
            b.set(staged)
            ldb.set(pitch)
        rows = self.groups.first_row(strip.stop_group) - strip.row
        return b, ldb, start + job.prefetch_distance + (step * rows * job.prefetch_rate >> RATE_BITS)

    def _finish(self, strip: _Strip, at: Operands[Value], sums: Value, row: Value, rows: Value) -> None:
        job, column = self.job, strip.column
        FinishArguments.call(
            job.finish,
            sums=sums,
            ld_sums=job.strip_columns * SUM_BYTES,
            out=at.out + row * job.out_stride + column * job.out_size,
            ld_out=job.out_stride,
            rows=rows,
            n=strip.columns,
            scale=_moved(at.scale, column * SUM_BYTES),
            bias=self.f.where(job.late_bias.ne(0), _moved(at.bias, column * SUM_BYTES), 0),
            mul=_moved(at.mul, row * job.mul_stride + column * job.mul_size),
            ld_mul=job.mul_stride,
            mul_size=job.mul_size,
            add=_moved(at.add, row * job.add_stride + column * job.add_size),
            ld_add=job.add_stride,
            add_size=job.add_size,
            settings=job.settings.address,
        )


def _varies_along(header: ArrayHeader, axis: Value) -> Value:
    """False where the array is broadcast. `axis` counts from the last."""
    return header.address.f.where(axis < header.ndim, header.sizes[axis], 1) > 1


def _moved(optional: Value, offset: Int) -> Value:
    """A pointer plus an offset, unless it is null."""
    return optional.f.where(optional.ne(0), optional + offset, 0)
