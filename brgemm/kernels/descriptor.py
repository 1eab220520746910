"""The public batch-reduce kernel's descriptor, and the function that it stands for."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from brgemm.arrays import parse_type
from brgemm.errors import UnsupportedError, choice, integer, invalid, real
from brgemm.isa.capabilities import BYTES, TABLE
from brgemm.isa.elements import ELEMENTS, longest_exact_sum, widen
from brgemm.isa.ir import Function, Value
from brgemm.isa.targets import Isa, Tuning
from brgemm.jit.routine import Frozen, Routine, lanes_of, signature
from brgemm.kernels import activations
from brgemm.kernels.activations import FLOAT32_MAX, FUNCTIONS, Activation
from brgemm.kernels.epilogue import convert
from brgemm.kernels.nest import Nest, Operands, Tile, edge, temporaries

MAX_SIZE = 2**31 - 1
PARAMETERS = {
    "stride": "*a *b *c count a_stride b_stride *bias",
    "offset": "*a *b *c count *a_offsets *b_offsets *bias",
    "address": "*a *b *c count *bias",
}


@dataclass(frozen=True)
class Descriptor(Frozen):
    """`c = activation(alpha * sum(a[i] @ b[i]) + beta * c + bias)`: row-major, with a (m, k) and b (k, n).

    Leading dimensions are in elements. For 8-bit operands the bias is int32 and is added before `alpha`.
    """

    m: int
    n: int
    k: int
    batch: str = "stride"
    alpha: float = 1.0
    beta: float = 0.0
    _: KW_ONLY
    lda: Any = None
    ldb: Any = None
    ldc: Any = None
    bias: bool = False
    activation: Activation = None
    dtype: Any = "float32"  # of a
    b_dtype: Any = None  # by default, a's
    out_dtype: Any = None  # by default, the capability table's
    a_zero_point: int = 0
    b_zero_point: int = 0
    out_zero_point: int = 0

    def __post_init__(self) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in ("m", "n", "k"):
            settle(name, integer(name, getattr(self, name), 1, MAX_SIZE))
        for name, least in (("lda", self.k), ("ldb", self.n), ("ldc", self.n)):
            value = getattr(self, name)
            settle(name, least if value is None else integer(name, value, least, MAX_SIZE))
        for name in ("alpha", "beta"):
            settle(name, real(name, getattr(self, name)) + 0.0)
            if abs(getattr(self, name)) > FLOAT32_MAX:
                raise invalid(name, getattr(self, name), "must be finite in float32")
        if not isinstance(self.bias, int) or self.bias not in (False, True):
            raise invalid("bias", self.bias, "must be True or False; the values go to the call")
        settle("bias", bool(self.bias))
        settle("batch", choice("batch", self.batch, PARAMETERS))
        settle("activation", activations.check(self.activation))

        settle("dtype", parse_type("dtype", self.dtype))
        settle("b_dtype", self.dtype if self.b_dtype is None else parse_type("b_dtype", self.b_dtype))
        if not (row := TABLE.get((self.dtype, self.b_dtype))):
            raise UnsupportedError(f"there is no kernel for {self.dtype} a with {self.b_dtype} b")
        out = row.outputs[0] if self.out_dtype is None else parse_type("out_dtype", self.out_dtype)
        settle("out_dtype", choice("out_dtype", out, row.outputs))
        for name, type in (
            ("a_zero_point", self.dtype),
            ("b_zero_point", self.b_dtype),
            ("out_zero_point", out),
        ):
            low, high = ELEMENTS[type].limits if type in BYTES else (0, 0)  # type: ignore[misc]
            settle(name, integer(name, getattr(self, name), low, high))
        if out == "int32" and (self.alpha != 1 or self.beta not in (0, 1) or self.activation):
            raise invalid("out_dtype", out, "is exact, so it needs alpha 1, beta 0 or 1, and no activation")
        if out in BYTES and self.beta:
            raise invalid("beta", self.beta, f"must be 0 for a {out} result")

    @property
    def longest_sum(self) -> int | None:
        """For 8-bit operands, the `count * k` beyond which int32 can overflow."""
        if self.dtype not in BYTES:
            return None
        return longest_exact_sum((self.dtype, [self.a_zero_point]), (self.b_dtype, [self.b_zero_point]))


@dataclass(frozen=True)
class BatchReduce(Routine):
    """A descriptor, with a target's choices."""

    descriptor: Descriptor
    tuning: Tuning
    operand: str

    def emit(self, isa: Isa) -> Function:
        d, tuning = self.descriptor, self.tuning
        f = Function(signature(PARAMETERS[d.batch]))
        spare = temporaries(isa, d.b_dtype, self.operand)
        most = max(1, min(tuning.rows, isa.tile_rows(tuning.vectors, tuning.lmul, spare)))
        rows = -(-d.m // -(-d.m // most))  # groups of nearly equal height
        tile = Tile(
            rows,
            tuning.vectors,
            tuning.lmul,
            False,
            tuning.vectors,
            tuning.unroll,
            d.dtype,
            d.b_dtype,
            self.operand,
        )
        width = tuning.vectors * tuning.lmul * isa.lanes
        whole, rest = d.n - d.n % width, d.n % width
        for shape, first, span, columns in (
            (tile, 0, whole, width),
            (edge(tile, isa, rest), whole, rest, rest),
        ):
            if shape and span:
                with f.loop(span, columns) as column:
                    with f.loop(d.m - rows + 1, rows) as row:
                        self._tile(f, isa, shape, row, column + first, columns)
                    if d.m % rows:
                        last = f.value(d.m - d.m % rows)
                        self._tile(f, isa, replace(shape, rows=d.m % rows), last, column + first, columns)
        return f

    def _tile(self, f: Function, isa: Isa, tile: Tile, row: Value, column: Value, columns: int) -> None:
        d, nest = self.descriptor, Nest(f, isa, tile, columns)
        a_size, b_size, c_size = (ELEMENTS[type].size for type in (d.dtype, d.b_dtype, d.out_dtype))
        c = f["c"] + (row * d.ldc + column) * c_size
        # Where the sums can start from c or the bias, and are the result, they go straight to c.
        plain = (
            d.out_dtype == nest.type
            and (d.alpha, d.activation) == (1, None)
            and (d.beta, d.bias) in ((0, 0), (0, 1), (1, 0))
        )
        early_bias = d.bias and (plain or d.dtype in BYTES)
        if early_bias:
            nest.load(f["bias"] + column * 4, 0)
        elif plain and d.beta:
            nest.load(c, d.ldc * 4)

        with f.loop(f["count"]) as i:
            a, b = self._start(f, "a", i, a_size), self._start(f, "b", i, b_size)
            at = Operands(
                a + row * (d.lda * a_size),
                d.lda * a_size,
                tile.unroll * a_size,
                b + column * b_size,
                d.ldb * b_size,
            )
            nest.multiply(replace(at, zero_points=(d.a_zero_point, d.b_zero_point)), d.k)
        if plain:
            nest.store(c, d.ldc * 4)
            return

        # The epilogue needs the registers, so the tile passes through the stack.
        sums = f.stack(f"[{tile.rows * columns} x i32]")
        nest.store(sums, columns * 4)
        name, *parameters = activations.split(d.activation)
        with f.loop(tile.rows) as i:
            for j, lanes in lanes_of(f, isa, tile.lmul).sweep(f.value(columns)):
                y, out = lanes.load(sums + (i * columns + j) * 4, nest.type), c + (i * d.ldc + j) * c_size
                if d.out_dtype == "int32":
                    lanes.store(out, y + lanes.load(out, "int32"))
                    continue
                y = widen(y, nest.type, "float32") * d.alpha
                if d.beta:
                    y = y + lanes.widen(lanes.load(out, d.out_dtype), d.out_dtype, "float32") * d.beta
                if d.bias and not early_bias:
                    y = y + lanes.load(f["bias"] + (column + j) * 4, "float32")
                lanes.store(
                    out, convert(lanes, FUNCTIONS[name](y, *parameters), d.out_dtype, d.out_zero_point)
                )

    def _start(self, f: Function, name: str, i: Value, size: int) -> Value:
        """The address of matrix i of the batch."""
        if self.descriptor.batch == "address":
            return (f[name] + i * 8).load("ptr")
        strided = self.descriptor.batch == "stride"
        return (
            f[name] + (i * f[f"{name}_stride"] if strided else (f[f"{name}_offsets"] + i * 8).load()) * size
        )
