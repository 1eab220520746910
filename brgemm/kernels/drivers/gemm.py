"""The tile driver: the loops round the micro-kernels, for every matrix product, type and target.

    for each piece of the output that this thread takes
      for each product of a stack
        for each block of columns                       sums wait in scratch between K blocks
          for each block of rows
            for each outer K block                      src is packed here, and stays in L2
              for each strip                            a checkpoint
                for each inner K block                  weights are staged here if need be, and stay in L1
                  micro-kernel, and after the last K block the epilogue

A strip is one tile wide, and the kernel runs down it. For a shallow problem it is many tiles wide, and
the kernel runs across. The number of rows is read from the output, so one job serves many.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.records import WORD, Pointer, Struct, Word
from brgemm.jit.routine import Routine
from brgemm.kernels.gemm_record import RATE_BITS, Operands, Parameters, Piece, StripKernels, output_rows
from brgemm.kernels.micro.epilogue import FinishArguments
from brgemm.kernels.micro.nest import SUM_BYTES
from brgemm.kernels.micro.strips import Groups
from brgemm.kernels.micro.tile import TileArguments
from brgemm.kernels.moves.copy import CopyRowsArguments
from brgemm.kernels.moves.packing import ZERO_POINT, PackSrcArguments, PackWeightsArguments
from brgemm.kernels.moves.rounding import ROW_SCALE_BYTES
from brgemm.runtime.operands import ArrayHeader
from brgemm.runtime.shares import Share


@dataclass(frozen=True)
class Driver(Routine):
    sum_size: int = SUM_BYTES

    def emit(self, isa: Isa) -> Function:
        share = Share()
        _Loops(share, self.sum_size).emit()
        return share.f


@dataclass(frozen=True)
class _Block:
    """A block of rows, over one outer K block."""

    first_group: Value
    stop_group: Value
    row: Value
    rows: Value
    step: Value
    steps: Value
    a: Value  # its src as the kernels read it, packed or in place
    a_row_bytes: Value  # what each row adds to that address, from one group to the next
    lda: Value


@dataclass(frozen=True)
class _Strip:
    column: Value
    columns: Value
    tiles: Value  # side by side
    block_column: Value  # counted from the start of the block of columns
    kernels: StripKernels
    weights: Value


class _Band(Struct):
    """Groups of one height, which one call of a micro-kernel computes. A block has two bands at most."""

    groups: Word
    height: Word
    row: Word  # counted from the start of the block
    a: Pointer
    a_bits: Word  # for each step along IC
    a_run: Word
    a_move: Word
    ahead_step: Word


class _Loops:
    def __init__(self, share: Share, sum_size: int) -> None:
        self.sum_size = sum_size
        self.f = share.f
        self.share = share
        self.job = Parameters(share.parameters)
        self.headers = Operands(*share.operands(len(Operands._fields)))
        self.data = Operands(*(header.data.get() for header in self.headers))
        bias = self.f.where(self.job.shared_bias.ne(0), share.shared_scratch, self.data.bias)
        self.data = self.data._replace(bias=bias)
        self.rows = output_rows(self.headers.out, self.job)

    def emit(self) -> None:
        share = self.share
        with share.pieces() as index:
            piece = Piece.at(self.job.address + Parameters.SIZE, index)
            first = self.rows * piece.row_part / piece.row_parts
            stop = self.rows * (piece.row_part + 1) / piece.row_parts
            self.groups = Groups(stop - first, tallest=self.job.tallest, fills=self.job.fills, first=first)
            with share.blocks(piece.products, 1) as (product, _):
                self._product(piece, self._operands_of(piece.product + product))

    def _operands_of(self, product: Value) -> Operands[Value]:
        """Where the matrices of one product in a stack start."""
        f, headers, data = self.f, self.headers, self.data
        out, src, wei = map(f.variable, (data.out, data.src, data.wei))
        rest = f.variable(product)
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
        with (
            share.blocks(piece.columns, job.block_columns) as (first_column, block_columns),
            share.blocks(groups, f.ceil_div(groups, row_blocks)) as (group, block_groups),
            share.blocks(job.depth, job.outer_steps) as (step, steps),
        ):
            block = self._block(at, group, group + block_groups, step, steps)
            bands = self._bands(block)
            columns = f.variable(0)
            with share.blocks(block_columns, columns) as (block_column, _):
                share.checkpoint()
                with f.when(job.pack_src.ne(0) & block_column.eq(0)):
                    self._pack_src(block, at)
                strip = self._strip_at(at, piece.column + first_column, block_column, block_columns)
                columns.set(strip.columns)
                self._compute(block, bands, strip, at)

    def _strip_at(self, at: Operands[Value], first_column: Value, block_column: Value, stop: Value) -> _Strip:
        """A strip has whole tiles only, or else is the tail."""
        f, job = self.f, self.job
        column = first_column + block_column
        columns = f.variable(f.min(job.strip_columns, stop - block_column))
        tiles = f.variable(1)
        with f.when(columns > job.tile_columns):
            tiles.set(columns / job.tile_columns)
            columns.set(tiles * job.tile_columns)
        return _Strip(
            column=column,
            columns=columns.get(),
            tiles=tiles.get(),
            block_column=block_column,
            kernels=StripKernels(f.where(columns >= job.tile_columns, job.whole.address, job.tail.address)),
            weights=at.wei + column * job.column_bytes,
        )

    def _block(
        self, at: Operands[Value], group: Value, stop_group: Value, step: Value, steps: Value
    ) -> _Block:
        f, job = self.f, self.job
        row = self.groups.first_row(group)
        packed = job.pack_src.ne(0)
        src = f.where(job.rounded.ne(0), self.share.shared_scratch, at.src)
        src = src + row * job.a_stride + (step * job.a_bits >> 3)
        whole_runs = (steps + job.run - 1) & (0 - job.run)
        return _Block(
            first_group=group,
            stop_group=stop_group,
            row=row,
            rows=self.groups.first_row(stop_group) - row,
            step=step,
            steps=steps,
            a=f.where(packed, self.share.scratch + job.packed_src, src),
            a_row_bytes=f.where(packed, whole_runs * job.operand_size, job.a_stride),
            lda=f.where(packed, job.run * job.operand_size, job.a_stride),
        )

    def _bands(self, block: _Block) -> tuple[Value, Value]:
        """The first band, and the end of the last. All that they hold is the same for every strip."""
        f, job = self.f, self.job
        first = f.stack(f"[{2 * _Band.SIZE} x i8]", WORD)
        end = f.variable(first)
        count = f.variable(0)
        with f.loop(block.stop_group, count, f.variable(block.first_group)) as group:
            band = _Band(end)
            height = self.groups.height(group)
            row = self.groups.first_row(group) - block.row
            a_bits = job.a_bits * f.where(job.pack_src.ne(0), height, 1)  # packed rows take turns
            count.set(self.groups.alike(group, block.stop_group))
            band.groups.set(count)
            band.height.set(height)
            band.row.set(row)
            band.a.set(block.a + row * block.a_row_bytes)
            band.a_bits.set(a_bits)
            band.a_run.set(a_bits * job.run >> 3)
            band.a_move.set(height * block.a_row_bytes)
            band.ahead_step.set(height * job.prefetch_rate + (2**RATE_BITS - 1) >> RATE_BITS)
            end.set(end + _Band.SIZE)
        return first, end.get()

    def _pack_src(self, block: _Block, at: Operands[Value]) -> None:
        """Group by group. Packing reads a group's rows side by side, so they may first be brought into L1."""
        f, job = self.f, self.job
        scratch = self.share.scratch
        gathering = job.gather_src.ne(0)
        with f.loop(block.stop_group, counter=f.variable(block.first_group)) as group:
            height = self.groups.height(group)
            row = self.groups.first_row(group)
            packed = block.a + (row - block.row) * block.a_row_bytes
            with f.loop(block.steps, job.gather_steps) as start:
                step = block.step + start
                depth = f.min(job.gather_steps, block.steps - start)
                src = at.src + row * job.src_stride + step * job.src_size
                k = f.min(depth, job.k - step)
                gathered = scratch + job.gathered
                pitch = job.gather_steps * job.src_size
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

    def _compute(self, block: _Block, bands: tuple[Value, Value], strip: _Strip, at: Operands[Value]) -> None:
        f, job = self.f, self.job
        # Sums wait in scratch between K blocks, so out is written once and never read.
        sums = self.share.scratch + job.sums + strip.block_column * job.block_sums_bytes
        ld_sums = job.strip_columns * self.sum_size
        init, ld_init = f.variable(sums), f.variable(ld_sums)
        with f.when(block.step.eq(0)):
            early_bias = at.bias.ne(0) & job.late_bias.eq(0)
            init.set(f.where(early_bias, at.bias + strip.column * self.sum_size, job.address + job.zeros))
            ld_init.set(0)

        with f.loop(block.steps, job.inner_steps) as inner_step:
            step, steps = block.step + inner_step, f.min(job.inner_steps, block.steps - inner_step)
            last = (step + steps).eq(job.depth)
            c = f.variable(sums)
            ldc = f.variable(ld_sums)
            with f.when(last), f.when(job.finish.eq(0)):
                c.set(at.out + block.row * job.out_stride + strip.column * job.out_size)
                ldc.set(job.out_stride)
            b, ldb = self._weights(block, strip, at, step, steps)
            finishing = last & job.finish.ne(0)

            with _each_band(*bands) as band, self._chunks(band, finishing) as (a, row, groups):
                height = band.height.get()
                tiles = f.variable(groups)
                a_move = f.variable(band.a_move)
                b_move = f.variable(0)
                c_row = f.variable(row)
                init_move, c_move = f.variable(ld_init * height), f.variable(ldc * height)
                with f.when(job.across.ne(0)):
                    c_row.set(f.where(finishing, 0, row))  # there is one K block, so no sums need keeping
                    tiles.set(strip.tiles)
                    a_move.set(0)
                    b_move.set(job.tile_columns * job.column_bytes)
                    init_move.set(job.tile_columns * self.sum_size)
                    c_move.set(init_move)
                ahead = f.variable(strip.weights)
                with f.when(band.ahead_step.ne(0)):
                    done = f.where(job.across.ne(0), 0, step * block.rows + row * steps)
                    ahead.set(ahead + job.prefetch_distance + (done * job.prefetch_rate >> RATE_BITS))
                TileArguments.call(
                    strip.kernels.by_height[height],
                    a=a + (inner_step * band.a_bits >> 3),
                    b=b,
                    init=init + row * ld_init,
                    c=c + c_row * ldc,
                    k=steps,
                    n=strip.columns,
                    tiles=tiles,
                    lda=block.lda,
                    ldb=ldb,
                    ld_init=ld_init,
                    ldc=ldc,
                    a_run=band.a_run,
                    b_panel=job.panel_bytes,
                    a_move=a_move,
                    b_move=b_move,
                    init_move=init_move,
                    c_move=c_move,
                    ahead=ahead,
                    ahead_step=band.ahead_step,
                )
                with f.when(finishing):
                    self._finish(strip, at, sums + c_row * ld_sums, block.row + row, groups * height)
            init.set(sums)
            ld_init.set(ld_sums)

    @contextmanager
    def _chunks(self, band: _Band, finishing: Value) -> Iterator[tuple[Value, Value, Value]]:
        """The whole band; or few groups at a time, if the kernel runs across or their sums must stay in L1.

        Gives their src, their first row, and how many groups they are.
        """
        f = self.f
        a = f.variable(band.a)
        row = f.variable(band.row)
        left = f.variable(band.groups)
        again = f.variable(f.value(1, "i1"))
        with f.repeat(again):
            groups = f.variable(left)
            with f.when(finishing | self.job.across.ne(0)):
                groups.set(f.min(left, self.job.chunk_groups))
            yield a, row, groups
            left.set(left - groups)
            again.set(left > 0)
            with f.when(again):
                a.set(a + groups * band.a_move)
                row.set(row + groups * band.height)

    def _weights(
        self, block: _Block, strip: _Strip, at: Operands[Value], step: Value, steps: Value
    ) -> tuple[Value, Value]:
        """One inner block of weights, and its row stride."""
        f, job = self.f, self.job
        b = f.variable(strip.weights + (step >> job.format_shift) * strip.kernels.format_block_bytes)
        ldb = f.variable(strip.kernels.ldb)
        with f.when(job.pack_weights.ne(0)):
            pitch = job.tile_columns * job.operand_size
            kept_at = strip.block_column * job.staged_column_bytes + step * pitch
            staged = self.share.scratch + job.staged + job.keep_staged * kept_at
            with f.when(block.first_group.eq(0) | job.keep_staged.eq(0)):
                zero = _moved(at.wei_zero, strip.column * ELEMENTS[ZERO_POINT].size)
                PackWeightsArguments.call(
                    job.pack_weights, src=b, stride=ldb, dst=staged, k=steps, n=strip.columns, zero=zero
                )
            b.set(staged)
            ldb.set(job.staged_ldb)
        return b, ldb

    def _finish(self, strip: _Strip, at: Operands[Value], sums: Value, row: Value, rows: Value) -> None:
        job = self.job
        column = strip.column
        row_scale = self.f.variable(self.f.value(0, "ptr"))
        with self.f.when(job.scales_rows.ne(0)):
            row_scale.set(self.share.shared_scratch + ((row + 1) * job.a_stride - ROW_SCALE_BYTES))
        FinishArguments.call(
            job.finish,
            sums=sums,
            ld_sums=job.strip_columns * self.sum_size,
            out=at.out + row * job.out_stride + column * job.out_size,
            ld_out=job.out_stride,
            rows=rows,
            n=strip.columns,
            row_scale=row_scale,
            ld_row_scale=job.a_stride,
            scale=_moved(at.scale, column * ELEMENTS["float32"].size),
            bias=self.f.where(job.late_bias.ne(0), _moved(at.bias, column * self.sum_size), 0),
            mul=_moved(at.mul, row * job.mul_stride + column * job.mul_size),
            ld_mul=job.mul_stride,
            mul_size=job.mul_size,
            add=_moved(at.add, row * job.add_stride + column * job.add_size),
            ld_add=job.add_stride,
            add_size=job.add_size,
            settings=job.settings.address,
        )


@contextmanager
def _each_band(first: Value, end: Value) -> Iterator[_Band]:
    f = first.f
    address = f.variable(first)
    again = f.variable(f.value(1, "i1"))
    with f.repeat(again):
        yield _Band(address)
        address.set(address + _Band.SIZE)
        again.set(address.ne(end))


def _varies_along(header: ArrayHeader, axis: Value) -> Value:
    """False where the array is broadcast. `axis` counts from the last."""
    return header.address.f.where(axis < header.ndim, header.sizes[axis], 1) > 1


def _moved(optional: Value, offset: Int) -> Value:
    """A pointer plus an offset, unless it is null."""
    return optional.f.where(optional.ne(0), optional + offset, 0)
