"""The micro-kernel that drivers call: c = init + the sum of a[i] @ b[i], one register tile after another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.ir import Function, Operand, Value
from brgemm.isa.records import Pointer, Signature, Struct, Word
from brgemm.jit.routine import Routine
from brgemm.kernels.nest import Nest, TileShape
from brgemm.kernels.schedules import Factors, Prefetcher


class Hop(Struct):
    """The bytes from one product's factors to those of the next in its batch."""

    a: Word
    b: Word


class TileArguments(Signature):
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

    @classmethod
    def call(cls, callee: Value, **arguments: Operand) -> Value:
        """A call that names no hops has a batch of one product."""
        return super().call(callee, **{"hop_count": 0, "hops": 0, **arguments})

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

    def emit(self, isa: Isa) -> Function:
        given = TileArguments()
        prefetcher = Prefetcher(given.ahead, given.ahead_step, self.prefetch) if self.prefetch else None
        nest = Nest(given.f, isa, self.shape, given.n)
        with given.each_tile():
            nest.load(given.init, given.ld_init)
            with given.each_product() as (a, b):
                factors = Factors(
                    a=a, lda=given.lda, a_run=given.a_run, b=b, ldb=given.ldb, b_panel=given.b_panel
                )
                nest.multiply(factors, given.k, prefetcher)
            nest.store(given.c, given.ldc)
        return given.f
