"""The driver of a public kernel's Python call, which runs a descriptor on the tiles that bundles carry.

    for each piece: a block of rows, in one strip of columns
      for each block of the batch, and of k       a checkpoint. That much of b stays in L1
        micro-kernel
      the epilogue

Each sum takes its terms in order, so the bits are those of the descriptor's own compiled function.
"""

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.records import Float, Struct, Word
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.epilogue import FinishArguments, FinishSettings
from brgemm.kernels.micro.strips import Matrix, Strip, StripTiles
from brgemm.kernels.micro.tile import Hop
from brgemm.kernels.moves.packing import PackSrcArguments, PackWeightsArguments
from brgemm.runtime.shares import Share

T = TypeVar("T")
BATCH = -3  # an axis


class Operands(NamedTuple, Generic[T]):
    c: T
    a: T
    b: T
    bias: T
    starts: T  # for each product, a Hop from the start of a and b. If it is absent, a and b are stacks


class Factor(Struct):
    """About a or b."""

    size: Word  # of an element
    ld: Word  # in bytes
    packer: Word  # the address of what converts it to the operand type, or 0
    packed: Word  # its offset in scratch
    ld_packed: Word
    zero_point: Word  # its offset from the parameters: int16, for b one for each column of a strip


class Parameters(Struct):
    m: Word
    n: Word
    k: Word
    block_rows: Word
    inner_count: Word  # products in a block of the batch. It is 1 if k is cut, or anything is packed
    inner_steps: Word
    a: Factor
    b: Factor
    a_run: Word
    c_size: Word
    ldc: Word

    from_bias: Word  # the sums start from the bias ...
    from_c: Word  # ... or from c. Integers may start from both
    alpha: Float
    beta: Float
    sums: Word  # offsets in scratch
    old: Word
    hops: Word

    tiles: StripTiles
    scale_old: Word  # addresses: of the epilogues that give c * beta ...
    add_old: Word  # ... that add the sums * alpha to it; both 0 if c is not needed ...
    finish: Word  # ... and of the last one, which is 0 if the sums are the result
    settings: FinishSettings


@dataclass(frozen=True)
class BatchDriver(Routine):
    sums: str  # their type

    def emit(self, isa: Isa) -> Function:
        share = Share()
        _Loops(share, isa, self.sums).emit()
        return share.f


@dataclass(frozen=True)
class _Piece:
    row: Value
    rows: Value
    column: Value
    columns: Value
    c: Matrix
    bias: Value  # null if there is none


class _Loops:
    def __init__(self, share: Share, isa: Isa, type: str) -> None:
        self.f = share.f
        self.share = share
        self.job = Parameters(share.parameters)
        self.type = type
        self.sum_size = ELEMENTS[type].size
        self.lanes = isa.vector(self.f, isa.lmuls[-1])
        self.headers = Operands(*share.operands(len(Operands._fields)))
        self.sums = Matrix(share.scratch + self.job.sums, self.job.tiles.width * self.sum_size)

    def emit(self) -> None:
        f, job, share, headers = self.f, self.job, self.share, self.headers
        count = f.where(headers.starts.data.ne(0), headers.starts.size(-2), headers.a.size(BATCH))
        strips = f.ceil_div(job.n, job.tiles.width)
        bias = headers.bias.data.get()
        with share.pieces() as index:
            row, column = index / strips * job.block_rows, index % strips * job.tiles.width
            piece = _Piece(
                row=row,
                rows=f.min(job.block_rows, job.m - row),
                column=column,
                columns=f.min(job.tiles.width, job.n - column),
                c=Matrix(headers.c.data + row * job.ldc + column * job.c_size, job.ldc),
                bias=f.where(bias.ne(0), bias + column * self.sum_size, 0),
            )
            # An empty batch takes one turn too, to start its sums.
            with (
                share.blocks(f.max(count, 1), job.inner_count) as (product, products),
                share.blocks(job.k, job.inner_steps) as (step, steps),
            ):
                share.checkpoint()
                with f.when((product | step).eq(0)):
                    self._start(piece)
                with f.when(count > 0):
                    self._multiply(piece, product, products, step, steps)
            self._finish(piece)

    def _start(self, piece: _Piece) -> None:
        f, job = self.f, self.job
        with f.loop(piece.rows) as row:
            for column, lanes in self.lanes.sweep(piece.columns):
                offset = column * self.sum_size
                start = f.variable(lanes.zero(self.type))
                with f.when(job.from_bias.ne(0)):
                    start.set(lanes.load(piece.bias + offset, self.type))
                with f.when(job.from_c.ne(0)):
                    old = lanes.load(piece.c.start + row * piece.c.row + offset, self.type)
                    start.set(old if old.is_float else start + old)
                lanes.store(self.sums.start + row * self.sums.row + offset, start.get())

    def _offsets(self, product: Value) -> tuple[Value, Value]:
        """Of one product's a and b."""
        a, b = (self.f.variable(product * x.stride(BATCH)) for x in (self.headers.a, self.headers.b))
        with self.f.when(self.headers.starts.data.ne(0)):
            start = Hop.at(self.headers.starts.data, product)
            a.set(start.a)
            b.set(start.b)
        return a.get(), b.get()

    def _multiply(self, piece: _Piece, first: Value, products: Value, step: Value, steps: Value) -> None:
        f, job = self.f, self.job
        hops = self.share.scratch + self.job.hops
        with f.loop(products - 1) as index:
            hop = Hop.at(hops, index)
            here, following = (self._offsets(first + index + i) for i in (0, 1))
            hop.a.set(following[0] - here[0])
            hop.b.set(following[1] - here[1])
        a_offset, b_offset = self._offsets(first)
        a = Matrix(self.headers.a.data + a_offset + piece.row * job.a.ld + step * job.a.size, job.a.ld)
        b = Matrix(self.headers.b.data + b_offset + step * job.b.ld + piece.column * job.b.size, job.b.ld)
        packed_a, packed_b = (Matrix(self.share.scratch + x.packed, x.ld_packed) for x in (job.a, job.b))
        a_zero, b_zero = (job.address + x.zero_point for x in (job.a, job.b))
        with f.when(job.a.packer.ne(0)):
            PackSrcArguments.call(
                job.a.packer,
                src=a.start,
                stride=a.row,
                dst=packed_a.start,
                rows=piece.rows,
                k=steps,
                depth=job.inner_steps,
                group=1,
                zero=a_zero,
            )
        with f.when(job.b.packer.ne(0)):
            PackWeightsArguments.call(
                job.b.packer,
                src=b.start,
                stride=b.row,
                dst=packed_b.start,
                k=steps,
                n=piece.columns,
                zero=b_zero,
            )
        Strip(job.tiles.of(piece.columns), rows=piece.rows, columns=piece.columns).multiply(
            a=replace(a.unless(job.a.packer.ne(0), packed_a), plane=job.a_run),
            b=b.unless(job.b.packer.ne(0), packed_b),
            init=self.sums,
            c=self.sums,
            k=steps,
            hop_count=products - 1,
            hops=hops,
        )

    def _finish(self, piece: _Piece) -> None:
        f, job = self.f, self.job
        old = replace(self.sums, start=self.share.scratch + job.old)
        with_old = job.scale_old.ne(0)

        def finish(routine: Value, sums: Matrix, out: Matrix, **operands: Int) -> None:
            FinishArguments.call(
                routine,
                sums=sums.start,
                ld_sums=sums.row,
                out=out.start,
                ld_out=out.row,
                rows=piece.rows,
                n=piece.columns,
                settings=job.settings.address,
                **operands,
            )

        with f.when(job.finish.eq(0)), f.loop(piece.rows) as row:
            for column, lanes in self.lanes.sweep(piece.columns):
                sums = lanes.load(self.sums.start + row * self.sums.row + column * self.sum_size, self.type)
                lanes.store(piece.c.start + row * piece.c.row + column * self.sum_size, sums)
        with f.when(with_old):
            finish(job.scale_old, piece.c, old, row_scale=job.beta.address)
            finish(
                job.add_old,
                self.sums,
                old,
                row_scale=job.alpha.address,
                add=old.start,
                ld_add=old.row,
                add_size=ELEMENTS["float32"].size,
            )
        with f.when(job.finish.ne(0)):
            alpha = f.where(with_old, 0, job.alpha.address)
            bias = f.where(job.from_bias.ne(0), 0, piece.bias)
            finish(job.finish, self.sums.unless(with_old, old), piece.c, row_scale=alpha, bias=bias)
