"""The function that a public descriptor stands for, with every size a constant."""

from dataclasses import dataclass, replace

from brgemm.integers import ceil_div
from brgemm.isa.backend import Isa
from brgemm.isa.elements import ELEMENTS, widen
from brgemm.isa.ir import Function, Value
from brgemm.isa.records import WORD, Words
from brgemm.isa.targets import Tuning
from brgemm.jit.routine import Routine
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.descriptor import SIGNATURES, Descriptor
from brgemm.kernels.micro.epilogue import convert, post_ops
from brgemm.kernels.micro.nest import Nest, TileShape, edge
from brgemm.kernels.micro.product import Elementwise
from brgemm.kernels.micro.schedules import Factors


@dataclass(frozen=True)
class BatchReduce(Routine):
    """A descriptor, with a target's choices."""

    descriptor: Descriptor
    tuning: Tuning
    operand: str

    def emit(self, isa: Isa) -> Function:
        d = self.descriptor
        tuning = self.tuning
        f = SIGNATURES[d.batch]().f
        isa.accept_longer_vectors(f)
        product = Elementwise(d.dtype, d.b_dtype, self.operand, d.a_zero_point, d.b_zero_point)
        most = max(1, min(tuning.rows, product.most_rows(isa, tuning.vectors, tuning.lmul)))
        groups = ceil_div(d.m, most)
        shape = TileShape(
            rows=ceil_div(d.m, groups),
            vectors=tuning.vectors,
            lmul=tuning.lmul,
            panel=tuning.vectors,
            unroll=tuning.unroll,
            product=product,
        )
        width = tuning.vectors * tuning.lmul * isa.lanes
        rest = d.n % width
        if d.n >= width:
            self._strips(f, isa, shape, first=0, count=d.n - rest, width=width)
        if rest:
            self._strips(f, isa, edge(shape, isa, rest), first=d.n - rest, count=rest, width=rest)
        return f

    def _strips(self, f: Function, isa: Isa, shape: TileShape, *, first: int, count: int, width: int) -> None:
        """All rows of `count` columns, in strips of `width`."""
        m = self.descriptor.m
        with f.loop(count, width) as column:
            with f.loop(m - shape.rows + 1, shape.rows) as row:
                self._tile(f, isa, shape, row, column + first, width)
            if short := m % shape.rows:
                self._tile(f, isa, replace(shape, rows=short), f.value(m - short), column + first, width)

    def _tile(self, f: Function, isa: Isa, shape: TileShape, row: Value, column: Value, columns: int) -> None:
        d = self.descriptor
        nest = Nest(f, isa, shape, columns)
        a_size, b_size, c_size = (ELEMENTS[type].size for type in (d.dtype, d.b_dtype, d.out_dtype))
        sum_size = ELEMENTS[nest.type].size
        c = f["c"] + (row * d.ldc + column) * c_size
        if d.starts_from_bias:
            nest.load(f["bias"] + column * sum_size, 0)
        elif d.sums_are_result and d.beta:
            nest.load(c, d.ldc * sum_size)

        with f.loop(f["count"]) as i:
            a, b = self._start(f, "a", i, a_size), self._start(f, "b", i, b_size)
            factors = Factors(
                a=a + row * (d.lda * a_size),
                lda=d.lda * a_size,
                a_run=shape.unroll * a_size,
                b=b + column * b_size,
                ldb=d.ldb * b_size,
            )
            nest.multiply(factors, d.k)
        if d.sums_are_result:
            nest.store(c, d.ldc * sum_size)
            return

        # The epilogue needs the registers, so the tile passes through the stack.
        sums = f.stack(f"[{shape.rows * columns * sum_size} x i8]")
        nest.store(sums, columns * sum_size)
        with f.loop(shape.rows) as i:
            for j, lanes in isa.vector(f, shape.lmul).sweep(f.value(columns)):
                y = lanes.load(sums + (i * columns + j) * sum_size, nest.type)
                out = c + (i * d.ldc + j) * c_size
                if d.is_exact:
                    lanes.store(out, y + lanes.load(out, nest.type))
                    continue
                late_bias = d.bias and not d.starts_from_bias
                y = post_ops(
                    widen(y, nest.type, "float32"),
                    activations.split(d.activation),
                    scale=d.alpha,
                    old=lanes.widen(lanes.load(out, d.out_dtype), d.out_dtype, "float32") * d.beta
                    if d.beta
                    else None,
                    bias=lanes.load(f["bias"] + (column + j) * sum_size, "float32") if late_bias else None,
                )
                lanes.store(out, convert(lanes, y, d.out_dtype, d.out_zero_point))

    def _start(self, f: Function, name: str, i: Value, size: int) -> Value:
        """The address of matrix i of the batch."""
        if self.descriptor.batch == "address":
            return (f[name] + i * WORD).load("ptr")
        if self.descriptor.batch == "stride":
            return f[name] + i * f[f"{name}_stride"] * size
        return f[name] + Words(f[f"{name}_offsets"])[i] * size
