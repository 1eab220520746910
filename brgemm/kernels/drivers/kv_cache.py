"""How a KV cache lies in memory, and the driver that appends to it.

A head's keys are a matrix of depth by tokens, and its values one of tokens by depth. Each lies as a layer's
weights do, in panels of columns. So a tile reads either from end to end, with nothing to transpose.

The storage is (heads, 2 * room, padded depth), where room is the capacity in whole panels. The first half of
each head holds its keys. Nothing past the cache's length counts, so it may hold anything.
"""

from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, FLOAT, INFINITY, narrow, narrow_to_half_bits
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.records import Struct, Word
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.strips import Matrix
from brgemm.kernels.moves.stage import HALF_BITS, fill, stage_matrix
from brgemm.runtime.operands import ArrayHeader
from brgemm.runtime.shares import Share

HEADS, POSITIONS, FEATURES = -3, -2, -1  # axes. A mask has the queries and the keys for its last two
PANEL = 32  # columns: a cache line of 16-bit numbers. It is the same on every target
# The bits of the least float32 that each type rounds to infinity.
TOO_LARGE = {"float16": 0x477FF000, HALF_BITS: 0x477FF000, "bfloat16": 0x7F7F8000, "float32": INFINITY}


class StoredHead:
    """One head of a cache. Each matrix that it gives ends with its panel."""

    def __init__(self, storage: ArrayHeader, start: Value) -> None:
        self._start = start
        self._size = storage.itemsize.get()
        self._room = storage.size(POSITIONS) >> 1
        self._depth = storage.size(FEATURES)

    def keys(self, token: Value) -> Matrix:
        return self._matrix(0, self._depth, row=0, column=token)

    def values(self, token: Value, feature: Value) -> Matrix:
        return self._matrix(self._room * self._depth, self._room, row=token, column=feature)

    def _matrix(self, first: Int, rows: Value, *, row: Int, column: Value) -> Matrix:
        index = (column & -PANEL) * rows + row * PANEL + (column & PANEL - 1) + first
        return Matrix(self._start + index * self._size, self._size * PANEL)


class AppendParameters(Struct):
    block: Word  # keys between checkpoints
    padded_depth: Word  # in whole vectors and panels. The scratch holds a float32 and a stored row of it
    stage_k: Word  # addresses
    stage_v: Word


@dataclass(frozen=True)
class AppendDriver(Routine):
    """Its operands are the storage, k, v and the length. It refuses a finite number that would overflow."""

    stored: str  # a float type, or HALF_BITS
    run: int  # of the stages
    lmul: int

    @property
    def _size(self) -> int:
        return ELEMENTS["float16" if self.stored == HALF_BITS else self.stored].size

    def emit(self, isa: Isa) -> Function:
        share = Share()
        f = share.f
        job = AppendParameters(share.parameters)
        storage, k, v, length = share.operands(4)
        tokens = k.size(POSITIONS)
        depth = k.size(FEATURES)
        lanes = isa.vector(f, self.lmul)
        wide = Matrix(share.scratch, 0, plane=self.run * FLOAT)
        narrowed = share.scratch + job.padded_depth * FLOAT

        def convert(stage: Value, src: ArrayHeader, head: Value, token: Value) -> None:
            row = Matrix(src.data + head * src.stride(HEADS) + token * src.stride(POSITIONS), 0)
            stage_matrix(stage, row, src.stride(FEATURES), wide, rows=1, columns=depth)
            peaks = f.variable(lanes.zero("int32"))
            with f.loop(job.padded_depth, lanes.width) as feature:
                x = lanes.load(wide.start + feature * FLOAT, "float32")
                size = x.cast("bitcast", "i32") & 0x7FFFFFFF
                peaks.set(f.where((size < INFINITY) & (size > peaks), size, peaks))
                y = narrow_to_half_bits(x) if self.stored == HALF_BITS else narrow(x, self.stored)
                lanes.store(narrowed + feature * self._size, y)
            with f.when(lanes.largest(peaks.get()) >= TOO_LARGE[self.stored]):
                share.refuse()

        with share.equal_part(k.size(HEADS) * tokens, job.block) as (first, count):
            fill(lanes, wide.start, job.padded_depth.get())
            with f.loop(first + count, counter=f.variable(first)) as index:
                head, token = index / tokens, index % tokens
                stored = StoredHead(storage, storage.data + head * storage.stride(HEADS))
                place = length.data.load() + token
                convert(job.stage_k, k, head, token)
                self._scatter(narrowed, stored.keys(place).start, depth)
                convert(job.stage_v, v, head, token)
                with f.loop(depth, PANEL) as feature:
                    row = (narrowed + feature * self._size).load(f"<{PANEL * self._size} x i8>")
                    stored.values(place, feature).start.store(row)
        return f

    def _scatter(self, src: Value, column: Value, depth: Value) -> None:
        """Down a column of a panel, four at a time. The depth is padded for that."""
        size = self._size
        with src.f.loop(depth, 4) as feature:
            elements = [(src + feature * size + i * size).load(f"i{8 * size}") for i in range(4)]
            for i, element in enumerate(elements):
                (column + feature * (PANEL * size) + i * PANEL * size).store(element)
