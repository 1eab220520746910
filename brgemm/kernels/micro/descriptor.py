"""The public batch-reduce kernel's descriptor, and its function's arguments."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from brgemm.arrays import parse_type
from brgemm.errors import UnsupportedError, choice, integer, invalid, real
from brgemm.isa.capabilities import TABLE
from brgemm.isa.elements import element, limits, longest_exact_sum, sums_of
from brgemm.isa.records import Pointer, Signature, Word
from brgemm.jit.routine import Frozen
from brgemm.kernels.micro import activations
from brgemm.kernels.micro.activations import FLOAT32_MAX, Activation

MAX_SIZE = 2**31 - 1


class StrideArguments(Signature):
    """The public function's arguments, for each kind of batch. Strides and offsets are in elements."""

    a: Pointer
    b: Pointer
    c: Pointer
    count: Word
    a_stride: Word
    b_stride: Word
    bias: Pointer


class OffsetArguments(Signature):
    a: Pointer
    b: Pointer
    c: Pointer
    count: Word
    a_offsets: Pointer
    b_offsets: Pointer
    bias: Pointer


class AddressArguments(Signature):
    a: Pointer  # to `count` pointers
    b: Pointer
    c: Pointer
    count: Word
    bias: Pointer


SIGNATURES: dict[str, type[Signature]] = {
    "stride": StrideArguments,
    "offset": OffsetArguments,
    "address": AddressArguments,
}


@dataclass(frozen=True)
class Descriptor(Frozen):
    """`c = activation(alpha * sum(a[i] @ b[i]) + beta * c + bias)`: row-major, with a (m, k) and b (k, n).

    Args:
        m, n, k: The sizes of one product, from 1 to 2**31 - 1.
        batch: How a call finds each matrix: by "stride", "offset" or "address".
        alpha: Scales the sum.
        beta: Scales the old c, which is not read if this is 0.
        lda, ldb, ldc: Elements from row to row; by default k, n and n.
        bias: Whether a call takes n values to add. With integer operands they are added before `alpha`.
        activation: As for `inner_product`.
        dtype, b_dtype, out_dtype: The types of a, b and c. By default b has a's, and c the table's first.
        a_zero_point, b_zero_point, out_zero_point: For 8-bit types.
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
    dtype: Any = "float32"
    b_dtype: Any = None
    out_dtype: Any = None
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
        settle("batch", choice("batch", self.batch, SIGNATURES))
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
            low, high = limits(type) if element(type).is_byte else (0, 0)
            settle(name, integer(name, getattr(self, name), low, high))
        if self.is_exact and (self.alpha != 1 or self.beta not in (0, 1) or self.activation):
            raise invalid("out_dtype", out, "is exact, so it needs alpha 1, beta 0 or 1, and no activation")
        if element(out).is_byte and self.beta:
            raise invalid("beta", self.beta, f"must be 0 for a {out} result")

    @property
    def is_exact(self) -> bool:
        """Whether the result is integer sums."""
        return self.out_dtype in ("int32", "int64")

    @property
    def sums_are_result(self) -> bool:
        """Whether sums that start from c or from the bias need no epilogue."""
        one_start = self.beta == 0 or (self.beta == 1 and not self.bias)
        unchanged = self.out_dtype == sums_of(self.dtype) and self.alpha == 1 and self.activation is None
        return one_start and unchanged

    @property
    def starts_from_bias(self) -> bool:
        return self.bias and (self.sums_are_result or element(self.dtype).is_integer)

    def longest_sum(self, start: int = 0) -> int:
        """For integer operands, the `count * k` beyond which sums can overflow, from ones of that size."""
        factors = (self.dtype, [self.a_zero_point]), (self.b_dtype, [self.b_zero_point])
        return longest_exact_sum(*factors, start=start)
