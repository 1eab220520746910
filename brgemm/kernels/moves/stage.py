"""Staging: a copy of part of an operand, of any layout and type, in the type and order that tiles read."""

import math
from dataclasses import dataclass

from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, FLOAT, element, staged_type, widen, widen_half_bits
from brgemm.isa.ir import Function, Int, Operand, Value
from brgemm.isa.matrix_unit import Blocks
from brgemm.isa.records import WORD, Pointer, Signature, Word
from brgemm.isa.targets import LINE
from brgemm.isa.vector import Lanes
from brgemm.jit.routine import Routine
from brgemm.kernels.micro.strips import Matrix
from brgemm.kernels.moves.packing import Vectors, clipped, covering

HALF_BITS = "float16 bits"  # stands for float16, on a target that has no instructions for it
BAND_BYTES = 12288  # of the copy, which stay in L1 while they are filled column by column
FEW = 3  # columns, which are quicker to copy one by one than as a vector with a stride


class StageArguments(Signature, optional_from="zero"):
    """`lines` matrices of `rows` by `columns`. Strides are in bytes."""

    lines: Word
    rows: Word
    columns: Word
    src: Pointer
    src_line: Word
    src_row: Word
    src_column: Word
    dst: Pointer
    dst_line: Word
    dst_row: Word
    dst_run: Word  # from one run of a row's columns to the next
    zero: Word  # of a source of bytes


@dataclass(frozen=True)
class Stage(Routine):
    """In the copy, each `run` columns of a row lie side by side.

    Floats become float32, and bytes int16 less their zero point. `source` may also be HALF_BITS, or "bool"
    for a mask, which becomes 0 where it is true and else -inf.
    """

    source: str
    run: int

    def emit(self, isa: Isa) -> Function:
        given = StageArguments()
        f = given.f
        done = given.f.variable(0)
        with f.when(given.src_column.eq(self._size) & (given.columns > 1)):
            self._copy(given, covering(f, isa, self.run))
            f.leave()
        with f.when(
            given.src_row.ne(self._size) & (given.src_column < given.src_row) & (given.columns > FEW)
        ):
            self._pick(given, isa.vector(f, isa.least_lmul(self.run)))
            f.leave()
        with f.when(given.src_row.eq(self._size)):
            lanes = isa.vector(f, isa.lmuls[-1])
            if self.run % lanes.COLUMNS == 0:
                done.set(given.columns - given.columns % lanes.COLUMNS)
                self._transpose(given, isa, done.get())
        self._gather(given, done.get())
        return f

    @property
    def _stored(self) -> str:
        return {"bool": "uint8", HALF_BITS: "int16"}.get(self.source, self.source)

    @property
    def _size(self) -> int:
        return ELEMENTS[self._stored].size

    @property
    def _staged_size(self) -> int:
        return ELEMENTS[staged_type(self.source)].size

    def _converted(self, given: StageArguments, x: Value, lanes: Lanes | None = None) -> Value:
        if element(self.source).is_byte:
            return widen(x, self.source, "int16") - widen(
                x.like(given.zero.cast("trunc", "i8")), self.source, "int16"
            )
        if self.source == "bool":
            return x.f.where(x.eq(0), x.f.value(-math.inf, "float"), 0.0)
        if self.source == HALF_BITS:
            return widen_half_bits(x)
        return lanes.widen(x, self.source, "float32") if lanes else widen(x, self.source, "float32")

    def _load(self, given: StageArguments, lanes: Lanes, address: Value) -> Value:
        return self._converted(given, lanes.load(address, self._stored), lanes)

    def _copy(self, given: StageArguments, whole_run: Vectors) -> None:
        """For a source whose columns lie side by side."""
        f = given.f
        size = self._staged_size
        dense = given.src_row.eq(given.columns * self._size) & given.dst_row.eq(given.columns * size)
        with f.when(dense & given.dst_run.eq(self.run * size)):  # so a line is one long row
            given.columns.set(given.columns * given.rows)
            given.rows.set(1)
        rest = given.columns % self.run
        whole_columns = given.columns - rest
        short_run = clipped(whole_run, rest)
        with f.loop(given.lines) as line:
            src_row = f.variable(given.src + line * given.src_line)
            dst_row = f.variable(given.dst + line * given.dst_line)
            with f.loop(given.rows):
                src, dst = f.variable(src_row), f.variable(dst_row)

                def copy_run(vectors: Vectors) -> None:
                    for first, lanes in vectors:
                        lanes.store(
                            dst + first * self._staged_size,
                            self._load(given, lanes, src + first * self._size),
                        )

                with f.loop(whole_columns, self.run):
                    copy_run(whole_run)
                    src.set(src + self.run * self._size)
                    dst.set(dst + given.dst_run)
                with f.when(rest > 0):
                    copy_run(short_run)
                src_row.set(src_row + given.src_row)
                dst_row.set(dst_row + given.dst_row)

    def _transpose(self, given: StageArguments, isa: Isa, columns: Value) -> None:
        """For a source whose rows lie side by side. Only the stores, into L1, are scattered."""
        f = given.f
        whole = isa.vector(f, isa.lmuls[-1])
        band = max(BAND_BYTES // (self.run * FLOAT), whole.width)
        band_lines = f.max(f.value(band) / given.rows, 1)
        with (
            f.loop(columns, self.run) as first_column,
            f.loop(given.lines, band_lines) as first_line,
            f.loop(given.rows, band) as first_row,
        ):
            lines, rows = f.min(band_lines, given.lines - first_line), f.min(band, given.rows - first_row)
            band_src = given.src + first_line * given.src_line + first_row * self._size
            band_dst = given.dst + first_line * given.dst_line + first_row * given.dst_row
            column_src = f.variable(band_src + first_column * given.src_column)
            column_dst = f.variable(band_dst + first_column / self.run * given.dst_run)
            with f.loop(f.min(self.run, columns - first_column), whole.COLUMNS):
                src, dst = f.variable(column_src), f.variable(column_dst)
                column_src.set(src + given.src_column * whole.COLUMNS)
                column_dst.set(dst + whole.COLUMNS * self._staged_size)
                with f.loop(lines):
                    part = f.variable(dst)
                    for row, lanes in whole.tapering_sweep(rows):
                        starts = [src + row * self._size]
                        while len(starts) < whole.COLUMNS:
                            starts.append(starts[-1] + given.src_column)
                        vectors = [self._load(given, lanes, start) for start in starts]
                        lanes.store_columns(part, given.dst_row, vectors)
                        part.set(part + whole.width * given.dst_row)
                    src.set(src + given.src_line)
                    dst.set(dst + given.dst_line)

    def _pick(self, given: StageArguments, whole: Lanes) -> None:
        """For a source whose columns have gaps between them, as one channel of each group has."""
        f = given.f
        with f.loop(given.lines) as line, f.loop(given.rows) as row:
            src = f.variable(given.src + line * given.src_line + row * given.src_row)
            dst = f.variable(given.dst + line * given.dst_line + row * given.dst_row)
            with f.loop(given.columns, self.run) as first:
                for column, lanes in whole.sweep(f.min(self.run, given.columns - first)):
                    x = lanes.load_strided(
                        src + (first + column) * given.src_column, given.src_column, self._stored
                    )
                    lanes.store(dst + column * self._staged_size, self._converted(given, x, lanes))
                dst.set(dst + given.dst_run)

    def _gather(self, given: StageArguments, first_column: Value) -> None:
        """Element by element, for any strides."""
        f = given.f
        with f.loop(given.columns, counter=f.variable(first_column)) as column, f.loop(given.lines) as line:
            within = column / self.run * given.dst_run + column % self.run * self._staged_size
            src = f.variable(given.src + line * given.src_line + column * given.src_column)
            dst = f.variable(given.dst + line * given.dst_line + within)
            with f.loop(given.rows):
                dst.store(self._converted(given, src.load(ELEMENTS[self._stored].ir)))
                src.set(src + given.src_row)
                dst.set(dst + given.dst_row)


@dataclass(frozen=True)
class StageBytes(Routine):
    """A `Stage` for a matrix unit: the bytes stay as they are, and a run is the unit's depth."""

    run: int

    def emit(self, isa: Isa) -> Function:
        given = StageArguments()
        f = given.f
        in_runs = given.src_column.eq(1) & (given.columns >= self.run)
        if self.run == WORD:  # rows of up to a line are read in order this way too
            misaligned = given.src.cast("ptrtoint", "i64") | given.src_line | given.src_row | given.columns
            with f.when(in_runs & (misaligned & WORD - 1).eq(0) & (given.columns < LINE + 1)):
                self._by_columns(given, isa.vector(f, 1), "int64")
                f.leave()
        with f.when(in_runs):
            with f.loop(given.lines) as line, f.loop(given.rows) as row:
                src = given.src + line * given.src_line + row * given.src_row
                dst = given.dst + line * given.dst_line + row * self.run
                Blocks(f, isa, self.run).spread(src, given.columns, dst, given.dst_run)
            f.leave()
        self._by_columns(given, isa.vector(f, 2), "int8")
        return f

    def _by_columns(self, given: StageArguments, whole: Lanes, type: str) -> None:
        """A vector holds elements of that type from several rows."""
        f = given.f
        with f.loop(given.lines) as line, f.loop(given.columns, ELEMENTS[type].size) as column:
            src = given.src + line * given.src_line + column * given.src_column
            dst = given.dst + line * given.dst_line + column / self.run * given.dst_run + column % self.run
            for row, lanes in whole.sweep(given.rows):
                x = lanes.load_strided(src + row * given.src_row, given.src_row, type)
                if type == "int64":
                    lanes.store(dst + row * self.run, x)
                else:
                    lanes.store_strided(dst + row * self.run, f.value(self.run), x)


def stage_matrix(stage: Value, src: Matrix, src_column: Int, dst: Matrix, *, rows: Int, columns: Int) -> None:
    """Emit a call of the `Stage` at that address, for one matrix."""
    StageArguments.call(
        stage,
        lines=1,
        rows=rows,
        columns=columns,
        src=src.start,
        src_line=0,
        src_row=src.row,
        src_column=src_column,
        dst=dst.start,
        dst_line=0,
        dst_row=dst.row,
        dst_run=dst.plane,
    )


def fill(whole: Lanes, address: Value, count: Value, type: str = "float32", value: Operand = 0) -> None:
    """Emit the stores of `count` copies of `value`."""
    for index, lanes in whole.sweep(count):
        lanes.store(address + index * ELEMENTS[type].size, whole.f.value(value, whole.type(type)))
