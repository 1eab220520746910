"""The routines that rearrange src and weights. They convert to the operand type and remove zero points."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, widen
from brgemm.isa.formats import FORMATS, BlockFormat
from brgemm.isa.ir import Function, Int, Value
from brgemm.isa.matrix_unit import Blocks
from brgemm.isa.records import Pointer, Signature, Word
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.parts import ADDRESS_BATCH, StoredPart, in_batches
from brgemm.kernels.micro.product import half_words

TRANSPOSE_BLOCK = 128  # steps of a panel that stay in L1 while they are filled column by column
ZERO_POINT = "int16"  # the type of zero points, and so the narrowest operand that they are removed from
Vectors = list[tuple[int, Lanes]]  # side by side, each with the index of its first element


def covering(f: Function, isa: Isa, count: int) -> Vectors:
    """The fewest, smallest vectors that cover `count` elements."""
    whole = isa.vector(f, isa.least_lmul(count))
    return [
        (first, whole if count - first >= whole.width else whole.first(count - first))
        for first in range(0, count, whole.width)
    ]


def clipped(vectors: Vectors, count: Value) -> Vectors:
    """The same vectors, cut off after `count` elements."""
    f = count.f
    return [
        (first, lanes.first(f.min(f.where(count > first, count - first, 0), lanes.width)))
        for first, lanes in vectors
    ]


class PackSrcArguments(Signature):
    src: Pointer
    stride: Word  # bytes from row to row
    dst: Pointer
    rows: Word
    k: Word  # elements in a row of src
    depth: Word  # elements in a packed row: k, then zeros
    group: Word  # rows in a group. A short last group takes a full one's room
    zero: Pointer  # null, or src's zero point


@dataclass(frozen=True)
class PackSrc(Routine):
    """Copies each group of rows into one stream, the rows taking turns with runs of `run` elements."""

    source: str
    operand: str
    run: int

    def emit(self, isa: Isa) -> Function:
        given = PackSrcArguments()
        f, dst = given.f, given.dst
        size = ELEMENTS[self.source].size
        packed = ELEMENTS[self.operand].size
        whole_run = covering(f, isa, self.run)
        zero = f.variable(f.value(0, "i16"))
        with f.when(given.zero.ne(0)):
            zero.set(given.zero.load("i16"))

        def copy_run(src: Value, rows: Value, vectors: Vectors) -> None:
            source, to = f.variable(src), f.variable(dst)
            with f.loop(rows):
                for (first, lanes), (_, whole) in zip(vectors, whole_run, strict=True):
                    x = self._converted(lanes, lanes.load(source + first * size, self.source))
                    if vectors is not whole_run:
                        whole.store(to + first * packed, whole.zero(self.operand))
                    lanes.store(to + first * packed, x - zero if self.operand == ZERO_POINT else x)
                source.set(source + given.stride)
                to.set(to + self.run * packed)
            dst.set(dst + given.group * (self.run * packed))

        with f.loop(given.rows, given.group) as row:
            src = given.src + row * given.stride
            rows = f.min(given.group, given.rows - row)
            done = f.variable(0)
            with f.loop(given.k - (self.run - 1), self.run, done) as k:
                copy_run(src + k * size, rows, whole_run)
            with f.loop(given.depth, self.run, done) as k:
                copy_run(src + k * size, rows, clipped(whole_run, given.k - k))
        return f

    def _converted(self, lanes: Lanes, x: Value) -> Value:
        if self.source != self.operand and ELEMENTS[self.operand].is_byte:
            return x ^ -128  # the other kind of byte, which is 128 more or less
        return lanes.widen(x, self.source, self.operand)


class PackWeightsArguments(Signature):
    src: Pointer
    stride: Word  # bytes from one stored row to the next; from column to column if transposed
    dst: Pointer  # k rows of the panel
    k: Word  # steps along IC
    n: Word  # columns, at most the panel's width
    zero: Pointer  # null, or a zero point for each column


@dataclass(frozen=True)
class PackWeights(Routine):
    """Fills a panel of `width` columns from weights in the format `source`."""

    source: str
    operand: str
    width: int
    transposed: bool  # the source is IC-contiguous
    together: int = 1  # steps of a column in each word of the panel. The last word is filled with zeros

    def emit(self, isa: Isa) -> Function:
        given = PackWeightsArguments()
        f = given.f
        row = covering(f, isa, self.width)
        if self.transposed:
            if self.source == self.operand:  # as when a layer packs its weights
                isa.accept_longer_vectors(f)
            self._transpose(given, isa.vector(f, isa.lmuls[-1]))
        elif FORMATS[self.source].steps > 1:
            f.keep_order = isa.backend.hand_scheduled
            self._decode(given, row, isa)
        else:
            with f.when(given.n.eq(self.width)):
                self._copy(given, row, row)
            with f.when(given.n < self.width):
                self._copy(given, clipped(row, given.n), row)
        return f

    @property
    def _size(self) -> int:
        return ELEMENTS[self.operand].size

    def _load(self, lanes: Lanes, row: Value, index: Int) -> Value:
        x = lanes.load(row + index * ELEMENTS[self.source].size, self.source)
        return lanes.widen(x, self.source, self.operand)

    def _shifted(self, x: Value, zero: Value) -> Value:
        return x - widen(zero, ZERO_POINT, self.operand) if self.operand in (ZERO_POINT, "int32") else x

    def _copy(self, given: PackWeightsArguments, loaded: Vectors, stored: Vectors) -> None:
        f = given.f
        zeros = [f.variable(lanes.zero(ZERO_POINT)) for _, lanes in loaded]
        with f.when(given.zero.ne(0)):
            for zero, (first, lanes) in zip(zeros, loaded, strict=True):
                zero.set(lanes.load(given.zero + ELEMENTS[ZERO_POINT].size * first, ZERO_POINT))

        def copy_steps(k: Value, steps: int) -> None:
            sources = [given.src + (k + step) * given.stride for step in range(steps)]
            dst = given.dst + k * (self.width * self._size)
            for zero, (first, lanes), (_, whole) in zip(zeros, loaded, stored, strict=True):
                rows = [self._shifted(self._load(lanes, src, first), zero) for src in sources]
                rows += [lanes.zero(self.operand)] * (self.together - steps)
                x = lanes.join(rows, self.operand, self.operand) if self.together > 1 else rows[0]
                whole.store(dst + first * self._size * self.together, x)

        done = f.variable(0)
        with f.loop(given.k - (self.together - 1), self.together, done) as k:
            copy_steps(k, self.together)
        for rest in range(1, self.together):
            with f.when((given.k - done).eq(rest)):
                copy_steps(done.get(), rest)

    def _decode(self, given: PackWeightsArguments, row: Vectors, isa: Isa) -> None:
        """Only a layer has blocks of several steps, and its panels are padded to their full width."""
        f = given.f
        format = FORMATS[self.source]
        src = given.src
        dst = given.dst

        def load_words(first: int, lanes: Lanes, index: int) -> Value:
            return lanes.load(src + (index * given.stride + 4 * first), format.stored)

        def store(steps: Iterator[Value], first: int, lanes: Lanes) -> None:
            start = dst.get()
            offsets = count(self._size * first, self._size * self.width)
            addresses = in_batches(
                (start + offset for offset in offsets), ADDRESS_BATCH if isa.in_order else 1
            )
            for x in steps:
                lanes.store(next(addresses), x)

        with f.loop(given.k, format.steps):
            if isinstance(format, BlockFormat):
                with f.loop(format.parts) as index:
                    for first, lanes in row:
                        part = StoredPart(
                            format, isa, lanes, src.get(), index=index, panel=self.width, column=first
                        )
                        store(part.weights(batch=4, spread=True), first, lanes)
                    dst.set(dst + self._size * format.part * self.width)
            else:
                for first, lanes in row:
                    store(half_words(partial(load_words, first, lanes), format.steps), first, lanes)
                dst.set(dst + self._size * format.steps * self.width)
            src.set(src + format.rows * given.stride)

    def _transpose(self, given: PackWeightsArguments, whole: Lanes) -> None:
        """Loads follow each row for a whole block, and only the stores, into L1, are scattered."""
        f = given.f
        pitch = self.width * self._size
        with f.loop(given.k, TRANSPOSE_BLOCK) as start, f.loop(given.n, whole.COLUMNS) as column:
            # Past the last column, that column is repeated into the panel's padding.
            columns = [f.min(column + i, given.n - 1) for i in range(whole.COLUMNS)]
            rows = [given.src + j * given.stride + start * ELEMENTS[self.source].size for j in columns]
            zeros = [f.variable(f.value(0, "i16")) for _ in columns]
            with f.when(given.zero.ne(0)):
                for zero, j in zip(zeros, columns, strict=True):
                    zero.set((given.zero + ELEMENTS[ZERO_POINT].size * j).load("i16"))
            dst = given.dst + start * pitch + column * self._size
            for k, lanes in whole.sweep(f.min(TRANSPOSE_BLOCK, given.k - start)):
                vectors = [self._load(lanes, row, k) for row in rows]
                vectors = [self._shifted(x, zero) for x, zero in zip(vectors, zeros, strict=True)]
                lanes.store_columns(dst + k * pitch, pitch, vectors)


@dataclass(frozen=True)
class SpreadSrc(PackSrc):
    """For a matrix unit, whose runs are short: one group, row after row, with many runs to a vector."""

    def emit(self, isa: Isa) -> Function:
        given = PackSrcArguments()
        _spread_rows(Blocks(given.f, isa, self.run), given, given.rows, given.group * self.run)
        return given.f


@dataclass(frozen=True)
class SpreadWeights(PackWeights):
    """For a matrix unit. What lies past the last step meets the zeros of packed src."""

    def emit(self, isa: Isa) -> Function:
        given = PackWeightsArguments()
        f = given.f
        run = self.together
        if self.transposed:
            _spread_rows(Blocks(f, isa, run), given, given.n, self.width * run)
            return f
        lanes = isa.vector(f, self.width // isa.lanes, given.n)
        with f.loop(given.k) as step:
            x = lanes.load(given.src + step * given.stride, self.source)
            lanes.store_strided(given.dst + ((step & -run) * self.width + (step & run - 1)), f.value(run), x)
        return f


def _spread_rows(
    blocks: Blocks, given: PackSrcArguments | PackWeightsArguments, rows: Value, pitch: Int
) -> None:
    with given.f.loop(rows) as row:
        blocks.spread(given.src + row * given.stride, given.k, given.dst + row * blocks.depth, pitch)
