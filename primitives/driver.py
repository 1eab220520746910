"""The tile driver: the loops round the micro-kernels, for every implementation, type and target.

A job is a record of words that Python fills once for a geometry. A call adds its operands and a workspace:
a header with the operands' addresses, then for each share its loop counters and its scratch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from brgemm.isa.ir import Function, Int, Value, Variable
from brgemm.isa.targets import Isa
from brgemm.routine import Routine, signature
from brgemm.runtime.pool import parallel_for

OPERANDS = ("out", "src", "wei", "bias", "mul", "add", "scale", "src_zero", "wei_zero", "offsets")
# Strides are in bytes. An address is 0 where its routine is not used.
_WORDS = """
    share pool shares share_bytes budget boxed k depth mc nc ko kc width
    tile_rows tile_full tile_last tail_rows tail_full tail_last
    src_stride src_size operand_size run pack_src packed_src
    ldb wei_panel wei_column wei_16_steps ahead_rate pack_wei staged keep
    sums out_stride out_size out_batch finish finish_rows late_bias
    mul_stride mul_size add_stride add_size numbers numbers_2
"""
FACTS = ("high", "low", "misaligned")  # of each operand: its extent, and the address bits that must be 0
FIELDS = (*_WORDS.split(), *(f"{operand}_{fact}" for operand in OPERANDS for fact in FACTS))
BOUNDS = ("batch", "batches", "row", "rows", "column", "columns")  # of each share, after the fields
HEADER = ("job", "budget", "resume", "unfinished", *OPERANDS)
HEADER_BYTES = COUNTERS_BYTES = 128
DONE, UNFINISHED, REFUSED = range(3)

# An ndarray's layout is part of NumPy's ABI: PyArray_DATA and PyArray_FLAGS are inline functions.
ARRAY_DATA, ARRAY_FLAGS, WRITEABLE = object.__basicsize__, object.__basicsize__ + 48, 0x400


class _Record:
    def __init__(self, address: Value, names: tuple[str, ...]) -> None:
        self.address, self.names = address, names

    def __getattr__(self, name: str) -> Variable:
        pointer = name in ("job", "pool", *OPERANDS)
        return Variable(self.address + 8 * self.names.index(name), "ptr" if pointer else "i64")


@dataclass(frozen=True)
class Enter(Routine):
    """Runs one slice of a job, of `budget << slice` strips a share. Slice 0 first checks the operands.

    `operands` are addresses or, if the job is boxed, ndarray objects: fetching and checking their
    addresses in Python would cost more than a small layer's arithmetic.
    """

    def emit(self, isa: Isa) -> Function:
        f = Function(signature("*job *space *operands slice"), "i64")
        job, header = _Record(f["job"], FIELDS), _Record(f["space"], HEADER)
        operands, boxed = f["operands"], job.boxed.ne(0)
        with f.when(f["slice"].eq(0)):
            with f.when(boxed), f.when(((operands.load("ptr") + ARRAY_FLAGS).load("i32") & WRITEABLE).eq(0)):
                f.leave(REFUSED)
            with f.loop(len(OPERANDS)) as i:
                facts = _Record(job.out_high.address + 8 * len(FACTS) * i, FACTS)
                address = Variable(header.out.address + 8 * i)
                address.set(0)
                with f.when(facts.high.ne(0)):
                    address.set((operands + 8 * i).load())
                    with f.when(boxed):
                        address.set((address.cast("inttoptr", "ptr") + ARRAY_DATA).load())
                    out = header.out.address.load()
                    overlaps = (address + facts.low < out + job.out_high) & (
                        out + job.out_low < address + facts.high
                    )
                    with f.when((address & facts.misaligned).ne(0) | (overlaps & (i > 0))):
                        f.leave(REFUSED)
        header.job.set(f["job"])
        header.budget.set(job.budget << f["slice"])
        header.resume.set(f["slice"])
        header.unfinished.set(DONE)
        parallel_for(f, isa, job.pool.get(), job.share.get(), f["space"], job.shares.get())
        f.leave(header.unfinished)
        return f


@dataclass(frozen=True)
class Share(Routine):
    """One thread's rectangle of the output.

    A strip is `mc` rows by one tile's `width`, over one outer K block. The counters of the loops round a
    strip live in the workspace, so a slice can end between any two strips and the next one carry on.
    """

    def emit(self, isa: Isa) -> Function:
        f = Function(signature("*space share"))
        _Nest(f).emit()
        return f


class _Nest:
    def __init__(self, f: Function) -> None:
        self.f, self.call = f, _Record(f["space"], HEADER)
        self.job = _Record(self.call.job.get(), FIELDS)
        self.own = f["space"] + HEADER_BYTES + f["share"] * self.job.share_bytes

    @contextmanager
    def _blocks(self, level: int, total: Value, step: Int) -> Iterator[tuple[Value, Value]]:
        """A resumable loop, which gives each block's start and size."""
        counter = Variable(self.own + 8 * level)
        with self.f.loop(total, step, counter) as start:
            yield start, self.f.min(step, total - start)
        if level:  # the outermost counter stays at its end, to say that the share is done
            counter.set(0)

    def _optional(self, base: Value, offset: Value) -> Value:
        return self.f.where(base.ne(0), base + offset, 0)

    def emit(self) -> None:
        f, job, call = self.f, self.job, self.call
        bounds = _Record(job.address + 8 * len(FIELDS) + f["share"] * (8 * len(BOUNDS)), BOUNDS)
        budget = f.variable(call.budget)
        with f.when(call.resume.eq(0)):
            for level in range(5):
                (self.own + 8 * level).store(0)
        with self._blocks(0, bounds.batches, 1) as (index, _):
            batch = bounds.batch + index
            src, self.wei, self.out = (
                f.variable(call.src),
                f.variable(call.wei),
                call.out + batch * job.out_batch,
            )
            with f.when(call.offsets.ne(0)):
                src.set(src + (call.offsets + 16 * batch).load())
                self.wei.set(self.wei + (call.offsets + 16 * batch + 8).load())
            with (
                self._blocks(1, bounds.columns, job.nc) as (n0, columns),
                self._blocks(2, bounds.rows, job.mc) as (self.m0, self.rows),
                self._blocks(3, job.depth, job.ko) as (self.k0, self.steps),
                self._blocks(4, columns, job.width) as (self.n1, self.n),
            ):
                with f.when(budget.eq(0)):
                    call.unfinished.set(UNFINISHED)
                    f.leave()
                budget.set(budget - 1)
                self.row, self.column = bounds.row + self.m0, bounds.column + n0 + self.n1
                self._strip(src + self.row * job.src_stride + self.k0 * job.src_size)

    def _strip(self, src: Value) -> None:
        f, job = self.f, self.job
        whole, packed = self.n.eq(job.width), job.pack_src.ne(0)
        mr, run = f.where(whole, job.tile_rows, job.tail_rows), job.run * job.operand_size
        with f.when(packed & self.n1.eq(0)):
            k = f.min(self.steps, job.k - self.k0)
            f.call(
                "void",
                job.pack_src,
                src,
                job.src_stride,
                self.own + job.packed_src,
                self.rows,
                k,
                self.steps,
                mr,
                self.call.src_zero,
            )
        a = f.where(packed, self.own + job.packed_src, src)
        lda, a_run = f.where(packed, run, job.src_stride), f.where(packed, mr * run, run)
        padded = (self.steps + job.run - 1) & (0 - job.run)
        a_row = f.where(packed, padded * job.operand_size, job.src_stride)  # per row of a whole group
        a_step = f.where(packed, mr, 1) * job.operand_size
        kernels = [f.where(whole, job.tile_full, job.tail_full), f.where(whole, job.tile_last, job.tail_last)]
        # Sums wait in scratch between K blocks, so out is written once and never read.
        ld_sums = job.width * 4
        sums = self.own + job.sums + f.where(job.ko < job.depth, self.n1 * job.mc * 4, 0)
        bias = f.where(job.late_bias.eq(0), self._optional(self.call.bias, self.column * 4), 0)
        out = self.out + self.row * job.out_stride + self.column * job.out_size

        with f.loop(self.steps, job.kc) as k1:
            k, steps = self.k0 + k1, f.min(job.kc, self.steps - k1)
            first, last = k.eq(0), (k + steps).eq(job.depth)
            b, ldb, ahead = self._weights(k, steps)
            finishing, direct = last & job.finish.ne(0), last & job.finish.eq(0)
            ld_init, ldc = f.where(first, 0, ld_sums), f.where(direct, job.out_stride, ld_sums)
            chunk = f.where(finishing, job.finish_rows, self.rows)
            with f.loop(self.rows, chunk) as m1:
                rows = f.min(chunk, self.rows - m1)
                groups = rows / mr
                for kernel, row, count in (
                    (kernels[0], m1, groups),
                    (kernels[1], m1 + groups * mr, (groups * mr < rows).cast("zext", "i64")),
                ):
                    with f.when(count > 0):
                        f.call(
                            "void",
                            kernel,
                            *(a + row * a_row + k1 * a_step, lda, a_run, a_row * mr),
                            *(b, ldb, job.wei_panel),
                            *(f.where(first, bias, sums + row * ld_sums), ld_init),
                            *(f.where(direct, out, sums) + row * ldc, ldc),
                            *(count, steps, self.n),
                            *(ahead + (row * steps * job.ahead_rate >> 8), mr * job.ahead_rate + 127 >> 7),
                        )
                with f.when(finishing):
                    self._finish(sums + m1 * ld_sums, ld_sums, out + m1 * job.out_stride, self.row + m1, rows)

    def _weights(self, k: Value, steps: Value) -> tuple[Value, Value, Value]:
        """One inner block of weights: its address, its row stride, and the same block of the next strip."""
        f, job = self.f, self.job
        strip = self.wei + self.column * job.wei_column
        b = strip + (k * job.wei_16_steps >> 4)
        ahead = strip + job.width * job.wei_column + (k * job.ahead_rate * job.mc >> 8)
        staging, pitch = job.pack_wei.ne(0), job.width * job.operand_size
        staged = self.own + job.staged + job.keep * (self.n1 * job.depth * job.operand_size + k * pitch)
        with f.when(staging & (job.keep * self.m0).eq(0)):
            f.call(
                "void",
                job.pack_wei,
                b,
                job.ldb,
                staged,
                steps,
                self.n,
                self._optional(self.call.wei_zero, self.column * 2),
            )
        return f.where(staging, staged, b), f.where(staging, pitch, job.ldb), ahead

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
