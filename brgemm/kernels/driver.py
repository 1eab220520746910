"""The tile driver: the loops round the micro-kernels, for every implementation, type and target.

A job is a record of words that Python fills once for a geometry. A call adds its operands and a workspace:
a header with the operands' addresses, then for each share its loop counters and its scratch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from brgemm.isa.ir import Function, Int, Value, Variable
from brgemm.isa.targets import Isa
from brgemm.jit.routine import Routine, signature
from brgemm.runtime.pool import parallel_for

OPERANDS = ("out", "src", "mul", "add", "src_zero", "wei", "bias", "scale", "wei_zero", "offsets")
# Strides are in bytes. An address is 0 where its routine is not used.
_WORDS = """
    share pool team member shares pieces share_bytes budget k depth mc nc ko kc width span
    tile_rows tile_full tile_last tail_rows tail_full tail_last
    src_stride src_size operand_size run pack_src packed_src
    ldb tail_ldb wei_panel wei_column wei_16_steps tail_16_steps ahead ahead_rate pack_wei staged keep
    sums out_stride out_size out_batch finish finish_rows late_bias zeros
    mul_stride mul_size add_stride add_size numbers numbers_2
"""
FACTS = ("high", "low", "misaligned")  # of each operand: its extent, and the address bits that must be 0
FIELDS = (*_WORDS.split(), *(f"{operand}_{fact}" for operand in OPERANDS for fact in FACTS))
BOUNDS = ("batch", "batches", "row", "rows", "column", "columns")  # of each piece, after the fields
HEADER = ("job", "budget", "resume", "unfinished", "claimed", "next_piece", *OPERANDS)
HEADER_BYTES = COUNTERS_BYTES = 128
LEVELS = 5  # of resumable loops
STACK_BYTES = 32 * 1024
DONE, UNFINISHED, REFUSED = range(3)


class Record:
    """Named words in memory."""

    def __init__(self, address: Value, names: tuple[str, ...]) -> None:
        self.address, self.names = address, names

    def __getattr__(self, name: str) -> Variable:
        pointer = name in ("job", "pool", *OPERANDS)
        return Variable(self.address + 8 * self.names.index(name), "ptr" if pointer else "i64")


@dataclass(frozen=True)
class Enter(Routine):
    """Runs one slice of a job, of `budget << slice` strips a share.

    Slice 0 first refuses `operands` if one is misaligned or overlaps the output. With a null `space`, the
    workspace is on the stack.
    """

    def emit(self, isa: Isa) -> Function:
        f = Function(signature("*job *space *operands slice"), "i64")
        space = f.where(f["space"].eq(0), f.stack(f"[{STACK_BYTES} x i8]"), f["space"])
        job, header = Record(f["job"], FIELDS), Record(space, HEADER)
        with f.when(f["slice"].eq(0)):
            header.next_piece.set(job.shares)
            out = f["operands"].load()
            start, end = out + job.out_low, out + job.out_high
            with f.loop(len(OPERANDS)) as i:
                address = (f["operands"] + 8 * i).load()
                (header.out.address + 8 * i).store(address)
                with f.when(address.ne(0)):
                    facts = Record(job.out_high.address + 8 * len(FACTS) * i, FACTS)
                    overlaps = (address + facts.low < end) & (start < address + facts.high) & (i > 0)
                    with f.when((address & facts.misaligned).ne(0) | overlaps):
                        f.leave(REFUSED)
        header.job.set(f["job"])
        header.budget.set(job.budget << f["slice"])
        header.resume.set(f["slice"])
        header.unfinished.set(DONE)
        with f.when(job.team.ne(0)):
            header.claimed.set(0)
            # 0 asks for the usual number of threads. OpenMP would end those that a smaller team left out.
            f.call("void", job.team, job.member, space, 0, 0)
            f.leave(header.unfinished)
        parallel_for(f, isa, job.pool.get(), job.share.get(), space, job.shares.get())
        f.leave(header.unfinished)
        return f


@dataclass(frozen=True)
class Member(Routine):
    """One thread of an OpenMP team. It claims shares until none is left."""

    def emit(self, isa: Isa) -> Function:
        f = Function(signature("*space"))
        header = Record(f["space"], HEADER)
        job, again = Record(header.job.get(), FIELDS), f.variable(f.value(1, "i1"))
        with f.repeat(again):
            share = f.emit("i64", f"atomicrmw add {header.claimed.address}, i64 1 monotonic")
            again.set(share < job.shares)
            with f.when(share < job.shares):
                f.call("void", job.share, f["space"], share)
        return f


@dataclass(frozen=True)
class Share(Routine):
    """One thread's work: a rectangle of the output, then any that no other thread has taken.

    A strip is `mc` rows by `span` columns, over one outer K block. It is one tile wide, and the kernel runs
    down it; or, for shallow problems, many tiles wide, and the kernel runs across. The counters of the
    loops round a strip live in the workspace, so a slice can end at any strip and the next one carry on.
    """

    def emit(self, isa: Isa) -> Function:
        f = Function(signature("*space share"))
        _Nest(f).emit()
        return f


class _Nest:
    def __init__(self, f: Function) -> None:
        self.f, self.call = f, Record(f["space"], HEADER)
        self.job = Record(self.call.job.get(), FIELDS)
        self.own = f["space"] + HEADER_BYTES + f["share"] * self.job.share_bytes

    @contextmanager
    def _blocks(self, level: int, total: Value, step: Int) -> Iterator[tuple[Value, Value]]:
        """A resumable loop, which gives each block's start and size."""
        counter = Variable(self.own + 8 * level)
        with self.f.loop(total, step, counter) as start:
            yield start, self.f.min(step, total - start)
        counter.set(0)

    def _optional(self, base: Value, offset: Value) -> Value:
        return self.f.where(base.ne(0), base + offset, 0)

    def emit(self) -> None:
        f, job, call = self.f, self.job, self.call
        piece, budget = Variable(self.own + 8 * LEVELS), f.variable(call.budget)
        with f.when(call.resume.eq(0)):
            piece.set(f["share"])
            for level in range(LEVELS):
                (self.own + 8 * level).store(0)
        again = f.variable(piece < job.pieces)
        with f.repeat(again):
            self._piece(Record(job.address + 8 * len(FIELDS) + piece * (8 * len(BOUNDS)), BOUNDS), budget)
            piece.set(f.emit("i64", f"atomicrmw add {call.next_piece.address}, i64 1 monotonic"))
            again.set(piece < job.pieces)

    def _piece(self, bounds: Record, budget: Variable) -> None:
        f, job, call = self.f, self.job, self.call
        with self._blocks(0, bounds.batches, 1) as (index, _):
            batch = bounds.batch + index
            src, self.wei = f.variable(call.src), f.variable(call.wei)
            self.out, span = call.out + batch * job.out_batch, f.variable(0)
            with f.when(call.offsets.ne(0)):
                src.set(src + (call.offsets + 16 * batch).load())
                self.wei.set(self.wei + (call.offsets + 16 * batch + 8).load())
            with (
                self._blocks(1, bounds.columns, job.nc) as (n0, columns),
                self._blocks(2, bounds.rows, job.mc) as (self.m0, self.rows),
                self._blocks(3, job.depth, job.ko) as (self.k0, self.steps),
                self._blocks(4, columns, span) as (self.n1, _),
            ):
                with f.when(budget.eq(0)):
                    call.unfinished.set(UNFINISHED)
                    f.leave()
                budget.set(budget - 1)
                span.set(f.min(job.span, columns - self.n1))
                with f.when(span > job.width):
                    span.set(span / job.width * job.width)
                self.n, self.row, self.column = span.get(), bounds.row + self.m0, bounds.column + n0 + self.n1
                self._strip(src + self.row * job.src_stride + self.k0 * job.src_size)

    def _strip(self, src: Value) -> None:
        f, job = self.f, self.job
        whole, across = self.n >= job.width, self.n > job.width
        mr = f.where(whole, job.tile_rows, job.tail_rows)
        a, lda, a_run, a_row, a_step = self._src(src, mr)
        # Sums wait in scratch between K blocks, so out is written once and never read.
        ld_sums = job.span * 4
        sums = self.own + job.sums + f.where(job.ko < job.depth, self.n1 * job.mc * 4, 0)
        biased = self.call.bias.ne(0) & job.late_bias.eq(0)
        bias = f.where(biased, self.call.bias + self.column * 4, job.address + job.zeros)
        out = self.out + self.row * job.out_stride + self.column * job.out_size

        with f.loop(self.steps, job.kc) as k1:
            k, steps = self.k0 + k1, f.min(job.kc, self.steps - k1)
            first, last = k.eq(0), (k + steps).eq(job.depth)
            b, ldb, ahead = self._weights(k, steps, whole)
            finishing, direct = last & job.finish.ne(0), last & job.finish.eq(0)
            init, ld_init = f.where(first, bias, sums), f.where(first, 0, ld_sums)
            c, ldc = f.where(direct, out, sums), f.where(direct, job.out_stride, ld_sums)
            limit, done = f.where(finishing, job.finish_rows, self.rows), f.variable(0)
            with f.loop(self.rows, done) as m1:
                # Whole row groups in one call, then the short one.
                full, groups = self.rows - m1 >= mr, f.variable(1)
                kernel = f.where(
                    whole,
                    f.where(full, job.tile_full, job.tile_last),
                    f.where(full, job.tail_full, job.tail_last),
                )
                done.set(f.min(mr, self.rows - m1))
                moves = [
                    f.variable(job.width * size)
                    for size in (f.value(0), job.wei_column, f.value(4), f.value(4))
                ]
                with f.when(across):
                    groups.set(self.n / job.width)
                with f.when(full & across.eq(0)):
                    groups.set(f.min(limit, self.rows - m1) / mr)
                    done.set(groups * mr)
                    for move, size in zip(moves, (a_row, f.value(0), ld_init, ldc), strict=True):
                        move.set(size * mr)
                operands = a + m1 * a_row + k1 * a_step, b, init + m1 * ld_init, c + m1 * ldc
                strides = lda, ldb, ld_init, ldc, a_run, job.wei_panel
                prefetch = ahead + (m1 * steps * job.ahead_rate >> 8), mr * job.ahead_rate + 255 >> 8
                f.call("void", kernel, *operands, steps, self.n, groups, *strides, *moves, *prefetch)
                with f.when(finishing):
                    self._finish(sums + m1 * ld_sums, ld_sums, out + m1 * job.out_stride, self.row + m1, done)

    def _src(self, src: Value, mr: Value) -> list[Variable]:
        """This block of src: its address, lda, the distance between runs, and bytes for each row and step."""
        f, job = self.f, self.job
        run = job.run * job.operand_size
        view = [f.variable(x) for x in (src, job.src_stride, run, job.src_stride, job.operand_size)]
        with f.when(job.pack_src.ne(0)):
            packed, k = self.own + job.packed_src, f.min(self.steps, job.k - self.k0)
            with f.when(self.n1.eq(0)):
                sizes = self.rows, k, self.steps, mr
                f.call("void", job.pack_src, src, job.src_stride, packed, *sizes, self.call.src_zero)
            row = ((self.steps + job.run - 1) & (0 - job.run)) * job.operand_size
            for part, value in zip(view, (packed, run, mr * run, row, mr * job.operand_size), strict=True):
                part.set(value)
        return view

    def _weights(self, k: Value, steps: Value, whole: Value) -> tuple[Value, Value, Value]:
        """One inner block of weights: its address, its row stride, and what to prefetch meanwhile."""
        f, job = self.f, self.job
        strip = self.wei + self.column * job.wei_column
        b = f.variable(strip + (k * f.where(whole, job.wei_16_steps, job.tail_16_steps) / 16))
        ldb = f.variable(f.where(whole, job.ldb, job.tail_ldb))
        with f.when(job.pack_wei.ne(0)):
            pitch = job.width * job.operand_size
            staged = self.own + job.staged + job.keep * (self.n1 * job.depth * job.operand_size + k * pitch)
            with f.when((job.keep * self.m0).eq(0)):
                zero = self._optional(self.call.wei_zero, self.column * 2)
                f.call("void", job.pack_wei, b, ldb, staged, steps, self.n, zero)
            b.set(staged)
            ldb.set(pitch)
        return b, ldb, strip + job.ahead + (k * job.ahead_rate * job.mc >> 8)

    def _finish(self, sums: Value, ld_sums: Value, out: Value, row: Value, rows: Value) -> None:
        f, job, call, column = self.f, self.job, self.call, self.column
        bias = f.where(job.late_bias.ne(0), self._optional(call.bias, column * 4), 0)
        mul = self._optional(call.mul, row * job.mul_stride + column * job.mul_size)
        add = self._optional(call.add, row * job.add_stride + column * job.add_size)
        f.call(
            "void",
            job.finish,
            *(sums, ld_sums, out, job.out_stride, rows, self.n, self._optional(call.scale, column * 4), bias),
            *(mul, job.mul_stride, job.mul_size, add, job.add_stride, job.add_size, job.numbers.address),
        )
