"""The routines that rearrange src and weights. They convert to the operand type and remove zero points."""

from dataclasses import dataclass

from brgemm.isa.elements import ELEMENTS
from brgemm.isa.formats import FORMATS
from brgemm.isa.ir import Function, Value
from brgemm.isa.targets import Isa
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine, lanes_of, signature

TRANSPOSE_BLOCK = 128  # steps of a panel that stay in L1 while they are filled column by column
Span = list[tuple[int, Lanes]]  # vectors side by side, each with the index of its first element


def _span(f: Function, isa: Isa, count: int) -> Span:
    """The fewest, smallest vectors that cover `count` elements."""
    lmul = next((lmul for lmul in isa.lmuls if lmul * isa.lanes >= count), isa.lmuls[-1])
    whole = lanes_of(f, isa, lmul)
    return [
        (first, whole if count - first >= whole.width else whole.first(count - first))
        for first in range(0, count, whole.width)
    ]


def _clipped(span: Span, count: Value) -> Span:
    """The same vectors, cut off after `count` elements."""
    f = count.f
    return [
        (first, lanes.first(f.min(f.where(count > first, count - first, 0), lanes.width)))
        for first, lanes in span
    ]


@dataclass(frozen=True)
class PackSrc(Routine):
    """Copies each group of `group` rows into one stream, the rows taking turns with runs of `run` elements.

    Rows are padded with zeros from k to `depth`, and a short last group takes a full one's room.
    """

    source: str
    operand: str
    run: int

    def emit(self, isa: Isa) -> Function:
        f = Function(signature("*src stride *dst rows k depth group *zero"))
        size, packed = ELEMENTS[self.source].size, ELEMENTS[self.operand].size
        span, dst, zero = _span(f, isa, self.run), f.variable(f["dst"]), f.variable(f.value(0, "i16"))
        with f.when(f["zero"].ne(0)):
            zero.set(f["zero"].load("i16"))

        def copy(src: Value, rows: Value, parts: Span) -> None:
            source, to = f.variable(src), f.variable(dst)
            with f.loop(rows):
                for (first, lanes), (_, whole) in zip(parts, span, strict=True):
                    x = lanes.widen(lanes.load(source + first * size, self.source), self.source, self.operand)
                    if parts is not span:
                        whole.store(to + first * packed, whole.zero(self.operand))
                    lanes.store(to + first * packed, x - zero if self.operand == "int16" else x)
                source.set(source + f["stride"])
                to.set(to + self.run * packed)
            dst.set(dst + f["group"] * (self.run * packed))

        with f.loop(f["rows"], f["group"]) as row:
            src, rows, done = f["src"] + row * f["stride"], f.min(f["group"], f["rows"] - row), f.variable(0)
            with f.loop(f["k"] - (self.run - 1), self.run, done) as k:
                copy(src + k * size, rows, span)
            with f.loop(f["depth"], self.run, done) as k:
                copy(src + k * size, rows, _clipped(span, f["k"] - k))
        return f


@dataclass(frozen=True)
class PackWeights(Routine):
    """Fills k rows of a panel of `width` columns from n columns of weights in the format `source`.

    `stride` separates rows, or columns if `transposed`. `zero` is null, or an int16 for each column.
    """

    source: str
    operand: str
    width: int
    transposed: bool

    def emit(self, isa: Isa) -> Function:
        f = Function(signature("*src stride *dst k n *zero"))
        span = _span(f, isa, self.width)
        if self.transposed:
            self._transpose(f, lanes_of(f, isa, isa.lmuls[-1]))
        elif FORMATS[self.source].block:
            self._decode(f, span)
        else:
            with f.when(f["n"].eq(self.width)):
                self._copy(f, span, span)
            with f.when(f["n"] < self.width):
                self._copy(f, _clipped(span, f["n"]), span)
        return f

    @property
    def _size(self) -> int:
        return ELEMENTS[self.operand].size

    def _load(self, lanes: Lanes, row: Value, index: "Value | int") -> Value:
        x = lanes.load(row + index * ELEMENTS[self.source].size, self.source)
        return lanes.widen(x, self.source, self.operand)

    def _copy(self, f: Function, span: Span, whole: Span) -> None:
        zeros = [f.variable(lanes.zero("int16")) for _, lanes in span]
        with f.when(f["zero"].ne(0)):
            for zero, (first, lanes) in zip(zeros, span, strict=True):
                zero.set(lanes.load(f["zero"] + 2 * first, "int16"))
        with f.loop(f["k"]) as k:
            src, dst = f["src"] + k * f["stride"], f["dst"] + k * (self.width * self._size)
            for zero, (first, lanes), (_, row) in zip(zeros, span, whole, strict=True):
                x = self._load(lanes, src, first)
                row.store(dst + first * self._size, x - zero if self.operand == "int16" else x)

    def _decode(self, f: Function, span: Span) -> None:
        """Only a layer has word formats, and its panels are padded to their full width."""
        format, src, dst = FORMATS[self.source], f.variable(f["src"]), f.variable(f["dst"])
        f.keep_order = span[0][1].isa.arch == "riscv64"
        with f.loop(f["k"], format.steps):
            for first, lanes in span:

                def row(index: int, first: int = first, lanes: Lanes = lanes) -> Value:
                    return lanes.load(src + (index * f["stride"] + 4 * first), format.stored)

                for step, x in enumerate(format.decode(row, format.steps)):
                    lanes.store(dst + 4 * (step * self.width + first), x)
            src.set(src + format.rows * f["stride"])
            dst.set(dst + 4 * format.steps * self.width)

    def _transpose(self, f: Function, whole: Lanes) -> None:
        """Loads follow each row for a whole block, and only the stores, into L1, are scattered."""
        pitch = self.width * self._size
        with f.loop(f["k"], TRANSPOSE_BLOCK) as start, f.loop(f["n"], whole.COLUMNS) as column:
            # Past the last column, that column is repeated into the panel's padding.
            columns = [f.min(column + i, f["n"] - 1) for i in range(whole.COLUMNS)]
            rows = [f["src"] + j * f["stride"] + start * ELEMENTS[self.source].size for j in columns]
            zeros = [f.variable(f.value(0, "i16")) for _ in columns]
            with f.when(f["zero"].ne(0)):
                for zero, j in zip(zeros, columns, strict=True):
                    zero.set((f["zero"] + 2 * j).load("i16"))
            dst = f["dst"] + start * pitch + column * self._size
            for k, lanes in whole.sweep(f.min(TRANSPOSE_BLOCK, f["k"] - start)):
                vectors = [self._load(lanes, row, k) for row in rows]
                if self.operand == "int16":
                    vectors = [x - zero for x, zero in zip(vectors, zeros, strict=True)]
                lanes.store_columns(dst + k * pitch, pitch, vectors)
