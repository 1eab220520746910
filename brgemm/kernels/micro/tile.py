"""The micro-kernel that drivers call: c = init + the sum of a[i] @ b[i], one register tile after another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Value, Variable
from brgemm.isa.records import Pointer, Signature, Struct, Word
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.matrix_product import RUNS_AN_ITERATION, MatrixProduct, TwinNest, UnitNest
from brgemm.kernels.micro.nest import SUM_BYTES, Nest, TileShape
from brgemm.kernels.micro.schedules import Factors, Prefetcher


class Hop(Struct):
    """The bytes from one product's factors to those of the next in its batch."""

    a: Word
    b: Word


class TileArguments(Signature, optional_from="hop_count"):
    """Of every micro-kernel. Strides and moves are in bytes."""

    a: Pointer  # (rows, k)
    b: Pointer  # (k, n), in the product's format
    init: Pointer  # (rows, n) sums to start from. It may be c
    c: Pointer  # (rows, n) sums
    k: Word  # at least 1
    n: Word  # read only by a ragged tile
    tiles: Word  # how many to compute
    lda: Word
    ldb: Word
    ld_init: Word  # 0 for a bias
    ldc: Word
    a_run: Word  # from one run of `unroll` elements in a row of a to the next
    b_panel: Word  # from one panel of b to the next
    a_move: Word  # from one tile to the next
    b_move: Word
    init_move: Word
    c_move: Word
    ahead: Pointer  # where prefetching starts
    ahead_step: Word  # how far it moves on for each step
    hop_count: Word  # products in the batch, less one. Only a `Tile` takes more than one
    hops: Pointer  # to that many Hops
    init_plane: Word  # from one plane of columns to the next, if the `Tile` has planes
    c_plane: Word

    @contextmanager
    def each_tile(self) -> Iterator[None]:
        """A loop over the tiles, in which a, b, init and c point at the present one."""
        with self.f.loop(self.tiles):
            yield
            self.a.set(self.a + self.a_move)
            self.b.set(self.b + self.b_move)
            self.init.set(self.init + self.init_move)
            self.c.set(self.c + self.c_move)

    @contextmanager
    def each_product(self) -> Iterator[tuple[Value, Value]]:
        """A loop over the present tile's batch, which gives each product's a and b."""
        f = self.f
        a, b, left, hop = (f.variable(x) for x in (self.a, self.b, self.hop_count, self.hops))
        with f.block() as stop_if, f.forever():
            yield a.get(), b.get()
            stop_if(left.eq(0))
            a.set(a + Hop(hop).a)
            b.set(b + Hop(hop).b)
            hop.set(hop + Hop.SIZE)
            left.set(left - 1)


@dataclass(frozen=True)
class Tile(Routine):
    """Sizes and strides are left to run time, so a target has finitely many of these."""

    shape: TileShape
    prefetch: int = 0  # steps from one prefetch to the next, or 0 for none
    plane: int = 0  # columns of init and c that lie together, in a whole tile; or 0 for all

    @property
    def on_matrix_unit(self) -> bool:
        return isinstance(self.shape.product, MatrixProduct) and self.shape.product.on_unit

    def for_matrix_unit(self) -> Self:
        product = self.shape.product
        if not isinstance(product, MatrixProduct):
            return self
        unroll = RUNS_AN_ITERATION * product.format.steps
        return replace(self, shape=replace(self.shape, unroll=unroll, product=replace(product, on_unit=True)))

    def emit(self, isa: Isa) -> Function:
        given = TileArguments()
        in_vectors = TwinNest if isinstance(self.shape.product, MatrixProduct) else Nest
        nest = (UnitNest if self.on_matrix_unit else in_vectors)(given.f, isa, self.shape, given.n)
        with given.each_tile():
            if self.plane:
                _Planes(nest, self.plane, given.init, given.ld_init, given.init_plane).load()
            else:
                nest.load(given.init, given.ld_init)
            with given.each_product() as (a, b):
                factors = Factors(
                    a=a, lda=given.lda, a_run=given.a_run, b=b, ldb=given.ldb, b_panel=given.b_panel
                )
                nest.multiply(factors, given.k, self._prefetcher(given, b) if self.prefetch else None)
            if self.prefetch:
                given.ahead.set(given.ahead + given.k * given.ahead_step)
            if self.plane:
                _Planes(nest, self.plane, given.c, given.ldc, given.c_plane).store()
            else:
                nest.store(given.c, given.ldc)
        return given.f

    def _prefetcher(self, given: TileArguments, b: Value) -> Prefetcher:
        """For the product that has this b. It hops as that does."""
        hopped = b.cast("ptrtoint", "i64") - given.b.cast("ptrtoint", "i64")
        return Prefetcher(given.f.variable(given.ahead + hopped), given.ahead_step, self.prefetch)


class _Planes:
    """A nest's sums in memory, with each `columns` of them in a plane of their own.

    A register group that is wider than a plane goes in parts, each of which is whole registers.
    """

    def __init__(
        self, nest: Nest, columns: int, start: Value, row_stride: Value, plane_stride: Value
    ) -> None:
        self.nest = nest
        self.columns = columns
        self.start = start
        self.row_stride, self.plane_stride = row_stride, plane_stride
        self.part = nest.isa.vector(nest.f, min(nest.shape.lmul, columns // nest.isa.lanes))
        self.type = self.part.type(nest.type)

    def _parts(self) -> Iterator[tuple[Variable, int, Value]]:
        """Each part's vector of sums, its first element there as LLVM counts them, and its address."""
        width = self.nest.lanes[0].width
        row_start = self.start
        elements = int(self.type.strip("<>").split()[-3])  # for a scalable type, at the least VLEN
        for row in self.nest.sums:
            plane_start = row_start
            for column in range(0, len(row) * width, self.part.width):
                if column and column % self.columns == 0:
                    plane_start = plane_start + self.plane_stride
                first = column % width // self.part.width * elements
                yield row[column // width], first, plane_start + column % self.columns * SUM_BYTES
            row_start = row_start + self.row_stride

    def load(self) -> None:
        for total, first, address in self._parts():
            others = str(total) if first else f"{total.type} poison"
            part = self.part.load(address, self.nest.type)
            total.set(self.nest.f.call(total.type, "@llvm.vector.insert", others, part, first))

    def store(self) -> None:
        for total, first, address in self._parts():
            self.part.store(address, self.nest.f.call(self.type, "@llvm.vector.extract", total, first))
