"""The batch-reduce micro-kernel: the one loop nest, and the routine that the tile driver calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from brgemm.isa.elements import ELEMENTS, accumulator, widen
from brgemm.isa.formats import FORMATS
from brgemm.isa.ir import Function, Int, Value, Variable
from brgemm.isa.targets import Isa
from brgemm.jit.routine import Routine, lanes_of, signature

# c = init + a @ b for `groups` tiles, between which each operand moves on. Strides are in bytes.
# A kernel with prefetch touches `ahead`, which moves on by `ahead_step` for every step.
TILE_PARAMETERS = signature(
    "*a *b *init *c k n groups lda ldb ld_init ldc a_run b_panel "
    "a_move b_move init_move c_move *ahead ahead_step"
)


@dataclass(frozen=True)
class Tile(Routine):
    """A register tile. Sizes and strides are left to run time, so a target has finitely many."""

    rows: int
    vectors: int
    lmul: int
    ragged: bool  # the last vector ends at column n
    panel: int  # vectors in one panel of b; further ones are in the next panel
    unroll: int
    a: str = "float32"
    b: str = "float32"  # a name in FORMATS
    operand: str = "float32"
    prefetch: int = 0  # steps from one prefetch to the next, or 0 for none

    def emit(self, isa: Isa) -> Function:
        f = Function(TILE_PARAMETERS)
        nest = Nest(f, isa, self, f["n"], f.variable(f["ahead"]) if self.prefetch else None)
        for at in tiles(f):
            nest.load(at["init"], f["ld_init"])
            nest.multiply(Operands(at["a"], f["lda"], f["a_run"], at["b"], f["ldb"], f["b_panel"]), f["k"])
            nest.store(at["c"], f["ldc"])
        return f


def tiles(f: Function) -> Iterator[dict[str, Variable]]:
    """Emit the caller's loop body for each of `groups` tiles, with that tile's operands."""
    at = {name: f.variable(f[name]) for name in ("a", "b", "init", "c")}
    with f.loop(f["groups"]):
        yield at
        for name, pointer in at.items():
            pointer.set(pointer + f[f"{name}_move"])


def row_pointers(first: Value, stride: Int, count: int) -> list[Variable]:
    rows = [first.f.variable(first)]
    while len(rows) < count:
        rows.append(first.f.variable(rows[-1] + stride))
    return rows


def temporaries(isa: Isa, format: str, operand: str) -> int:
    """The register groups that each vector of weights takes on its way to a multiply-add."""
    return FORMATS[format].temporaries or (1 if format == operand else 2 + isa.in_order)


def edge(tile: Tile, isa: Isa, columns: int) -> Tile | None:
    """The tile for the last few columns. Cost follows LMUL, not vl, so it gets the least that will do."""
    if not columns:
        return None
    lmul = next((lmul for lmul in isa.lmuls if columns <= lmul * isa.lanes), tile.lmul)
    lmul = min(lmul, tile.lmul)
    vectors, rest = divmod(columns, lmul * isa.lanes)
    ragged = bool(rest) or isa.arch == "riscv64"  # where it is free, one kernel serves both cases
    return replace(tile, vectors=vectors + bool(rest), lmul=lmul, ragged=ragged, prefetch=0)


@dataclass(frozen=True)
class Operands:
    """Where one product's operands are. Strides are in bytes."""

    a: Value
    lda: Int
    a_run: Int  # from one run of `unroll` elements of a row to the next
    b: Value
    ldb: Int
    b_panel: Int = 0
    zero_points: tuple[int, int] = (0, 0)


class Nest:
    """A tile of accumulators, which stay in registers until `store`. They start at zero."""

    def __init__(self, f: Function, isa: Isa, tile: Tile, n: Int, ahead: Variable | None = None) -> None:
        self.f, self.tile, self.format, self.ahead = f, tile, FORMATS[tile.b], ahead
        whole = lanes_of(f, isa, tile.lmul)
        last = whole.first(n - (tile.vectors - 1) * whole.width) if tile.ragged else whole
        self.lanes = [whole] * (tile.vectors - 1) + [last]
        self.type = accumulator(tile.operand)
        self.sums = [[f.variable(whole.zero(self.type)) for _ in self.lanes] for _ in range(tile.rows)]
        # LLVM's own schedule hoists loads until whole register groups spill.
        f.keep_order = isa.arch == "riscv64"
        # An in-order core cannot look ahead by itself, so each step loads the next one's operands.
        self.early_a = isa.in_order
        room = (tile.rows + 2) * tile.vectors * tile.lmul <= isa.registers
        self.early_b = isa.in_order and room and not self.format.block

    def load(self, address: Value, stride: Int) -> None:
        for row in self.sums:
            for j, (total, lanes) in enumerate(zip(row, self.lanes, strict=True)):
                total.set(lanes.load(address + 4 * j * lanes.width, self.type))
            address = address + stride

    def store(self, address: Value, stride: Int) -> None:
        for row in self.sums:
            for j, (total, lanes) in enumerate(zip(row, self.lanes, strict=True)):
                lanes.store(address + 4 * j * lanes.width, total.get())
            address = address + stride

    def multiply(self, at: Operands, k: Int) -> None:
        """Add one product over k >= 1 steps. Each sum takes its terms in order, whatever the tile."""
        f, tile, format = self.f, self.tile, self.format
        self.at, self.left = at, f.variable(k)
        self.a_rows, self.b_rows = row_pointers(at.a, at.lda, tile.rows), row_pointers(at.b, at.ldb, 2)
        size = self.lanes[0].width * ELEMENTS[format.stored].size
        self.columns = [
            (j // tile.panel * at.b_panel if j >= tile.panel else 0) + j % tile.panel * size
            for j in range(tile.vectors)
        ]
        if self.early_a:
            self.a = [f.variable(self._load_a(row)) for row in self.a_rows]
        if self.early_b:
            self.b = [f.variable(self._load_b(at.b, j)) for j in range(tile.vectors)]
        for count in sorted({max(count, format.steps) for count in (tile.unroll, 4, 1)}, reverse=True):
            if isinstance(k, int):
                runs, k = divmod(k, count)
                if not runs:
                    continue
            again = f.variable(self.left >= count)
            with f.repeat(again):
                if count == 1 and self.early_b:
                    self._lone_step()
                else:
                    self._iteration(count)
                again.set(self.left >= count)

    def _load_a(self, address: Value) -> Value:
        x = widen(address.load(ELEMENTS[self.tile.a].ir), self.tile.a, self.tile.operand)
        return x - self.at.zero_points[0] if self.at.zero_points[0] else x

    def _load_b(self, row: Value, j: int) -> Value:
        return self.lanes[j].load(row + self.columns[j], self.format.stored)

    def _widen_b(self, x: Value, j: int) -> Value:
        x = self.lanes[j].widen(x, self.format.stored, self.tile.operand)
        return x - self.at.zero_points[1] if self.at.zero_points[1] else x

    def _a_offset(self, step: int) -> Int:
        runs, within = divmod(step, self.tile.unroll)
        return (runs * self.at.a_run if runs else 0) + within * ELEMENTS[self.tile.a].size

    def _lone_step(self) -> None:
        """This loop mostly runs once, so it branches round its loads instead of overlapping them."""
        b = [self._widen_b(x.get(), j) for j, x in enumerate(self.b)]
        for a, row in zip(self.a, self.sums, strict=True):
            for total, lanes, y in zip(row, self.lanes, b, strict=True):
                total.set(lanes.fma(total.get(), a.get(), y, self.tile.operand))
        self.left.set(self.left - 1)
        with self.f.when(self.left > 0):
            self.b_rows[0].set(self.b_rows[0] + self.at.ldb)
            for j, x in enumerate(self.b):
                x.set(self._load_b(self.b_rows[0], j))
            for a, pointer in zip(self.a, self.a_rows, strict=True):
                pointer.set(pointer + self._a_offset(1))
                a.set(self._load_a(pointer))

    def _iteration(self, count: int) -> None:
        f, tile, format, ldb = self.f, self.tile, self.format, self.at.ldb
        a_rows, b_rows = [row.get() for row in self.a_rows], [row.get() for row in self.b_rows]
        stored = count // format.steps * format.rows

        # Scalar work is emitted where it is first asked for, so that it can be spread between the
        # multiply-adds: an in-order core has room for about one such instruction beside each.
        left = cache(lambda: self.left - count)
        # After the last step there is nothing to load ahead, so the pointers stay on valid elements.
        more = cache(lambda: (left() > 0).cast("sext", "i64"))
        hop = cache(lambda: more() & self._a_offset(count) if self.early_a else self._a_offset(count))
        next_a = cache(lambda i: a_rows[i] + hop())
        last_ldb = cache(lambda: more() & ldb if self.early_b else ldb)

        @cache
        def b_row(index: int) -> Value:
            if index == stored:
                return b_row(index - 1) + last_ldb()
            return b_rows[index] if index < min(1 + self.early_b, stored) else b_row(index - 1) + ldb

        def load_b(j: int, index: int) -> Value:
            return self._load_b(b_row(index), j)

        def plain(j: int) -> Iterator[Value]:
            for step in range(count):
                yield self._widen_b(self.b[j].get() if self.early_b else load_b(j, step), j)

        chores: list[Callable[[], Int]] = [left, more, hop, last_ldb] * self.early_a
        streams = [
            format.decode(partial(load_b, j), count) if format.block else plain(j)
            for j in range(tile.vectors)
        ]
        for step in range(count):
            b = [next(stream) for stream in streams]
            for i, row in enumerate(self.sums):
                a = self.a[i].get() if self.early_a else self._load_a(a_rows[i] + self._a_offset(step))
                for j, total in enumerate(row):
                    total.set(self.lanes[j].fma(total.get(), a, b[j], tile.operand))
                    if self.early_b and i == min(j, tile.rows - 1):
                        self.b[j].set(load_b(j, step + 1))
                if self.early_a:
                    self.a[i].set(
                        self._load_a(next_a(i) if step == count - 1 else a_rows[i] + self._a_offset(step + 1))
                    )
                if self.early_a and step == count - 2:
                    next_a(i)
                if self.early_b and i == min(2, tile.rows - 1):
                    b_row(step + 2)
                elif chores and i:
                    chores.pop(0)()
            if not f.keep_order:
                f.barrier()
            if self.ahead is not None and step % tile.prefetch == 0:
                self.lanes[0].prefetch(self.ahead)
                self.ahead.set(self.ahead + f["ahead_step"] * min(tile.prefetch, count))

        self.left.set(left())
        for i, pointer in enumerate(self.a_rows):
            pointer.set(next_a(i))
        for i, pointer in enumerate(self.b_rows):
            pointer.set(b_row(stored + i))
